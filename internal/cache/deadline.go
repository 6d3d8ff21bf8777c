package cache

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/retry"
)

// A switch's term does not fence two kinds of writes: those to a Cluster, where the term is in another slot, and those of a
// follower, which has its own term. For a job with an effective_time param, deadlines order them before the switch's writes:
//
//  1. The writer stores its batch's deadline in the job's set of deadlines, during its term.
//  2. The server refuses the batch from that deadline on, by its own clock.
//  3. A switch starts its term, and waits for the stored deadlines of all effective times before its moment.
//
// A follower's step 1 can follow step 3. It then finds the switch in the job's windows, and does not send the batch.
// No deadline exceeds the next known switch, so step 3 delays only a switch that is late or was scheduled at short notice.
//
// Redis may evict the set. Whoever finds it missing therefore creates it with a member that stands for the lost first attempts
// of all effective times. The longer deadline of a repeated attempt is stored in the job's record too.

const (
	// BatchDeliveryTimeout is how long the first attempt of a batch stays valid.
	BatchDeliveryTimeout = 500 * time.Millisecond
	// Each refused attempt doubles that timeout, up to maxDoublingCount times, so that a slow link does not block all writes.
	maxDoublingCount = 5
	// maxDeliveryTimeout includes the rounding in reserveDeadline.
	maxDeliveryTimeout = 2 * BatchDeliveryTimeout << maxDoublingCount
	// MaxClockSkew is the largest difference between the clocks of a Cluster's shards that a switch allows for.
	MaxClockSkew = 200 * time.Millisecond
)

// ErrValuesOutdated means that a follower's batch was not sent, and must be read again.
var ErrValuesOutdated = errors.New("the job's values have switched since the batch's effective time")

// DeadlinePolicy describes the writes of a job that has an effective_time param.
type DeadlinePolicy struct {
	JobName string
	// EffectiveTime is the time that the written values are for.
	EffectiveTime time.Time
	// ReadNextSwitch returns the moment of the first switch of the job's values after t, or zero.
	ReadNextSwitch func(ctx context.Context, t time.Time) time.Time
	// IsFollower is true if the target's term is not the job's, so that a switch does not end it.
	IsFollower bool
	// HasFollower is true for every writer of a followed job.
	HasFollower bool
	// RecordDeadline stores a deadline that exceeds BatchDeliveryTimeout in the job's record.
	RecordDeadline func(ctx context.Context, deadline time.Time) error
	// RecordedDeadline is the latest such deadline at the start of the target's term, or zero.
	RecordedDeadline time.Time
}

// luaCheckDeadline removes the last argument, which is a deadline in Unix milliseconds, or 0 for none.
const luaCheckDeadline = `
local deadline = tonumber(table.remove(ARGV))
if deadline > 0 then
  local now = redis.call('TIME')
  if now[1] * 1000 + now[2] / 1000 >= deadline then return redis.error_reply('DEADLINE passed') end
end
`

const callBeforeDeadlineScript = luaCheckDeadline + `return redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))`

// luaCreateDeadlines gives a missing set the member 0, which matches every effective time, with the deadline
// ARGV[1]. ZREM is the first write, since Redis checks maxmemory only for that one.
const luaCreateDeadlines = `
redis.call('ZREM', KEYS[1], '')
if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('ZADD', KEYS[1], ARGV[1], 0) end`

var (
	// storeDeadlineScript removes the scores below ARGV[2], and raises the score of the effective time ARGV[4] to the deadline ARGV[3].
	storeDeadlineScript = NewFencedScript(luaCreateDeadlines + `
redis.call('ZREM', KEYS[1], '', unpack(redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', ARGV[2], 'LIMIT', 0, 100)))
return redis.call('ZADD', KEYS[1], 'GT', ARGV[3], ARGV[4])`)
	// readDeadlinesScript returns the members with a score up to ARGV[2], each followed by its score.
	readDeadlinesScript = redis.NewScript(luaCreateDeadlines + `
return redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', ARGV[2], 'WITHSCORES')`)
)

