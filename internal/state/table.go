package state

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
)

// formatVersion is stored with every value of this package.
const formatVersion = 1

type envelope[T any] struct {
	Version int `json:"v"`
	Data    T   `json:"data"`
	// WriteID distinguishes a retry of one update from another update with the same result.
	WriteID string `json:"write,omitempty"`
}

func encodeValue[T any](value T) (string, error) {
	text, err := json.Marshal(envelope[T]{Version: formatVersion, Data: value})
	return string(text), err
}

// decodeValue parses a stored value; location names it in errors. An empty text gives the zero value.
func decodeValue[T any](text, location string) (value T, err error) {
	if text == "" {
		return value, nil
	}
	var stored envelope[T]
	err = json.Unmarshal([]byte(text), &stored)
	switch {
	case stored.Version > formatVersion:
		return value, fmt.Errorf("%s has format version %d, and this binary supports only version %d; upgrade preheat", location, stored.Version, formatVersion)
	case err != nil || stored.Version < formatVersion:
		return value, fmt.Errorf("%s is damaged or was not written by preheat; delete it", location)
	}
	return stored.Data, nil
}

// table is a Redis hash of versioned values with a log of its recent changes,
// so that a mirror can poll it with one HGET while nothing changes. The change
// log is in the hash itself, so it is lost if and only if the values are:
//
//	{head}     "<change number> <random token>"
//	{n % 256}  "<head after change n> <field>"
//
// Only such fields start with a brace, which no job's name has.
type table[T any] struct {
	client *redisconn.Client
	key    string
}

const (
	headField       = "{head}"
	changeLogLength = 256
)

// compareAndSetScript sets field ARGV[3] to ARGV[4], or deletes it, if ARGV[1] is empty or names a
// field that holds ARGV[2]. It begins with a delete so that it works at maxmemory.
var compareAndSetScript = redis.NewScript(`
local key, field, value = KEYS[1], ARGV[3], ARGV[4]
if ARGV[1] ~= '' and (redis.call('HGET', key, ARGV[1]) or '') ~= ARGV[2] then
  return (redis.call('HGET', key, field) or '') == value and 1 or 0
end
local n = (tonumber(string.match(redis.call('HGET', key, '{head}') or '', '^%d+')) or 0) + 1
local head = string.format('%d %s', n, ARGV[5])
redis.call('HDEL', key, field)
if value ~= '' then redis.call('HSET', key, field, value) end
redis.call('HSET', key, '{head}', head, string.format('{%d}', n % ARGV[6]), head .. ' ' .. field)
return 1`)

func generateToken() string { return rand.Text()[:8] }

// precondition requires that field holds text. The zero value is always met.
type precondition struct{ field, text string }

// writeField stores text, or deletes the field if text is empty, and reports whether condition was met.
func (t table[T]) writeField(ctx context.Context, condition precondition, field, text string) (bool, error) {
	return compareAndSetScript.Run(ctx, t.client, []string{t.key}, condition.field, condition.text, field, text, generateToken(), changeLogLength).Bool()
}

func (t table[T]) decodeField(field, text string) (T, error) {
	return decodeValue[T](text, fmt.Sprintf("field %s of the Redis hash %s", field, t.key))
}

// readField returns the field's value and its stored text, which is empty if there is none.
func (t table[T]) readField(ctx context.Context, field string) (value T, text string, err error) {
	text, err = t.client.HGet(ctx, t.key, field).Result()
	if err != nil && !errors.Is(err, redis.Nil) {
		return value, "", t.client.WrapError(err)
	}
	value, err = t.decodeField(field, text)
	return value, text, err
}

// updateField applies change to the field's value, and retries after a concurrent write. If change fails, nothing is written.
func (t table[T]) updateField(ctx context.Context, field string, change func(*T) error) (T, error) {
	value, _, err := t.updateFieldFrom(ctx, field, nil, change)
	return value, err
}

// updateFieldFrom is updateField that also returns the text that it wrote. If expectedText is not nil, it replaces the
// first read: the write is conditional on it, and if change refuses it, change is called again with the current value.
func (t table[T]) updateFieldFrom(ctx context.Context, field string, expectedText *string, change func(*T) error) (value T, writtenText *string, err error) {
	for ; ; expectedText = nil {
		var oldText string
		if expectedText == nil {
			value, oldText, err = t.readField(ctx, field)
		} else {
			oldText = *expectedText
			value, err = t.decodeField(field, oldText)
		}
		if err == nil {
			err = change(&value)
		}
		if err != nil && expectedText != nil {
			continue
		} else if err != nil {
			return value, nil, err
		}
		text, err := json.Marshal(envelope[T]{formatVersion, value, generateToken()})
		if err != nil {
			return value, nil, err
		}
		if isWritten, err := t.writeField(ctx, precondition{field, oldText}, field, string(text)); err != nil {
			return value, nil, t.client.WrapError(err)
		} else if isWritten {
			return value, new(string(text)), nil
		}
	}
}
