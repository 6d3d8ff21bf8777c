package cache

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
)

// ErrDataLost means that Redis may no longer hold all that a run wrote.
var ErrDataLost = errors.New("redis was flushed, restarted or failed over during the run, so keys may be missing")

// Target is the Redis deployment of one run. All of the run's writes go through it.
type Target struct {
	*redisconn.Client
	ServerProfile
	fence        Fence
	topology     topologyWriter
	maxBatchKeys int
	// sendPermits has an element for each batch in flight, of all the run's streams.
	sendPermits chan struct{}
	// claims is nil unless this is a run of a followed job.
	claims *Claims
	// ChangeLog is nil unless this is a run of a followed job that has an effective_time param.
	ChangeLog *ChangeLog
	// Throttle, if not nil, is called between the pipelines of a large collection, and may block.
	Throttle func(context.Context) error
	// DeadlinePolicy is nil unless the job has an effective_time param.
	DeadlinePolicy *DeadlinePolicy

	writtenCount     atomic.Int64
	hasTimedOutBatch atomic.Bool
}

// NewTarget reads the server's profile. With the zero fence, the target is read-only.
func NewTarget(ctx context.Context, c *redisconn.Client, fence Fence) (*Target, error) {
	profile, err := ReadServerProfile(ctx, c, fence != Fence{})
	if err != nil {
		return nil, err
	}
	return profile.NewTarget(c, fence), nil
}

// NewTarget returns a target on the server that the profile was read from.
func (p ServerProfile) NewTarget(c *redisconn.Client, fence Fence) *Target {
	t := &Target{Client: c, ServerProfile: p, fence: fence}
	t.sendPermits = make(chan struct{}, minBatchesInFlight*len(t.Info)+t.countLatencyBatches())
	t.topology, t.maxBatchKeys = &clusterWriter{t}, maxWeight
	if !c.IsCluster() {
		t.topology, t.maxBatchKeys = &serverWriter{t, redisconn.WatchedKey{Key: fence.Key, Value: fence.Term}, p.hasMSETEX}, maxTransactionKeys
	}
	return t
}

// Now returns the time on Redis's clock, by which keys expire.
func (t *Target) Now() time.Time { return time.Now().Add(t.clockSkew) }

// GetRoundTripTime returns the latency that NewTarget measured.
func (t *Target) GetRoundTripTime() time.Duration { return t.roundTrip }

// GetWrittenCount returns the number of keys that Redis has confirmed so far.
func (t *Target) GetWrittenCount() int64 { return t.writtenCount.Load() }

// HasTimedOutBatch reports whether a batch to a Cluster timed out. Such a batch may still be applied later.
func (t *Target) HasTimedOutBatch() bool { return t.hasTimedOutBatch.Load() }

// ServerChanges is what happened to the server since a run began.
type ServerChanges struct {
	// IsReplaced is true if a master was restarted or failed over, which can lose acknowledged writes.
	IsReplaced bool
	// EvictedCount is the number of evicted keys, of all clients.
	EvictedCount int64
}

// ReadServerChanges compares the current INFO with that from the start of the run.
func (t *Target) ReadServerChanges(ctx context.Context) (ServerChanges, error) {
	currentInfo, err := t.ReadShardInfoWithRetry(ctx, "default")
	if err != nil {
		return ServerChanges{}, err
	}
	return ServerChanges{
		IsReplaced:   currentInfo.IsServerReplaced(t.Info.ListServerIDs()),
		EvictedCount: currentInfo.Sum("evicted_keys") - t.Info.Sum("evicted_keys"),
	}, nil
}

// Both commands count as a change to a watcher, and work when Redis is out of memory.
var touchScript = NewFencedScript(`
redis.call('PEXPIRE', KEYS[1], 60000)
return redis.call('PERSIST', KEYS[1])`)

// AbortDelayedBatches aborts the transactions that are still in flight, which could otherwise be applied after their keys
// were settled. Active batch writers resend theirs.
func (t *Target) AbortDelayedBatches(ctx context.Context) error {
	return touchScript.Run(ctx, t.Client, t.fence, []string{t.fence.Key}).Err()
}

// CheckFence returns ErrFenced if the term has ended.
func (t *Target) CheckFence(ctx context.Context) error {
	return t.fence.CheckWithRetry(ctx, t.Client)
}

// Eval runs a script, which must be idempotent, during the term.
func (t *Target) Eval(ctx context.Context, script FencedScript, keys []string, args ...any) (int64, error) {
	return redisconn.RetryValue(ctx, t.Client, func() (int64, error) { return script.Run(ctx, t.Client, t.fence, keys, args...).Int64() })
}

// execPipeline sends the commands that queue adds, unfenced and with retries. It ignores WRONGTYPE errors.
func (t *Target) execPipeline(ctx context.Context, queue func(redis.Pipeliner)) error {
	send := func(ctx context.Context, pipe redis.Pipeliner) error {
		queue(pipe)
		cmds, _ := pipe.Exec(ctx)
		return redisconn.FindFirstError(slices.DeleteFunc(cmds, redisconn.IsWrongTypeReply))
	}
	return t.Retry(ctx, func() error { return t.topology.withPipeline(ctx, send) })
}
