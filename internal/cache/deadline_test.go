package cache_test

import (
	"context"
	"crypto/rand"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

// startTerm returns a target for the values of effectiveTime, whose job switches at moment, or never if that is zero.
func startTerm(t *testing.T, client *redisconn.Client, jobName string, effectiveTime, moment time.Time) *cache.Target {
	fence := cache.Fence{Key: client.Names.BuildJobKey(jobName, "term"), Term: rand.Text()}
	require.NoError(t, client.Set(t.Context(), fence.Key, fence.Term, 0).Err())
	target, err := cache.NewTarget(t.Context(), client, fence)
	require.NoError(t, err)
	target.DeadlinePolicy = &cache.DeadlinePolicy{JobName: jobName, EffectiveTime: effectiveTime, ReadNextSwitch: func(_ context.Context, after time.Time) time.Time {
		if moment.After(after) {
			return moment
		}
		return time.Time{}
	}}
	target.DeadlinePolicy.RecordDeadline = func(context.Context, time.Time) error { return nil }
	return target
}

func writeStrings(ctx context.Context, target *cache.Target, value string, expireAt int64, keys ...string) error {
	stream := target.NewStream(ctx, func(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
		return writer.Write(ctx, entries, cache.WriteOptions{DeleteIfFenced: true})
	})
	for _, key := range keys {
		_ = stream.Add(cache.Entry{Key: []byte(key), Value: cache.Value{Type: jobs.String, Data: []byte(value)}, ExpireAt: expireAt}) // FlushAndClose returns the error
	}
	return stream.FlushAndClose()
}

func TestSuccessorWaitsForTheDeadlineOfAClusterBatch(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, servers.ClusterOptions{ShardCount: 1, Proxied: true})
	for name, wait := range map[string]func(*cache.Target, context.Context) error{
		"switch": (*cache.Target).WaitForSwitch, "run": (*cache.Target).WaitForEarlierWrites,
	} {
		t.Run(name, func(t *testing.T) {
			ctx, oldValue := t.Context(), "old value of "+name
			heldWrite := cluster.Servers.Masters[0].Proxy.HoldRequest(oldValue)
			predecessor, result := startTerm(t, cluster.Client, name, time.Now(), time.Time{}), make(chan error, 1)
			go func() { result <- writeStrings(ctx, predecessor, oldValue, 0, name) }()
			testenv.WaitForInterceptor(t, heldWrite)

			moment := time.Now()
			successor := startTerm(t, cluster.Client, name, moment, moment)
			require.NoError(t, wait(successor, ctx))
			require.NoError(t, writeStrings(ctx, successor, "new", 0, name))
			heldWrite.Release()
			require.Error(t, <-result)
			require.Equal(t, "new", cluster.Get(ctx, name).Val())
		})
	}
}

func TestSwitchWaitsForDeadlinesThatWereEvicted(t *testing.T) {
	t.Parallel()
	for name, testCase := range map[string]struct{ isRecreated, isRepeatedAttempt bool }{
		"missing": {}, "recreated": {isRecreated: true}, "repeated": {isRepeatedAttempt: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, ctx := testenv.StartRedis(t), t.Context()
			proxied, proxy := server.ConnectViaProxy(t)
			deadlinesKey := server.Names.BuildJobKey("job", "deadlines:1")
			follower, result := startTerm(t, proxied.Client, "job/follow", time.Now(), time.Time{}), make(chan error, 1)
			var recordedMillis atomic.Int64
			follower.DeadlinePolicy.JobName, follower.DeadlinePolicy.IsFollower = "job", true
			follower.DeadlinePolicy.RecordDeadline = func(_ context.Context, deadline time.Time) error {
				if !recordedMillis.CompareAndSwap(0, deadline.UnixMilli()) || !testCase.isRepeatedAttempt {
					return cache.ErrValuesOutdated
				}
				return nil
			}
			heldWrite := proxy.HoldRequest("old value")
			go func() { result <- writeStrings(ctx, follower, "old value", 0, "key") }()
			testenv.WaitForInterceptor(t, heldWrite)
			if testCase.isRepeatedAttempt {
				time.Sleep(cache.BatchDeliveryTimeout)
				firstWrite := heldWrite
				heldWrite = proxy.HoldRequest("old value")
				firstWrite.Release()
				testenv.WaitForInterceptor(t, heldWrite)
			}
			require.NoError(t, server.Del(ctx, deadlinesKey).Err())

			moment := time.Now().Truncate(time.Microsecond) // the precision of the set's members
			successor := startTerm(t, server.Client, "job", moment, moment)
			successor.DeadlinePolicy.HasFollower, successor.DeadlinePolicy.RecordedDeadline = true, time.UnixMilli(recordedMillis.Load())
			if testCase.isRecreated {
				other := startTerm(t, server.Client, "other", moment, time.Time{})
				other.DeadlinePolicy.JobName, other.DeadlinePolicy.IsFollower = "job", true
				require.NoError(t, writeStrings(ctx, other, "new", 0, "other key"))
			}
			require.NoError(t, successor.WaitForSwitch(ctx))
			require.NoError(t, writeStrings(ctx, successor, "new", 0, "key"))
			heldWrite.Release()
			require.Error(t, <-result)
			require.Equal(t, "new", server.Get(ctx, "key").Val())
		})
	}
}

