package request

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

const (
	// A row is tried maxOverloadAttempts times, retryDelay times the attempt number apart, or more often after pauses that the application asked for.
	maxOverloadAttempts  = 3
	maxRateLimitAttempts = 10
	retryDelay           = 250 * time.Millisecond
	// fillTimeout is how long after its response a key may appear, since an application may write it asynchronously.
	fillTimeout       = time.Second
	fillCheckInterval = 50 * time.Millisecond
	// maxPendingFillCount bounds the keys that wait for fillTimeout.
	maxPendingFillCount = 1000
)

// run is a pipeline: rows -> those whose key needs a request -> requests -> a check of each key.
type run struct {
	env  *runner.Env
	rows *rowSpool
	// keys is nil for a job with no key.
	keys *keyChecker
	// check and onFault, which may be nil, receive the faults that the keys had before their requests.
	check    jobs.Check
	onFault  func(key string)
	client   client
	limiter  *concurrencyLimiter
	outcomes outcomes
	// redirects is for a job with no key, whose responses are the only evidence.
	redirects redirectTracker
}

func newRun(env *runner.Env, rows *rowSpool, keys *keyChecker) *run {
	settings := env.Job.Request
	return &run{
		env: env, rows: rows, keys: keys, client: newClient(settings), limiter: newConcurrencyLimiter(settings.Concurrency, env.Job.Backoff),
		outcomes: outcomes{failuresByCause: map[string]*failureGroup{}},
	}
}

// requestRows returns an error only if the run had to stop. Rows that failed are in r.outcomes.
func (r *run) requestRows(ctx context.Context) error {
	defer r.client.http.CloseIdleConnections()
	r.env.RateLimiter.BeginPhase("requesting", r.rows.rowCount)
	group, ctx := errgroup.WithContext(ctx)
	startStage := func(stage func() error) {
		group.Go(func() (err error) {
			defer recovery.CapturePanic(&err)
			return stage()
		})
	}
	pending, answered := make(chan row, batchSize), make(chan row, batchSize)
	startStage(func() error {
		defer close(pending)
		return r.selectRows(ctx, func(selected row) error { return sendRow(ctx, pending, selected) })
	})
	var workers sync.WaitGroup
	for range r.env.Job.Request.Concurrency {
		workers.Add(1)
		startStage(func() error {
			defer workers.Done()
			for next := range pending {
				if err := r.requestRow(ctx, next, answered); err != nil {
					return err
				}
			}
			return nil
		})
	}
	if r.keys != nil {
		startStage(func() error { return r.checkFills(ctx, answered) })
	}
	workers.Wait()
	close(answered)
	return group.Wait()
}

