package reader

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/retry"
)

// Across processes, a mutex in Redis lets one flight load a key. Only its holder may store the result, and
// Invalidate revokes that by deleting the mutex:
//
//  1. a flight takes the mutex, and its loader reads v1
//  2. the application commits v2; Invalidate deletes the key and the mutex
//  3. the flight finds its mutex missing, and stores nothing
//
// The same happens to a flight that stalled until its mutex expired, so it
// neither overwrites its successor's value nor releases its successor's mutex.
// Every script is idempotent, because go-redis retries after a lost reply.
const (
	// mutexTTL is how long a crashed holder blocks other processes. A live holder renews it.
	mutexTTL = 2 * time.Second
	// A flight that waits for another process polls with exponential backoff.
	minPollInterval, maxPollInterval = 2 * time.Millisecond, 50 * time.Millisecond
)

// luaState sets state to "" for an absent key, else to "=" and its value. KEYS
// are the key and its mutex; ARGV start with the token and the expected state.
const luaState = `
local value = redis.pcall('GET', KEYS[1])
if type(value) == 'table' then return value end
local state = value and '=' .. value or ''
`

// acquireScript reads the key again and acquires the mutex atomically, so that a value stored since the caller's
// miss is not loaded again.
const acquireScript = luaState + `
if state ~= ARGV[2] then
  return {redis.call('PTTL', KEYS[1]) == -1 and 'permanent' or 'changed', state}
end
if redis.call('SET', KEYS[2], ARGV[1], 'NX', 'PX', ARGV[3]) or redis.call('GET', KEYS[2]) == ARGV[1] then
  return {'acquired'}
end
return {'held'}`

const luaCheckHolder = `
if redis.call('GET', KEYS[2]) ~= ARGV[1] then return 0 end
`

const renewScript = luaCheckHolder + `return redis.call('PEXPIRE', KEYS[2], ARGV[2])`

const releaseScript = luaCheckHolder + `redis.call('UNLINK', KEYS[2])
`

// storeScript takes the value, its TTL, and whether it is a null marker. It preserves what a job or the
// application wrote during the load, and adds no TTL to a value of a refresh job. A TTL of 0 deletes the outdated
// value. With Options.Version it also takes the version, and the hash and the version key of a Write. A missing
// row has no version to compare, so it revokes the running writes.
const storeScript = releaseScript + luaState + `
if KEYS[3] and ARGV[5] == '1' then redis.call('UNLINK', KEYS[3]) end
if state ~= ARGV[2] then return 0 end
local version = KEYS[4] and ARGV[5] == '0' and redis.call('GET', KEYS[4])
if version then
  if version > ARGV[6] then return 0 end
  redis.call('SET', KEYS[4], ARGV[6], 'KEEPTTL')
end
if ARGV[4] == '0' then
  redis.call('UNLINK', KEYS[1])
elseif ARGV[5] == '0' and redis.call('PTTL', KEYS[1]) == -1 then
  redis.call('SET', KEYS[1], ARGV[3])
else
  redis.call('SET', KEYS[1], ARGV[3], 'PX', ARGV[4])
end
return 1`

// fillFlights completes each flight with another process's value or its own load. It holds no mutex while it waits
// for one, so batches cannot deadlock.
func (r *Reader[K, V]) fillFlights(ctx context.Context, waiting []*flight[K, V]) {
	token := rand.Text()
	deadline := readClock() + r.options.MaxWait
	for pollInterval := minPollInterval; ; pollInterval = min(pollInterval*3/2, maxPollInterval) {
		isPastDeadline := readClock() >= deadline
		var held, uncacheable []*flight[K, V]
		held, uncacheable, waiting = r.acquireMutexes(ctx, token, waiting)
		r.loadAndStore(ctx, token, held, uncacheable)
		if isPastDeadline || len(waiting) == 0 {
			break
		}
		time.Sleep(pollInterval)
	}
	for _, f := range waiting {
		f.err = fmt.Errorf("%w: another process is still loading %q after MaxWait (%v)", ErrBusy, f.key, r.options.MaxWait)
		r.completeFlight(f)
	}
}

// acquireMutexes completes the flights whose keys were filled meanwhile. Of the rest, held have the mutex,
// uncacheable must load without storing, and waiting must retry.
func (r *Reader[K, V]) acquireMutexes(ctx context.Context, token string, flights []*flight[K, V]) (held, uncacheable, waiting []*flight[K, V]) {
	sentAt := readClock()
	replies := r.evalEach(ctx, acquireScript, flights, func(f *flight[K, V]) []any {
		return []any{token, f.expectedState, mutexTTL.Milliseconds()}
	})
	for i, f := range flights {
		f.validAt = sentAt
		reply, err := replies[i].StringSlice()
		switch {
		case isWrongType(err):
			r.options.OnError(fmt.Errorf("%q is not a string, and is not overwritten", f.key))
			uncacheable = append(uncacheable, f)
		case errors.As(err, new(redis.Error)):
			uncacheable = append(uncacheable, f)
		case err != nil:
			// Without Redis no invalidation can be seen, and a second load would only add to the outage.
			f.validAt = math.MaxInt64
			uncacheable = append(uncacheable, f)
		case reply[0] == "acquired":
			held = append(held, f)
		case reply[0] == "held":
			waiting = append(waiting, f)
		default:
			f.expectedState = reply[1]
			switch isFresh, err := r.decodeExpectedState(f); {
			case isFresh:
				r.completeFlight(f)
			case err != nil && reply[0] == "permanent":
				r.options.OnError(fmt.Errorf("cannot decode %q, which has no TTL and is not overwritten: %w", f.key, err))
				uncacheable = append(uncacheable, f)
			case err != nil:
				r.options.OnError(fmt.Errorf("cannot decode %q, which is loaded again: %w", f.key, err))
				fallthrough
			default:
				waiting = append(waiting, f)
			}
		}
	}
	return held, uncacheable, waiting
}