func TestFollowerWritesNothingThatASwitchHasOutdated(t *testing.T) {
	t.Parallel()
	server, ctx, moment := testenv.StartRedis(t), t.Context(), time.Now().Add(-time.Second)
	require.NoError(t, server.Set(ctx, "key", "new", 0).Err())
	target := startTerm(t, server.Client, "job", moment.Add(-time.Second), moment)
	target.DeadlinePolicy.IsFollower = true
	require.ErrorIs(t, writeStrings(ctx, target, "old", 0, "key"), cache.ErrValuesOutdated)
	require.ErrorIs(t, target.DeleteEntries(ctx, []cache.Entry{{Key: []byte("key")}}), cache.ErrValuesOutdated)

	// The switch is scheduled, and reads the deadlines, before the follower has stored its own.
	readCount := 0
	target.DeadlinePolicy.ReadNextSwitch = func(context.Context, time.Time) time.Time {
		if readCount++; readCount == 1 {
			return time.Time{}
		}
		return moment
	}
	require.ErrorIs(t, writeStrings(ctx, target, "old", 0, "key"), cache.ErrValuesOutdated)
	require.Equal(t, "new", server.Get(ctx, "key").Val())
}

func TestBatchWithADeadlineFollowsSlotMigrations(t *testing.T) {
	t.Parallel()
	cluster, ctx := testenv.StartCluster(t, servers.ClusterOptions{}), t.Context()
	// The first key is absent when its slot migrates, so it is redirected. The second shares that slot, and is not.
	keys := []string{"{migrating}absent", "{migrating}present", "moved"}
	for i := range 100 {
		keys = append(keys, strconv.Itoa(i))
	}
	target := startTerm(t, cluster.Client, "job", time.Now(), time.Time{})
	require.NoError(t, writeStrings(ctx, target, "old", 0, keys[1:]...))
	require.Equal(t, time.Duration(-1), cluster.TTL(ctx, "moved").Val())

	findOtherShard := func(key string) int { return (cluster.Servers.FindShard(key) + 1) % len(cluster.Servers.Masters) }
	movedSlot := format.ComputeSlot("moved")
	require.NoError(t, cluster.Servers.MoveSlots(movedSlot, movedSlot, findOtherShard("moved")))
	finishMove, err := cluster.Servers.BeginMove(format.ComputeSlot(keys[0]), findOtherShard(keys[0]))
	require.NoError(t, err)
	expireAt := time.Now().Add(time.Hour).UnixMilli()
	require.NoError(t, writeStrings(ctx, target, "new", expireAt, keys[:2]...))
	require.NoError(t, writeStrings(ctx, target, "new", expireAt, keys[2:]...))
	require.NoError(t, finishMove())
	var entries []cache.Entry
	for _, key := range keys {
		require.Equal(t, "new", cluster.Get(ctx, key).Val(), key)
		// MIGRATE transfers a relative TTL, which shifts the expiry.
		require.InDelta(t, expireAt, cluster.PExpireTime(ctx, key).Val().Milliseconds(), float64(time.Minute.Milliseconds()), key)
		entries = append(entries, cache.Entry{Key: []byte(key)})
	}

	require.NoError(t, target.DeleteEntries(ctx, entries))
	for _, key := range keys {
		require.Zero(t, cluster.Exists(ctx, key).Val(), key)
	}
}
