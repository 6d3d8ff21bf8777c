package cache

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
)

// Claims keep a run of a followed job from overwriting the follower, which writes under another term:
//
//  1. The run reads v1.
//  2. v2 is committed. The follower claims the key, reads v2, and writes it.
//  3. The run skips the key, because it is claimed.
//
// A write of the run that precedes the claim also precedes the follower's read, so the follower never writes an older value.
type Claims struct {
	client *redisconn.Client
	// batchKey is a set of the keys that the follower is updating. runKey exists during a run, and has all keys claimed since it began.
	batchKey, runKey string
	// isBrief is true if so few keys are claimed during the run that reading them all is cheaper than testing a batch's keys.
	isBrief bool
}

// NewClaims returns the claims of the follower with that name.
func NewClaims(client *redisconn.Client, followName string) *Claims {
	return &Claims{client: client, batchKey: client.Names.BuildJobKey(followName, "batch-claims"), runKey: client.Names.BuildJobKey(followName, "run-claims")}
}

var (
	claimScript = NewFencedScript(`
redis.call('DEL', KEYS[1])
if #ARGV == 1 then return 0 end
redis.call('SADD', KEYS[1], unpack(ARGV, 2))
redis.call('PEXPIRE', KEYS[1], ARGV[1])
if redis.call('EXISTS', KEYS[2]) == 1 then redis.call('SADD', KEYS[2], unpack(ARGV, 2)) end
return 0`)
	// The empty member keeps the set in existence.
	beginRunScript = NewFencedScript(`
redis.call('DEL', KEYS[2])
redis.call('SADD', KEYS[2], '', unpack(redis.call('SMEMBERS', KEYS[1])))
return redis.call('PEXPIRE', KEYS[2], ARGV[1])`)
	deleteUnclaimedScript = NewFencedScript(`
for i = 2, #KEYS do
  if redis.call('SISMEMBER', KEYS[1], KEYS[i]) == 0 then redis.call('UNLINK', KEYS[i]) end
end
return 0`)
)

// ClaimKeys replaces the follower's current batch with keys, of which there may be a few thousand or none.
func (c *Claims) ClaimKeys(ctx context.Context, fence Fence, keys []string, ttl time.Duration) error {
	args := []any{ttl.Milliseconds()}
	for _, key := range keys {
		args = append(args, key)
	}
	return c.client.Retry(ctx, func() error {
		return claimScript.Run(ctx, c.client, fence, []string{c.batchKey, c.runKey}, args...).Err()
	})
}

// QueueRelease adds the end of the follower's current batch to pipe.
func (c *Claims) QueueRelease(ctx context.Context, pipe redis.Pipeliner) { pipe.Del(ctx, c.batchKey) }

// BuildSwitchClaims returns the claims that a switch passes to SkipClaimedKeys. They omit the batch that the follower has claimed already.
func (c *Claims) BuildSwitchClaims() *Claims {
	return &Claims{client: c.client, batchKey: c.runKey, runKey: c.runKey, isBrief: true} // beginRunScript deletes runKey before it copies batchKey
}

// SkipClaimedKeys makes the writes and deletes of a run skip the keys that are claimed from now on. It must precede the run's first read.
func (t *Target) SkipClaimedKeys(ctx context.Context, claims *Claims, runTimeout time.Duration) (stop func(context.Context), err error) {
	if t.claims = claims; claims.isBrief && !t.IsCluster() {
		// Each batch spends one of its two round trips on the claims, during which Redis would be idle.
		t.sendPermits = make(chan struct{}, 2*cap(t.sendPermits))
	}
	_, err = t.Eval(ctx, beginRunScript, []string{claims.batchKey, claims.runKey}, (runTimeout + time.Minute).Milliseconds())
	return func(ctx context.Context) {
		_ = UnlinkScript.Run(ctx, t.Client, t.fence, []string{claims.runKey}).Err() // it expires anyway
	}, err
}

// claimedKeysError means that a batch was not sent. It holds, for each of the batch's entries, whether its key is claimed.
type claimedKeysError []bool

func (claimedKeysError) Error() string { return "a key of the batch is claimed" }

// sendUnclaimed calls send with the entries whose keys are not claimed, and repeats that if one is claimed meanwhile.
func (w *BatchWriter) sendUnclaimed(entries []Entry, send func([]Entry) error) error {
	if w.target.claims == nil {
		return send(entries)
	}
	defer func() { w.guardedKeys = nil }()
	for {
		w.guardedKeys = w.guardedKeys[:0]
		for i := range entries {
			w.guardedKeys = append(w.guardedKeys, entries[i].Key)
		}
		err := send(entries)
		isClaimed, hasClaimedKey := errors.AsType[claimedKeysError](err)
		if !hasClaimedKey {
			return err
		}
		var unclaimed []Entry
		for i := range entries {
			if !isClaimed[i] {
				unclaimed = append(unclaimed, entries[i])
			}
		}
		w.skippedCount += len(entries) - len(unclaimed)
		entries = unclaimed
	}
}

// GetSkippedCount returns the number of entries that the writer has left to the job's follower so far.
func (w *BatchWriter) GetSkippedCount() int { return w.skippedCount }

// queueClaimCheck adds the check of the batch's keys to pipe. Once that has run, check returns any claimedKeysError.
func (w *BatchWriter) queueClaimCheck(ctx context.Context, pipe redis.Pipeliner) (check func() error) {
	if len(w.guardedKeys) == 0 {
		return func() error { return nil }
	}
	getClaimed := w.queueClaimRead(ctx, pipe)
	return func() error {
		if isClaimed := getClaimed(); slices.Contains(isClaimed, true) {
			return claimedKeysError(isClaimed)
		}
		return nil
	}
}

// queueClaimRead returns a function that reports, once pipe has run, whether each of guardedKeys is claimed.
func (w *BatchWriter) queueClaimRead(ctx context.Context, pipe redis.Pipeliner) (getClaimed func() []bool) {
	claims := w.target.claims
	if !claims.isBrief {
		return pipe.SMIsMember(ctx, claims.runKey, w.guardedKeys...).Val
	}
	claimedKeys := pipe.SMembersMap(ctx, claims.runKey)
	return func() []bool {
		isClaimed := make([]bool, len(w.guardedKeys))
		for i, key := range w.guardedKeys {
			_, isClaimed[i] = claimedKeys.Val()[string(key.([]byte))]
		}
		return isClaimed
	}
}

// FindClaimedKeys reports for each entry whether the job's follower has claimed its key.
func (w *BatchWriter) FindClaimedKeys(ctx context.Context, entries []Entry) ([]bool, error) {
	if w.target.claims == nil || len(entries) == 0 {
		return make([]bool, len(entries)), nil
	}
	return redisconn.RetryValue(ctx, w.target.Client, func() ([]bool, error) {
		return w.target.SMIsMember(ctx, w.target.claims.runKey, listKeys(entries)).Result()
	})
}