// getDeadlinesKey names a sorted set: effective times in Unix microseconds, scored by deadlines in Unix milliseconds.
func (t *Target) getDeadlinesKey() string {
	return t.Names.BuildJobKey(t.DeadlinePolicy.JobName, "deadlines:1")
}

func (t *Target) needsDeadlines() bool {
	return t.DeadlinePolicy != nil && (t.DeadlinePolicy.IsFollower || t.IsCluster())
}

// sendWithDeadline makes one attempt of a write. send receives its deadline in Unix milliseconds, or 0 if it needs none.
// refusalCount counts the writer's attempts that arrived after their deadline.
func (t *Target) sendWithDeadline(ctx context.Context, refusalCount *int, send func(deadlineMillis int64) error) error {
	if !t.needsDeadlines() {
		return send(0)
	}
	deadline, err := t.reserveDeadline(ctx, BatchDeliveryTimeout<<min(*refusalCount, maxDoublingCount))
	if err != nil {
		return err
	}
	if err = send(deadline.UnixMilli()); isDeadlineError(err) {
		*refusalCount++
		return retry.MarkTransient(errors.New("a write arrived after its deadline"))
	}
	return err
}

// reserveDeadline is step 1.
func (t *Target) reserveDeadline(ctx context.Context, timeout time.Duration) (time.Time, error) {
	policy, now := t.DeadlinePolicy, t.Now()
	deadline, validFrom := now.Add(timeout), policy.EffectiveTime
	isExtended := timeout > BatchDeliveryTimeout
	if isExtended {
		deadline = deadline.Truncate(timeout).Add(timeout) // so that concurrent batches share one update of the record
	}
	// A run that no switch has fenced continues after the moment, since no daemon may exist to make that switch.
	if !policy.IsFollower && now.After(validFrom) {
		validFrom = now
	}
	limitDeadline := func() error {
		if moment := policy.ReadNextSwitch(ctx, validFrom); !moment.IsZero() && moment.Before(deadline) {
			deadline = moment
		}
		if !deadline.After(now) {
			return ErrValuesOutdated
		}
		return nil
	}
	if err := limitDeadline(); err != nil {
		return deadline, err
	}
	if isExtended {
		if err := policy.RecordDeadline(ctx, deadline); err != nil {
			return deadline, err
		}
	}
	err := storeDeadlineScript.Run(ctx, t.Client, t.fence, []string{t.getDeadlinesKey()}, now.Add(BatchDeliveryTimeout).UnixMilli(),
		now.Add(-2*MaxClockSkew).UnixMilli(), deadline.UnixMilli(), policy.EffectiveTime.UnixMicro()).Err()
	if err == nil && policy.IsFollower {
		err = limitDeadline()
	}
	return deadline, err
}

// CreateDeadlineSet creates the set if it is missing, so that a switch BatchDeliveryTimeout later is not delayed.
func (t *Target) CreateDeadlineSet(ctx context.Context) error {
	_, err := t.readLastDeadline(ctx, func(time.Time) bool { return false })
	return err
}

// WaitForSwitch is step 3. It also waits for the policy's effective time.
func (t *Target) WaitForSwitch(ctx context.Context) error {
	effectiveTime := t.DeadlinePolicy.EffectiveTime
	deadline, err := t.readLastDeadline(ctx, func(otherTime time.Time) bool {
		moment := t.DeadlinePolicy.ReadNextSwitch(ctx, otherTime)
		return !moment.IsZero() && !moment.After(effectiveTime)
	})
	if err != nil {
		return err
	}
	return t.waitForShardClocks(ctx, slices.MaxFunc([]time.Time{deadline, effectiveTime}, time.Time.Compare))
}

