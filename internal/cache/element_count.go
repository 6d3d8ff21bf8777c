package cache

import (
	"context"
	"encoding/json"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/jobs"
)

// CountElements returns the number of elements in the entries' keys, which are collections of valueType.
// An array that is not plain JSON counts as one.
func (t *Target) CountElements(ctx context.Context, entries []Entry, valueType jobs.Type) (elementCount int64, err error) {
	command := commandsByType[valueType].size
	if valueType == jobs.Array {
		command = "get"
	}
	replies := make([]*redis.Cmd, len(entries))
	err = t.execPipeline(ctx, func(pipe redis.Pipeliner) {
		for i := range entries {
			replies[i] = pipe.Do(ctx, command, string(entries[i].Key))
		}
	})
	if err != nil {
		return 0, err
	}
	for _, reply := range replies {
		switch value := reply.Val().(type) {
		case int64:
			elementCount += value
		case string:
			var elements []json.RawMessage
			_ = json.Unmarshal([]byte(value), &elements)
			elementCount += int64(max(len(elements), 1))
		}
	}
	return elementCount, nil
}

// ReadExpiries is BatchWriter.ReadExpiries outside a stream.
func (t *Target) ReadExpiries(ctx context.Context, entries []Entry) ([]StoredKey, error) {
	return (&BatchWriter{target: t}).ReadExpiries(ctx, entries)
}
