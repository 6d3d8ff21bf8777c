package cache

import (
	"context"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
)

// ChangeLog tells a switch which keys' rows have changed since they were read ahead. It exists only while a switch is prepared.
type ChangeLog struct {
	client *redisconn.Client
	// key is a sorted set of keys, scored by the time of their last change in Unix microseconds.
	key string
}

// AnyKey is the member of a ChangeLog for a change whose keys are unknown. The log's creation is such a change.
const AnyKey = ""

// NewChangeLog returns the log of the follower with that name.
func NewChangeLog(client *redisconn.Client, followName string) ChangeLog {
	return ChangeLog{client, client.Names.BuildJobKey(followName, "change-log:1")}
}

const luaReadMicros = `
local time = redis.call('TIME')
local micros = time[1] .. string.format('%06d', time[2])
`

var (
	appendChangesScript = redis.NewScript(luaReadMicros + `
if redis.call('EXISTS', KEYS[1]) == 0 then return 0 end
for _, key in ipairs(ARGV) do redis.call('ZADD', KEYS[1], micros, key) end
return 0`)
	// readChangesScript returns the current time, and then the members that are newer than ARGV[1], unless that is empty.
	readChangesScript = redis.NewScript(luaReadMicros + `
redis.call('ZADD', KEYS[1], 'NX', micros, '')
redis.call('PEXPIRE', KEYS[1], ARGV[2])
local reply = {}
if ARGV[1] ~= '' then reply = redis.call('ZRANGEBYSCORE', KEYS[1], '(' .. ARGV[1], '+inf') end
table.insert(reply, 1, micros)
return reply`)
)

// AppendKeys records that the rows of keys have changed. The commits must be visible.
func (l ChangeLog) AppendKeys(ctx context.Context, keys []string) error {
	return l.client.Retry(ctx, func() error { return appendChangesScript.Run(ctx, l.client, []string{l.key}, keys).Err() })
}

// ChangeCursor is a position in a ChangeLog. The zero value stands for the current position.
type ChangeCursor string

// FollowedChanges are the changes between two positions in a ChangeLog.
type FollowedChanges struct {
	Keys []string
	// HasUnknownKeys is true if other keys may have changed too, since a change needed a reload, or the log was lost.
	HasUnknownKeys bool
	// Cursor is the end position. A later snapshot has all commits that were logged before it.
	Cursor ChangeCursor
}

// ReadChanges returns the changes after cursor. It creates the log, and keeps it for ttl.
func (l ChangeLog) ReadChanges(ctx context.Context, cursor ChangeCursor, ttl time.Duration) (FollowedChanges, error) {
	reply, err := redisconn.RetryValue(ctx, l.client, func() ([]string, error) {
		return readChangesScript.Run(ctx, l.client, []string{l.key}, string(cursor), ttl.Milliseconds()).StringSlice()
	})
	if err != nil {
		return FollowedChanges{}, err
	}
	keys := slices.DeleteFunc(reply[1:], func(key string) bool { return key == AnyKey })
	return FollowedChanges{Keys: keys, HasUnknownKeys: len(keys) < len(reply)-1, Cursor: ChangeCursor(reply[0])}, nil
}

// logChangedKeys precedes a run's write or delete of the entries' keys. With comparesValues, it omits the keys that are equal
// to their entries. Without a log it adds nothing, since a later read-ahead is newer than the entries.
func (w *BatchWriter) logChangedKeys(ctx context.Context, entries []Entry, comparesValues bool) error {
	log := w.target.ChangeLog
	if log == nil || len(entries) == 0 {
		return nil
	}
	logCount, err := redisconn.RetryValue(ctx, log.client, func() (int64, error) { return log.client.Exists(ctx, log.key).Result() })
	if err != nil || logCount == 0 {
		return err
	}
	keys := listKeys(entries)
	if comparesValues && !slices.ContainsFunc(entries, func(entry Entry) bool { return entry.Value.IsLarge() }) {
		stored, err := w.CompareEntries(ctx, entries)
		if err != nil {
			return err
		}
		keys = keys[:0]
		for i := range stored {
			if !stored[i].IsEqual {
				keys = append(keys, string(entries[i].Key))
			}
		}
	}
	if len(keys) == 0 {
		return nil
	}
	return log.AppendKeys(ctx, keys)
}