// WaitForEarlierWrites returns once no write of an earlier term can be applied. A run that calls it is never overwritten
// by a fenced batch, so the keys of such a batch need not be deleted, which could leave them missing after a switch.
func (t *Target) WaitForEarlierWrites(ctx context.Context) error {
	if !t.needsDeadlines() {
		return nil
	}
	deadline, err := t.readLastDeadline(ctx, func(time.Time) bool { return true })
	if err != nil || deadline.Before(t.Now().Add(-2*MaxClockSkew)) {
		return err
	}
	return t.waitForShardClocks(ctx, deadline)
}

// readLastDeadline returns the latest deadline that may be of an effective time that matches predicate, or zero.
func (t *Target) readLastDeadline(ctx context.Context, predicate func(effectiveTime time.Time) bool) (lastDeadline time.Time, err error) {
	if !t.IsCluster() && !t.DeadlinePolicy.HasFollower {
		return lastDeadline, nil // the term fences all writes
	}
	// A later deadline was stored before the clock was set back.
	maxDeadline := t.Now().Add(maxDeliveryTimeout + 2*MaxClockSkew)
	if recorded := t.DeadlinePolicy.RecordedDeadline; recorded.Before(maxDeadline) {
		lastDeadline = recorded
	}
	reply, err := redisconn.RetryValue(ctx, t.Client, func() ([]float64, error) {
		return readDeadlinesScript.Run(ctx, t.Client, []string{t.getDeadlinesKey()}, t.Now().Add(BatchDeliveryTimeout).UnixMilli(), maxDeadline.UnixMilli()).Float64Slice()
	})
	for member := range slices.Chunk(reply, 2) {
		micros, deadline := int64(member[0]), time.UnixMilli(int64(member[1]))
		if deadline.After(lastDeadline) && (micros == 0 || predicate(time.UnixMicro(micros))) {
			lastDeadline = deadline
		}
	}
	return lastDeadline, err
}

// waitForShardClocks returns once each shard's TIME has replied with moment or later, or one is MaxClockSkew past it.
// The estimated clock only times the first request.
func (t *Target) waitForShardClocks(ctx context.Context, moment time.Time) error {
	for remaining := moment.Sub(t.Now()); ; {
		if err := retry.Sleep(ctx, remaining); err != nil {
			return err
		}
		durations, err := redisconn.RetryValue(ctx, t.Client, func() ([]time.Duration, error) { return t.readTimeUntil(ctx, moment) })
		if err != nil || len(durations) == 0 {
			return err
		}
		if remaining = min(slices.Max(durations), slices.Min(durations)+MaxClockSkew); remaining <= 0 {
			return nil
		}
	}
}

// readTimeUntil returns the time until moment on each shard's clock.
func (t *Target) readTimeUntil(ctx context.Context, moment time.Time) (durations []time.Duration, err error) {
	var mu sync.Mutex
	err = t.ForEachShard(ctx, func(ctx context.Context, shard *redis.Client) error {
		now, err := shard.Time(ctx).Result()
		mu.Lock()
		defer mu.Unlock()
		durations = append(durations, moment.Sub(now))
		return err
	})
	return durations, err
}

// addDeadline returns a command for one key, as a script that fails from deadlineMillis on. 0 leaves it unchanged.
func addDeadline(args []any, deadlineMillis int64) []any {
	const shebang = "#!lua"
	switch {
	case deadlineMillis == 0:
		return args
	case args[0] != "eval":
		return slices.Concat([]any{"eval", callBeforeDeadlineScript, 1, args[1], args[0]}, args[2:], []any{deadlineMillis})
	}
	body, hasShebang := strings.CutPrefix(args[1].(string), shebang)
	script := luaCheckDeadline + body
	if hasShebang {
		script = shebang + script
	}
	return slices.Concat([]any{"eval", script}, args[2:], []any{deadlineMillis})
}

func isDeadlineError(err error) bool { return redis.HasErrorPrefix(err, "DEADLINE") }
