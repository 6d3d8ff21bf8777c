package reader

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/test/testenv"
)

// waitUntilCached waits until a miss of id is stored in Redis again.
func waitUntilCached(p *readerFixture, client redis.Cmdable, id string) {
	p.t.Helper()
	testenv.WaitUntil(p.t, "the value is cached", func() bool {
		return p.getError(id) == nil && client.Exists(p.t.Context(), p.key.formatKey(id)).Val() == 1
	})
}

func TestWithoutRedisLoadsStayWithinTheBoundAndCachingResumes(t *testing.T) {
	t.Parallel()
	c := testenv.StartRedis(t)
	var runningCount atomic.Int64
	unblocked := make(chan struct{})
	p := newFixture(t, c.Client, nil, options{MaxLoads: 3, Filter: Filter{Key: "bf", Format: Bitmap},
		Load: func(_ context.Context, id string) (string, error) {
			defer runningCount.Add(-1)
			if runningCount.Add(1) > 3 {
				return "", errors.New("over the bound")
			}
			<-unblocked
			return id, nil
		}})
	c.Server.Kill()
	var results []<-chan lookupResult[string]
	for i := range 40 {
		results = append(results, p.getAsync(t.Context(), strconv.Itoa(i%20)))
	}
	p.waitForMisses(40)
	testenv.WaitUntil(t, "MaxLoads loads are running", func() bool { return runningCount.Load() >= 3 })
	close(unblocked)
	for i, result := range results {
		require.Equal(t, newValueResult(strconv.Itoa(i%20)), <-result)
	}
	require.Error(t, p.Invalidate(t.Context(), "1"))
	require.Error(t, p.getReportedErrors())

	require.NoError(t, c.Server.Restart())
	waitUntilCached(p, c, "1")
}

func TestUnresponsiveRedisIsSkippedBeforeTheClientTimesOut(t *testing.T) {
	t.Parallel()
	c := testenv.StartRedis(t)
	proxy := testenv.StartProxy(t, c.Server.Addr())
	longTimeoutClient := redis.NewClient(&redis.Options{Addr: proxy.Addr(), ReadTimeout: time.Hour})
	t.Cleanup(func() { longTimeoutClient.Close() })
	p := newFixture(t, &redisconn.Client{UniversalClient: longTimeoutClient}, newFakeTable("1", "one", "2", "two"), options{})
	p.mustGet("1")
	proxy.Freeze()
	defer proxy.Restore()
	testenv.WaitUntil(t, "Get skips Redis", func() bool {
		select {
		case result := <-p.getAsync(t.Context(), "1"):
			return result == newValueResult("one")
		case <-time.After(100 * time.Millisecond):
			return false
		}
	})
	proxy.Restore()
	waitUntilCached(p, c, "2")
}

func TestCallerDeadlinesDoNotMarkRedisDown(t *testing.T) {
	t.Parallel()
	c, db := testenv.StartRedis(t), newFakeTable("1", "one")
	p := newFixture(t, c.Client, db, options{})
	p.mustGet("1")
	expired, cancel := context.WithTimeout(t.Context(), -time.Second)
	defer cancel()
	for range 50 {
		require.ErrorIs(t, (<-p.getAsync(expired, "1")).err, context.DeadlineExceeded)
	}
	p.mustGet("1")
	require.EqualValues(t, 1, db.loadCount.Load())
}

func TestOpenBreakerReturnsTheLastKnownValueOrTheFallback(t *testing.T) {
	t.Parallel()
	c, db := testenv.StartRedis(t), newFakeTable("known", "v1", "invalidated", "v1", "other", "v1")
	var cause error
	p := newFixture(t, c.Client, db, options{
		BreakAfter: 3, Local: Local{Size: 10, TTL: time.Millisecond, LastKnown: time.Hour},
		Fallback: func(_ context.Context, _ string, err error) (string, error) { cause = err; return "fallback", nil },
	})
	p.mustGet("known")
	p.mustGet("invalidated")
	require.NoError(t, p.Invalidate(t.Context(), "invalidated"))
	for i := range 5 {
		require.ErrorIs(t, p.getError(strconv.Itoa(i)), ErrNotFound, "ErrNotFound must not open the breaker")
	}
	c.Server.Kill()
	db.setLoadError(errors.New("too many connections"))
	db.loadCount.Store(0)

	for range 3 {
		require.Equal(t, "fallback", p.mustGet("other"))
		require.ErrorContains(t, cause, "too many connections")
	}
	for range 20 {
		require.Equal(t, "fallback", p.mustGet("invalidated"))
	}
	require.Less(t, db.loadCount.Load(), int64(10))
	testenv.WaitUntil(t, "the last known value is returned", func() bool { return p.mustGet("known") == "v1" && p.getEventCounts()[LastKnown] > 0 })

	db.setLoadError(nil)
	testenv.WaitUntil(t, "the breaker has closed", func() bool { return p.mustGet("other") == "v1" })
}

func TestGetLoadsFromTheDatabaseAtMaxmemory(t *testing.T) {
	t.Parallel()
	c := testenv.StartRedis(t, "--maxmemory", "1")
	p := newFixture(t, c.Client, newFakeTable("1", "one"), options{})
	require.Equal(t, "one", p.mustGet("1"))
	require.ErrorContains(t, p.getReportedErrors(), "OOM")
}

func TestScriptsRepeatedAfterALostReplyLoadAndStoreOnce(t *testing.T) {
	t.Parallel()
	c, db := testenv.StartRedis(t), newFakeTable("1", "one")
	proxy := testenv.StartProxy(t, c.Server.Addr())
	retryingClient := redis.NewClient(&redis.Options{Addr: proxy.Addr()})
	t.Cleanup(func() { retryingClient.Close() })
	acquire, store := proxy.CutAfter("'acquired'"), proxy.CutAfter("ARGV[5]")
	require.Equal(t, "one", newFixture(t, &redisconn.Client{UniversalClient: retryingClient}, db, options{MaxWait: mutexTTL / 2}).mustGet("1"))
	testenv.WaitForInterceptor(t, acquire)
	testenv.WaitForInterceptor(t, store)
	require.Equal(t, []string{"k:1"}, c.Keys(t.Context(), "*").Val())
	require.EqualValues(t, 1, db.loadCount.Load())
}