func sendRow(ctx context.Context, destination chan<- row, r row) error {
	select {
	case destination <- r:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// selectRows calls visit for each row, except those whose key is present and outlives the window.
func (r *run) selectRows(ctx context.Context, visit func(row) error) error {
	return r.rows.forEachBatch(func(batch []row) error {
		if r.keys != nil {
			keys := r.renderKeys(batch)
			expiryTimes, err := r.keys.readExpiryTimes(ctx, keys)
			if err != nil {
				return err
			}
			var faultyRows []row
			for i, candidate := range batch {
				if candidate.nullColumn != "" {
					expiryTimes[i] = redisconn.KeyMissing
				}
				if fault := r.keys.findFault(expiryTimes[i]); fault != "" {
					if r.check.AddFault(fault, keys[i]); r.onFault != nil {
						r.onFault(keys[i])
					}
					faultyRows = append(faultyRows, candidate)
				} else {
					r.keys.recordKey(expiryTimes[i])
				}
			}
			r.check.Checked += int64(len(batch))
			r.env.RateLimiter.AddSkippedRows(len(batch) - len(faultyRows))
			batch = faultyRows
		}
		for _, selected := range batch {
			if err := visit(selected); err != nil {
				return err
			}
		}
		return context.Cause(ctx)
	})
}

func (r *run) renderKeys(batch []row) []string {
	keys := make([]string, len(batch))
	for i, next := range batch {
		keys[i] = r.rows.builder.key.renderRow(next)
	}
	return keys
}

// requestRow sends a row's request, with retries, and passes the row to answered if it has a key to check.
func (r *run) requestRow(ctx context.Context, next row, answered chan<- row) error {
	request, err := r.rows.builder.buildRequest(ctx, next)
	if err != nil {
		r.env.RateLimiter.AddSkippedRows(1)
		r.outcomes.addFailure(err.Error(), r.rows.builder.describeRow(next))
		return nil
	}
	for attemptCount := 1; ; attemptCount++ {
		if err := r.env.RateLimiter.Wait(ctx, 1); err != nil {
			return err
		}
		if err := r.limiter.acquirePermit(ctx, r.env.RateLimiter.SetWaiting); err != nil {
			return err
		}
		result := r.client.sendRequest(request)
		if r.limiter.releasePermit(result); ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if result.isRateLimit && attemptCount < maxRateLimitAttempts {
			r.env.RateLimiter.AddSkippedRows(-1) // progress counts rows, not attempts
			continue
		}
		if r.keys == nil && result.failure == "" && result.redirectTarget != nil && r.redirects.recordRedirect(request.URL, result.redirectTarget, next) {
			result.failure = sharedTargetCause
		}
		err := r.outcomes.recordAttempt(result.failure)
		switch {
		case result.failure == "" && r.keys != nil:
			return sendRow(ctx, answered, next)
		case result.failure == "":
			r.outcomes.addSuccesses(1)
			return nil
		case result.isRateLimit:
			err = fmt.Errorf("stopped because %d requests for one row failed with %s; lower rate or concurrency", attemptCount, result.failure)
		}
		if err != nil || !result.isOverload || attemptCount >= maxOverloadAttempts {
			r.outcomes.addFailure(result.failure, r.rows.builder.describeRow(next))
			return err
		}
		r.env.RateLimiter.AddSkippedRows(-1)
		if err := retry.Sleep(ctx, time.Duration(attemptCount)*retryDelay); err != nil {
			return err
		}
	}
}

const unfilledCause = "the response did not fill the key"

// checkFills checks and extends the keys of answered rows, soon enough for keys with a short TTL.
func (r *run) checkFills(ctx context.Context, answered <-chan row) error {
	var pending []row
	var deadlines []time.Time
	for answered != nil || len(pending) > 0 {
		checkTime := time.After(fillCheckInterval)
		for isDue, newCount := false, 0; !isDue && newCount < batchSize; {
			input := answered
			if len(pending) >= maxPendingFillCount {
				input = nil
			}
			select {
			case next, isOpen := <-input:
				if isDue = !isOpen; isOpen {
					pending, deadlines, newCount = append(pending, next), append(deadlines, time.Now().Add(fillTimeout)), newCount+1
				} else {
					answered = nil
				}
			case <-checkTime:
				isDue = true
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
		checkedAt, keys := time.Now(), r.renderKeys(pending)
		expiryTimes, err := r.keys.extendKeys(ctx, keys)
		if err != nil {
			return err
		}
		remainingCount := 0
		for i, expiryTime := range expiryTimes {
			switch {
			case expiryTime != redisconn.KeyMissing:
				r.keys.recordKey(expiryTime)
				r.outcomes.addSuccesses(1)
			case checkedAt.Before(deadlines[i]):
				pending[remainingCount], deadlines[remainingCount] = pending[i], deadlines[i]
				remainingCount++
			case r.outcomes.addFailure(unfilledCause, fmt.Sprintf("%q", keys[i])):
				return errors.New("stopped because most requests failed or did not fill their key; check `key` and the application's Redis database")
			}
		}
		pending, deadlines = slices.Delete(pending, remainingCount, len(pending)), deadlines[:remainingCount]
	}
	return nil
}
