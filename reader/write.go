package reader

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/preheat/preheat/internal/invalidate"
)

// ErrNotCached means that Write has stored the value, but the cache may still return the old one. Do not store it again.
var ErrNotCached = errors.New("the value is stored, but the cache is not updated yet")

// A key that is being written has a version key and a hash. A process that does not call Write needs no hash command for either.
//
// The version key holds the highest version that was cached, or "". A write or a load with a lower one is discarded.
// If Redis evicts it, the running writes are revoked. The hash has these fields:
//
//   - token: shared by the running writes. Every invalidation, and a load that finds no row, deletes the hash, since their version is unknown:
//
//     1. a Write commits v1, and is suspended
//     2. the application deletes the row, and calls Invalidate
//     3. the Write finds the token missing, and invalidates instead of caching v1
//
//   - digest: of the key's state as the writes with that token found or left it. They replace no other state, because
//     a null marker has no version, and a job's switch changes a value without changing its version.
//
//   - permanent: set if the key had no TTL, as that of a refresh job.
const (
	// unconfirmedTTL is the TTL of the old value during a write, which bounds its life if the process dies after the commit.
	unconfirmedTTL = 30 * time.Second
	// versionTTL is how long the hash and the version key outlive a write. A write that takes longer invalidates.
	versionTTL = 2 * time.Minute
	// maxWriteAttempts bounds the attempts to cache a value while others keep changing the key.
	maxWriteAttempts = 3
)

// The scripts' KEYS are the key, its mutex, its hash and its version key. beginWriteScript takes a token and the two TTLs.
const beginWriteScript = luaState + `
local digest = redis.sha1hex(state)
local wasVersionMissing = redis.call('SET', KEYS[4], '', 'NX', 'PX', ARGV[3])
if wasVersionMissing or redis.call('HGET', KEYS[3], 'digest') ~= digest then
  redis.call('HSET', KEYS[3], 'token', ARGV[1], 'digest', digest)
end
if redis.call('PTTL', KEYS[1]) == -1 then redis.call('HSET', KEYS[3], 'permanent', 1) end
redis.call('PEXPIRE', KEYS[3], ARGV[3])
redis.call('PEXPIRE', KEYS[4], ARGV[3])
redis.call('PEXPIRE', KEYS[1], ARGV[2], 'LT')
return {redis.call('HGET', KEYS[3], 'token'), state}`

// finishWriteScript takes the token, the version, the value, its TTL, versionTTL and the channel.
const finishWriteScript = luaState + `
local token, digest, isPermanent = unpack(redis.call('HMGET', KEYS[3], 'token', 'digest', 'permanent'))
local version = redis.call('GET', KEYS[4])
if token ~= ARGV[1] or not version then return {'revoked'} end
if version > ARGV[2] then
  if isPermanent then redis.call('PERSIST', KEYS[1]) end
  return {'done'}
end
if digest == redis.sha1hex(state) then
  redis.call('HSET', KEYS[3], 'digest', redis.sha1hex('=' .. ARGV[3]))
elseif state ~= '=' .. ARGV[3] then
  return {'changed', state}
end
if isPermanent then redis.call('SET', KEYS[1], ARGV[3]) else redis.call('SET', KEYS[1], ARGV[3], 'PX', ARGV[4]) end
redis.call('SET', KEYS[4], ARGV[2], 'PX', ARGV[5])
redis.call('PEXPIRE', KEYS[3], ARGV[5])
redis.call('UNLINK', KEYS[2])
redis.call('PUBLISH', ARGV[6], KEYS[1])
return {'done'}`

// Write calls store, which must commit the row and return it as Load would, and then caches that value. Without
// Options.Version it invalidates the key instead, since concurrent writes could reach Redis out of order.
//
// If store fails, the key is invalidated, because a commit may have succeeded without its reply. If Redis fails,
// Write returns the value with ErrNotCached, and the Reader retries the invalidation until it succeeds.
func (r *Reader[K, V]) Write(ctx context.Context, id K, store func(context.Context) (V, error)) (V, error) {
	var zero V
	key, err := r.buildKey(id)
	if err != nil {
		return zero, fmt.Errorf("write: %w", err)
	}
	scriptKeys := []string{key, r.names.BuildMutexKey(key), r.names.BuildWriteKey(key), r.names.BuildVersionKey(key)}
	// A Redis that is down must not prevent the commit.
	begin, beginErr := r.evalScript(ctx, beginWriteScript, scriptKeys, rand.Text(), unconfirmedTTL.Milliseconds(), versionTTL.Milliseconds())
	value, storeErr := store(ctx)

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
	defer cancel()
	if storeErr == nil && beginErr == nil && r.options.Version != nil && r.cacheValue(ctx, id, value, scriptKeys, begin[0], begin[1]) {
		r.evictLocally(id)
		return value, nil
	}
	if err = r.Invalidate(ctx, id); err == nil || errors.Is(err, ErrQueueFull) {
		return value, storeErr
	}
	r.retryInvalidation(id)
	if storeErr != nil {
		return value, storeErr
	}
	return value, fmt.Errorf("write %q: %w: %w", key, ErrNotCached, err)
}

// formatVersion gives texts that sort as the versions do, because Lua's numbers have only 53 bits.
func (r *Reader[K, V]) formatVersion(value V) string {
	return fmt.Sprintf("%020d", uint64(r.options.Version(value))^1<<63)
}

func (r *Reader[K, V]) evalScript(ctx context.Context, script string, keys []string, args ...any) ([]string, error) {
	pipe := r.redis.newPipeline()
	reply := pipe.queueEval(ctx, script, keys, args...)
	pipe.execute(ctx)
	return reply.StringSlice()
}

// cacheValue reports whether the key now holds value or a newer one.
func (r *Reader[K, V]) cacheValue(ctx context.Context, id K, value V, scriptKeys []string, token, initialState string) bool {
	stored, ttl, err := r.storage.encodeResult(lookupResult[V]{value: value})
	if err != nil {
		r.options.OnError(fmt.Errorf("cannot cache %q: %w", scriptKeys[0], err))
		return false
	}
	if r.options.Backup != "" { // only the job writes a copy, which would be returned after the key expires
		if _, err := invalidate.DeleteKeys(ctx, r.redis.client, r.names, 0, r.backup.formatKey(id)); err != nil {
			return false
		}
	}
	// A job records no version in the version key, so what it wrote is compared here.
	if cached, isValue := r.decodeState(initialState); isValue && r.options.Version(cached) > r.options.Version(value) {
		value, stored = cached, []byte(initialState[1:])
	}
	for range maxWriteAttempts {
		reply, err := r.evalScript(ctx, finishWriteScript, scriptKeys, token, r.formatVersion(value), stored,
			ttl.Milliseconds(), versionTTL.Milliseconds(), r.names.BuildInvalidationChannel())
		if err != nil || reply[0] != "changed" {
			return err == nil && reply[0] == "done"
		}
		// A job or a load has changed the key. With an equal or higher version it read the row after the commit, so its value
		// stays. Otherwise the order is unknown: a switch writes a later price with the version that it read ahead.
		cached, isValue := r.decodeState(reply[1])
		if !isValue || r.options.Version(cached) < r.options.Version(value) {
			return false
		}
		value, stored = cached, []byte(reply[1][1:])
	}
	return false
}

// decodeState decodes the state of luaState. isValue is false for an absent key, a null marker and an invalid value.
func (r *Reader[K, V]) decodeState(state string) (value V, isValue bool) {
	if state == "" {
		return value, false
	}
	result, _ := r.storage.decodeResult([]byte(state[1:]))
	return result.value, result.err == nil
}
