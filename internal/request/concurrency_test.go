package request

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// simulateResponses passes responseCount sequential responses through limiter, and returns the time that it blocked.
func simulateResponses(t *testing.T, limiter *concurrencyLimiter, responseCount int, result response) (blocked time.Duration) {
	for range responseCount {
		start := time.Now()
		require.NoError(t, limiter.acquirePermit(t.Context(), func(string) {}))
		blocked += time.Since(start)
		time.Sleep(result.latency)
		limiter.releasePermit(result)
	}
	return blocked
}

func TestConcurrencyFollowsLatency(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fast, slow := response{latency: 10 * time.Millisecond}, response{latency: 200 * time.Millisecond}
		limiter := newConcurrencyLimiter(8, true)
		simulateResponses(t, limiter, 2*roundLength, fast)
		require.Equal(t, 8, limiter.limit)
		simulateResponses(t, limiter, 20, slow)
		require.Equal(t, 1, limiter.limit)
		simulateResponses(t, limiter, 8*roundLength, fast)
		require.Equal(t, 8, limiter.limit)
		simulateResponses(t, limiter, 300, slow)
		require.Equal(t, 8, limiter.limit, "a latency that load does not cause becomes the baseline")
	})
}

func TestRateLimitPausesAllRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter, rateLimited := newConcurrencyLimiter(8, true), response{failure: "HTTP 429", isOverload: true, isRateLimit: true}
		require.Equal(t, minPause+2*minPause, simulateResponses(t, limiter, 3, rateLimited))
		require.Equal(t, 1, limiter.limit)
		rateLimited.retryAfter = time.Minute
		simulateResponses(t, limiter, 1, rateLimited)
		require.Equal(t, time.Minute, simulateResponses(t, limiter, 1, response{}))
	})
}
