package keylist

import (
	"context"
	"fmt"
	"iter"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/load/keyset"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/spool"
)

// ListName is the suffix of the Redis key that holds a job's key list.
const ListName = "keys"

const (
	chunksPerCommand    = 50
	commandsPerPipeline = 10
	// maxListMemory is how much of a list is kept out of the temporary file.
	maxListMemory = 2 << 20
)

// Replay passes the chunks of the list at listKey to visit, oldest first. It returns
// the number of elements, which is 0 if the list does not exist.
func Replay(ctx context.Context, client *redisconn.Client, listKey string, visit Visitor) (length int, err error) {
	store := spool.NewStore(maxListMemory)
	defer store.Close()
	var elements *spool.Queue
	err = client.Retry(ctx, func() (err error) {
		for isComplete := false; !isComplete && err == nil; {
			elements = store.NewQueue()
			isComplete, err = readElements(ctx, client, listKey, elements)
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	err = elements.Replay(func(element []byte) error {
		if length++; length > 1 {
			return decodeChunk(element, visit)
		}
		if header := string(element); header != Header && header != HeaderV1 {
			return fmt.Errorf("header %.40q is a format that this version of preheat does not know", header)
		}
		return nil
	})
	if err != nil {
		return 0, fmt.Errorf("read key list %s: %w", listKey, err)
	}
	return length, nil
}

// readElements reads a long list in several commands, so that none blocks Redis. A run may compact
// the list between them, which shows in the first page or the length, and makes isComplete false.
func readElements(ctx context.Context, client *redisconn.Client, listKey string, elements *spool.Queue) (isComplete bool, err error) {
	pipe := client.Pipeline()
	firstPage, length := pipe.LRange(ctx, listKey, 0, chunksPerCommand-1), pipe.LLen(ctx, listKey)
	if _, err := pipe.Exec(ctx); err != nil {
		return false, err
	}
	pages, start := []*redis.StringSliceCmd{firstPage}, int64(chunksPerCommand)
	for {
		for _, page := range pages {
			for _, element := range page.Val() {
				if err := elements.Append([]byte(element)); err != nil {
					return false, err
				}
			}
		}
		if start >= length.Val() || len(firstPage.Val()) < chunksPerCommand {
			return true, nil
		}
		for pages = nil; start < length.Val() && len(pages) < commandsPerPipeline; start += chunksPerCommand {
			pages = append(pages, pipe.LRange(ctx, listKey, start, min(start+chunksPerCommand, length.Val())-1))
		}
		firstPageAfter, lengthAfter := pipe.LRange(ctx, listKey, 0, chunksPerCommand-1), pipe.LLen(ctx, listKey)
		if _, err := pipe.Exec(ctx); err != nil || lengthAfter.Val() < length.Val() || !slices.Equal(firstPage.Val(), firstPageAfter.Val()) {
			return false, err
		}
	}
}

// FindListedKeys returns which of keys the named job's list contains. It does not hold the list in memory.
func FindListedKeys(ctx context.Context, client *redisconn.Client, jobName string, keys []string) (map[string]bool, error) {
	isListed := make(map[string]bool, len(keys))
	for _, key := range keys {
		isListed[key] = false
	}
	_, err := Replay(ctx, client, client.Names.BuildJobKey(jobName, ListName), func(label Label) func([]byte) error {
		return func(key []byte) error {
			if _, isRequested := isListed[string(key)]; isRequested {
				isListed[string(key)] = label.AddsKeys()
			}
			return nil
		}
	})
	return isListed, err
}

// Keys is the content of one job's key list, under all templates. The zero value is empty.
type Keys struct {
	set      keyset.Set
	isListed []bool
	// isPartial is true for a key that was last listed with AddPartial.
	isPartial []bool
	// IsSealed is true if a whole run has completed since the list was created.
	IsSealed bool
}

// ReadKeys returns the keys that the named job has written and not pruned, backup copies included.
// Some may have expired or been deleted since.
func ReadKeys(ctx context.Context, client *redisconn.Client, jobName string) (*Keys, error) {
	keys := &Keys{}
	_, err := Replay(ctx, client, client.Names.BuildJobKey(jobName, ListName), func(label Label) func([]byte) error {
		keys.IsSealed = keys.IsSealed || label.Operation == Seal || label.Operation == SealUntemplated
		return func(key []byte) error {
			id, isNew, err := keys.set.Add(key)
			if err != nil {
				return err
			}
			if isNew {
				keys.isListed, keys.isPartial = append(keys.isListed, false), append(keys.isPartial, false)
			}
			keys.isListed[id], keys.isPartial[id] = label.AddsKeys(), label.Operation == AddPartial
			return nil
		}
	})
	return keys, err
}

// Contains reports whether key is listed. It is not safe for concurrent use.
func (k *Keys) Contains(key []byte) bool {
	id, found := k.set.Find(key)
	return found && k.isListed[id]
}

// containsPartial is Contains for the keys that only a run with other params has written.
func (k *Keys) containsPartial(key []byte) bool {
	id, found := k.set.Find(key)
	return found && k.isPartial[id]
}

// All yields the listed keys, which the caller must not change.
func (k *Keys) All() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for id, isListed := range k.isListed {
			if isListed && !yield(k.set.GetMember(id)) {
				return
			}
		}
	}
}
