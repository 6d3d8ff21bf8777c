// Package invalidate deletes cache keys now, and once more after a delay.
//
// The second delete is for writers that the first cannot stop:
//
//  1. the application commits v2 and deletes the key
//  2. someone reads v1, from a standby that lags or in a query begun before step 1
//  3. they write v1, which would live for a whole TTL
//
// It is queued in Redis and executed by Serve, so that it survives the
// application's exit. A refresh job's key is reloaded instead, since it must
// never be missing. The reader package imports this one, which therefore
// takes a plain go-redis client.
package invalidate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/format"
)

const (
	// DefaultDelay is the time between the two deletes.
	DefaultDelay = time.Second
	// MaxQueued bounds the queue, which only grows while no daemon runs.
	MaxQueued = 250_000
	// batchSize keeps each script well under a millisecond.
	batchSize = 250
)

var (
	// ErrQueueFull means that the keys were deleted, but will not be a second time.
	ErrQueueFull = fmt.Errorf("the queue of second deletes is at its limit of %d keys; is `preheat serve` running?", MaxQueued)
	// ErrOwnKey rejects the delete of a lease, a record or another of preheat's internal keys.
	ErrOwnKey = errors.New("is one of preheat's own keys")
)

// deleteScript deletes a key and notifies the in-process tiers atomically: a tier that was notified first could
// read the old value again.
const deleteScript = `
redis.call('PUBLISH', ARGV[1], KEYS[1])
return redis.call('UNLINK', KEYS[1])`

// DeleteKeys deletes keys in one round trip, and queues their second delete if delay is positive. It reports for
// each key whether it existed.
func DeleteKeys(ctx context.Context, client redis.UniversalClient, names format.Names, delay time.Duration, keys ...string) ([]bool, error) {
	if i := slices.IndexFunc(keys, names.IsInternalKey); i >= 0 {
		return nil, fmt.Errorf("%q %w", keys[i], ErrOwnKey)
	}
	pipe := client.Pipeline()
	// Queued first: if the connection fails mid-pipeline, the daemon deletes the remaining keys.
	var enqueues []*redis.Cmd
	var enqueueArgs [][]any
	queueKey := []string{names.BuildDeleteQueueKey()}
	if delay > 0 {
		for batch := range slices.Chunk(keys, batchSize) {
			args := []any{MaxQueued, delay.Milliseconds()}
			for _, key := range batch {
				args = append(args, key)
			}
			enqueues, enqueueArgs = append(enqueues, pipe.Eval(ctx, enqueueScript, queueKey, args...)), append(enqueueArgs, args)
		}
	}
	deletes := make([]deleteCommands, len(keys))
	for i, key := range keys {
		deletes[i] = sendDelete(ctx, pipe, names, key)
	}
	_, _ = pipe.Exec(ctx) // each command holds its own error

	existed := make([]bool, len(keys))
	for i, cmds := range deletes {
		var err error
		if existed[i], err = cmds.readResult(); err != nil {
			return nil, fmt.Errorf("delete %q: %w", keys[i], err)
		}
	}
	for i, cmd := range enqueues {
		if isOOMError(cmd.Err()) {
			cmd = evalAllowingOOM(ctx, client, enqueueScript, queueKey, enqueueArgs[i]...)
		}
		isQueued, err := cmd.Bool()
		if err == nil && !isQueued {
			err = ErrQueueFull
		}
		if err != nil {
			return existed, fmt.Errorf("deleted, but no second delete is queued: %w", err)
		}
	}
	return existed, nil
}

// deleteCommands is the commands that invalidate a key. One command for all their keys
// would be refused while a Cluster moves their slot.
type deleteCommands struct {
	mutex, writes *redis.IntCmd
	key           *redis.Cmd
}

// sendDelete revokes the mutex and the writes first, so that neither stores an older value after the key
// is deleted. It sends the script's text, since a pipeline cannot recover from NOSCRIPT.
func sendDelete(ctx context.Context, pipe redis.Pipeliner, names format.Names, key string) deleteCommands {
	return deleteCommands{
		mutex:  pipe.Unlink(ctx, names.BuildMutexKey(key)),
		writes: pipe.Unlink(ctx, names.BuildWriteKey(key)),
		key:    pipe.Eval(ctx, deleteScript, []string{key}, names.BuildInvalidationChannel()),
	}
}

func (d deleteCommands) readResult() (existed bool, err error) {
	if err := cmp.Or(d.mutex.Err(), d.writes.Err()); err != nil {
		return false, err
	}
	return d.key.Bool()
}