// decodeExpectedState sets the flight's result from the value that acquireScript read, and reports whether it is fresh.
func (r *Reader[K, V]) decodeExpectedState(f *flight[K, V]) (isFresh bool, err error) {
	if f.expectedState == "" {
		return false, nil
	}
	defer recoverAsError(&err)
	result, isStale := r.storage.decodeResult([]byte(f.expectedState[1:]))
	if result.isFailure() {
		return false, result.err
	}
	f.lookupResult = result
	return !isStale, nil
}

func (r *Reader[K, V]) loadAndStore(ctx context.Context, token string, held, uncacheable []*flight[K, V]) {
	all := append(uncacheable, held...)
	if len(all) == 0 {
		return
	}
	stopRenewing := r.startRenewal(ctx, token, held)
	r.loadFlights(ctx, all)
	stopRenewing()
	r.deleteBackups(ctx, all)
	r.storeResults(ctx, token, held)
	for _, f := range all {
		r.completeFlight(f)
	}
}

// deleteBackupScript keeps a key of another type, and the job's null marker in ARGV[1].
const deleteBackupScript = `
local value = redis.pcall('GET', KEYS[1])
if type(value) ~= 'string' or value == ARGV[1] then return 0 end
return redis.call('UNLINK', KEYS[1])`

// deleteBackups deletes the backup copies of the IDs that have no row. Otherwise
// a copy would be returned again each time that the null marker expires.
func (r *Reader[K, V]) deleteBackups(ctx context.Context, loaded []*flight[K, V]) {
	if r.options.Backup == "" {
		return
	}
	pipe := r.redis.newPipeline()
	for _, f := range loaded {
		if f.isNotFound() {
			pipe.queueEval(ctx, deleteBackupScript, []string{r.backup.formatKey(f.id)}, r.storage.nullMarker)
		}
	}
	pipe.execute(ctx)
}

func (r *Reader[K, V]) startRenewal(ctx context.Context, token string, held []*flight[K, V]) (stop func()) {
	ctx, stop = context.WithCancel(ctx)
	go func() {
		for retry.Sleep(ctx, mutexTTL/4) == nil {
			r.evalEach(ctx, renewScript, held, func(*flight[K, V]) []any { return []any{token, mutexTTL.Milliseconds()} })
		}
	}()
	return stop
}

// storeResults writes the results and releases the mutexes.
func (r *Reader[K, V]) storeResults(ctx context.Context, token string, held []*flight[K, V]) {
	pipe := r.redis.newPipeline()
	stores := map[*flight[K, V]]*redis.Cmd{}
	for _, f := range held {
		// A failed reload leaves its mutex to expire, or each stale hit would try the database again.
		if stored, ttl, version, ok := r.encodeFlight(f); ok {
			keys := r.buildScriptKeys(f)
			if r.options.Version != nil {
				keys = append(keys, r.names.BuildWriteKey(f.key), r.names.BuildVersionKey(f.key))
			}
			stores[f] = pipe.queueEval(ctx, storeScript, keys, token, f.expectedState, stored, ttl.Milliseconds(), f.isNotFound(), version)
		} else if !f.isBackground {
			pipe.queueEval(ctx, releaseScript, r.buildScriptKeys(f), token)
		}
	}
	sentAt := readClock()
	pipe.execute(ctx)
	for f, cmd := range stores {
		if stored, _ := cmd.Bool(); stored {
			f.validAt = sentAt
		}
	}
}

func (r *Reader[K, V]) encodeFlight(f *flight[K, V]) (stored []byte, ttl time.Duration, version string, ok bool) {
	if f.isFailure() {
		return nil, 0, "", false
	}
	err := func() (err error) {
		defer recoverAsError(&err)
		if r.options.Version != nil && !f.isNotFound() {
			version = r.formatVersion(f.value)
		}
		stored, ttl, err = r.storage.encodeResult(f.lookupResult)
		return err
	}()
	if err != nil {
		r.options.OnError(fmt.Errorf("cannot cache %q: %w", f.key, err))
	}
	return stored, ttl, version, err == nil
}

func (r *Reader[K, V]) buildScriptKeys(f *flight[K, V]) []string {
	return []string{f.key, r.names.BuildMutexKey(f.key)}
}

func (r *Reader[K, V]) evalEach(ctx context.Context, script string, flights []*flight[K, V], args func(*flight[K, V]) []any) []*redis.Cmd {
	pipe := r.redis.newPipeline()
	replies := make([]*redis.Cmd, len(flights))
	for i, f := range flights {
		replies[i] = pipe.queueEval(ctx, script, r.buildScriptKeys(f), args(f)...)
	}
	pipe.execute(ctx)
	return replies
}
