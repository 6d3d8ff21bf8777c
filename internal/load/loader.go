// Package load is the engine that warm-up and refresh jobs share. Its unit of work is a Scope, whose
// rows are read from PostgreSQL, encoded, written to Redis in batches and settled.
package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/encode"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// Loader holds one run's connections to PostgreSQL and Redis.
type Loader struct {
	*runner.Env
	DB     *source.DB
	Target *cache.Target
	Expiry *Expiry
	// StartedAt is when the run began.
	StartedAt time.Time

	shape   *jobs.Shape
	columns source.Columns
	// encoder only describes the job's values. Each scan renders with its own.
	encoder     *encode.Encoder
	connections *connectionPool
	// strategy is zero until chooseStrategy is called.
	strategy readStrategy
	// stopWindowWatcher is set by WithLoader. It follows the last write, and may be called again.
	stopWindowWatcher func() error
}

// Open connects to both servers, and checks the job against its query. It writes nothing.
func Open(ctx context.Context, env *runner.Env) (*Loader, error) {
	l := &Loader{Env: env, StartedAt: time.Now(), shape: env.Job.Shape()}
	// Each server takes several round trips, so both are opened concurrently.
	var group errgroup.Group
	group.Go(func() (err error) {
		l.Target, err = l.OpenTarget(ctx)
		return err
	})
	if err := cmp.Or(l.openQuery(ctx), group.Wait()); err != nil {
		if l.DB != nil {
			l.Close()
		}
		return nil, err
	}
	l.Target.Throttle = l.RateLimiter.WaitIfSlow
	l.Expiry = newExpiry(l.Env, l.Target.Now)
	return l, nil
}

func (l *Loader) openQuery(ctx context.Context) error {
	query, err := l.OpenQuery(ctx)
	if err != nil {
		return err
	}
	l.DB, l.columns, l.connections = query.DB, query.Columns, newConnectionPool(query.DB)
	l.encoder, err = l.newEncoder()
	return err
}

func (l *Loader) newEncoder() (*encode.Encoder, error) {
	return encode.New(l.shape, l.columns, getLogicalExpiry(l.Job) != nil)
}

// withJob returns a loader of another query with the same columns. It shares l's connections.
func (l *Loader) withJob(job *jobs.Job) *Loader {
	env, loader := *l.Env, *l
	env.Job, loader.Env, loader.strategy = job, &env, readStrategy{}
	return &loader
}

// Close ends the connections to the database.
func (l *Loader) Close() { l.connections.close() }

// WithLoader opens a loader, passes it to work, and adds Redis's eviction count to an error that eviction can cause.
func WithLoader(ctx context.Context, env *runner.Env, work func(*Loader) (jobs.Result, error)) (jobs.Result, error) {
	l, err := Open(ctx, env)
	if err != nil {
		return jobs.Result{}, err
	}
	defer l.Close()
	l.stopWindowWatcher = sync.OnceValue(l.WatchWindows(ctx))
	defer func() { _ = l.stopWindowWatcher() }() // for a panic in work
	result, err := work(l)
	err = cmp.Or(err, l.stopWindowWatcher())
	result.HasTimedOutBatch = l.Target.HasTimedOutBatch()
	if from, to := l.Expiry.GetAssignedRange(); result.WrittenCount > 0 && !from.IsZero() {
		extendExpiryRange(&result, from)
		extendExpiryRange(&result, to)
	}
	if !result.ExpiresFrom.IsZero() && result.ExpiresFrom.Before(l.Target.Now()) && err == nil {
		result.Warnings = append(result.Warnings, "the run took longer than the job's ttl, so some of its keys have expired already; raise ttl")
	}
	switch {
	case errors.Is(err, redisconn.ErrOutOfMemory):
		err = l.annotateEvictions(ctx, fmt.Errorf("wrote %d keys, then failed: %w", result.WrittenCount, err), &result)
	case err != nil && (errors.Is(err, cache.ErrFenced) || env.LeaseContext.Err() != nil):
		err = l.annotateEvictions(ctx, err, &result)
	}
	return result, err
}
