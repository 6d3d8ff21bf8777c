package request

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/preheat/preheat/internal/human"
)

const (
	// A round of latencies ends after roundLength responses, or after minRoundLength that took roundDuration.
	roundLength    = 32
	minRoundLength = 3
	roundDuration  = time.Second
	// A round is slow if its median exceeds both slowFactor times the baseline, and the baseline plus minSlowdown.
	slowFactor  = 2
	minSlowdown = 50 * time.Millisecond
	// baselineResetTimeout is how long rounds of single requests stay slow before that latency counts as normal: later pages may cost more.
	baselineResetTimeout = 30 * time.Second
	// Without Retry-After, the pause after a 429 doubles from minPause to maxPause.
	minPause = 500 * time.Millisecond
	maxPause = 30 * time.Second
)

// concurrencyLimiter bounds the requests in flight. It halves its limit when the application
// is slow or overloaded, raises it by one after each healthy round, and pauses on request.
type concurrencyLimiter struct {
	maxLimit       int
	watchesLatency bool

	mu                   sync.Mutex
	limit, inFlightCount int
	// released is closed, and set to nil, when a waiter may be able to continue.
	released    chan struct{}
	pausedUntil time.Time
	nextPause   time.Duration
	// reducedAt excludes the requests that started under a higher limit from further decisions.
	reducedAt      time.Time
	latencies      []time.Duration
	roundStartedAt time.Time
	baseline       time.Duration
}

func newConcurrencyLimiter(maxLimit int, watchesLatency bool) *concurrencyLimiter {
	return &concurrencyLimiter{maxLimit: maxLimit, limit: maxLimit, watchesLatency: watchesLatency, nextPause: minPause, roundStartedAt: time.Now()}
}

// acquirePermit blocks until a request may start. Before it blocks, it passes the reason to setWaiting.
func (l *concurrencyLimiter) acquirePermit(ctx context.Context, setWaiting func(string)) error {
	for ctx.Err() == nil {
		l.mu.Lock()
		pause := time.Until(l.pausedUntil)
		if pause <= 0 && l.inFlightCount < l.limit {
			l.inFlightCount++
			l.mu.Unlock()
			return nil
		}
		if l.released == nil {
			l.released = make(chan struct{})
		}
		released, reason := l.released, fmt.Sprintf("the application is slow: %d of %d concurrent requests", l.limit, l.maxLimit)
		l.mu.Unlock()
		var pauseEnded <-chan time.Time
		if pause > 0 {
			pauseEnded, reason = time.After(pause), "the application asked for a pause of "+human.FormatDuration(pause.Round(100*time.Millisecond))
		}
		setWaiting(reason)
		select {
		case <-released:
		case <-pauseEnded:
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

// releasePermit ends the request that acquirePermit allowed.
func (l *concurrencyLimiter) releasePermit(result response) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	l.inFlightCount--
	if l.released != nil {
		close(l.released)
		l.released = nil
	}
	isCurrent := !now.Add(-result.latency).Before(l.reducedAt)
	pause := result.retryAfter
	if result.isRateLimit && pause == 0 && isCurrent {
		pause, l.nextPause = l.nextPause, min(2*l.nextPause, maxPause)
	}
	if until := now.Add(pause); result.isRateLimit && until.After(l.pausedUntil) {
		l.pausedUntil = until
	}
	switch {
	case !isCurrent:
	case result.isOverload:
		l.reduceLimit(now)
	case result.failure == "": // an error page says nothing about the latency of real ones
		l.nextPause = minPause
		l.recordLatency(result.latency, now)
	}
}

func (l *concurrencyLimiter) reduceLimit(now time.Time) {
	l.limit, l.reducedAt, l.latencies, l.roundStartedAt = max(l.limit/2, 1), now, l.latencies[:0], now
}

func (l *concurrencyLimiter) recordLatency(latency time.Duration, now time.Time) {
	l.latencies = append(l.latencies, latency)
	if len(l.latencies) < minRoundLength || len(l.latencies) < roundLength && now.Sub(l.roundStartedAt) < roundDuration {
		return
	}
	slices.Sort(l.latencies)
	median := l.latencies[len(l.latencies)/2]
	l.latencies, l.roundStartedAt = l.latencies[:0], now
	isSlow := l.watchesLatency && l.baseline > 0 && median > max(slowFactor*l.baseline, l.baseline+minSlowdown)
	switch {
	case !isSlow:
		if l.limit = min(l.limit+1, l.maxLimit); l.baseline == 0 || median < l.baseline {
			l.baseline = median
		}
	case l.limit > 1:
		l.reduceLimit(now)
	case now.Sub(l.reducedAt) > baselineResetTimeout:
		l.baseline = median
	}
}
