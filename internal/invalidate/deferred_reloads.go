package invalidate

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/retry"
)

// A deferred reload is for a key that was deleted because it could not be reloaded in time.
// Each job has a sorted set of such keys, scored by the microsecond of the delete. An index in the
// same slot lists the jobs that have one, so that a daemon polls one key however many jobs it has.
const (
	// deferredReloadTTL removes the sets of jobs that no daemon has any more.
	deferredReloadTTL = 7 * 24 * time.Hour
	// deferredBatchSize is the most keys that one reload takes from a set.
	deferredBatchSize = 5000
	// The backoff after a failed reload doubles from minReloadInterval to this.
	maxReloadBackoff = 5 * time.Second
)

// deferScript takes the job's name, the TTL in milliseconds and the keys.
const deferScript = `
local time = redis.call('TIME')
local score = string.format('%.0f', time[1] * 1000000 + time[2])
for i = 3, #ARGV do redis.call('ZADD', KEYS[1], score, ARGV[i]) end
redis.call('ZADD', KEYS[2], score, ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return redis.call('PEXPIRE', KEYS[2], ARGV[2])`

// unindexScript removes the job from the index if its set is empty.
const unindexScript = `
if redis.call('ZCARD', KEYS[1]) == 0 then redis.call('ZREM', KEYS[2], ARGV[1]) end
return 1`

func (q queue) getDeferredIndexKey() string { return q.names.BuildGlobalKey("deferred-reloads:1") }

func (q queue) getDeferredSetKey(jobName string) string {
	return q.names.BuildColocatedKey(q.getDeferredIndexKey(), jobName)
}

func (q queue) deferReload(ctx context.Context, jobName string, keys []string) error {
	if len(keys) == 0 {
		return nil
	}
	args := []any{jobName, deferredReloadTTL.Milliseconds()}
	for _, key := range keys {
		args = append(args, key)
	}
	return evalAllowingOOM(ctx, q.client, deferScript, []string{q.getDeferredSetKey(jobName), q.getDeferredIndexKey()}, args...).Err()
}

// serveDeferredReloads keeps a goroutine running for each job that has deferred reloads, until ctx ends.
func (s *server) serveDeferredReloads(ctx context.Context) {
	var activeJobs sync.Map
	for retry.WaitForTick(ctx, pollInterval) == nil {
		jobNames, err := s.client.ZRangeByScore(ctx, s.getDeferredIndexKey(), &redis.ZRangeBy{Min: "-inf", Max: "+inf"}).Result()
		s.reportError(ctx, err)
		for _, jobName := range jobNames {
			if _, isActive := activeJobs.LoadOrStore(jobName, true); !isActive {
				s.goroutines.Go(func() {
					defer activeJobs.Delete(jobName)
					s.drainDeferredSet(ctx, jobName)
				})
			}
		}
	}
}

func (s *server) drainDeferredSet(ctx context.Context, jobName string) {
	for backoff := minReloadInterval; ctx.Err() == nil && s.refreshJobs.CanReload(ctx, jobName); {
		keyCount, err := s.reloadDeferredBatch(ctx, jobName)
		switch {
		case errors.Is(err, ErrLeaseHeld):
			_ = retry.Sleep(ctx, pollInterval) // the loop checks ctx
		case err != nil:
			s.reportError(ctx, err)
			_ = retry.Sleep(ctx, backoff) // the loop checks ctx
			backoff = min(2*backoff, maxReloadBackoff)
		case keyCount == 0:
			s.reportError(ctx, s.client.Eval(ctx, unindexScript, []string{s.getDeferredSetKey(jobName), s.getDeferredIndexKey()}, jobName).Err())
			return
		}
	}
}

// reloadDeferredBatch returns the number of keys that it took from the job's set.
func (s *server) reloadDeferredBatch(ctx context.Context, jobName string) (int, error) {
	setKey := s.getDeferredSetKey(jobName)
	members, err := s.client.ZRangeByScoreWithScores(ctx, setKey, &redis.ZRangeBy{Min: "-inf", Max: "+inf", Count: deferredBatchSize}).Result()
	if err != nil || len(members) == 0 {
		return 0, err
	}
	var keys []string
	var confirmArgs []any
	for _, member := range members {
		key, _ := member.Member.(string)
		keys, confirmArgs = append(keys, key), append(confirmArgs, key, member.Score)
	}
	listedKeys, err := s.refreshJobs.SelectListedKeys(ctx, jobName, keys)
	if err == nil && len(listedKeys) > 0 {
		err = <-s.requestReload(ctx, jobName, slices.Collect(maps.Keys(listedKeys))).result
	}
	if err != nil {
		return 0, err
	}
	for args := range slices.Chunk(confirmArgs, 2*batchSize) {
		if err := s.client.Eval(ctx, confirmScript, []string{setKey}, args...).Err(); err != nil {
			return 0, err
		}
	}
	return len(members), nil
}
