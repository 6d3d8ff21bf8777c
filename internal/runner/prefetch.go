package runner

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// startCall calls call in the background. Each call of wait returns its result.
func startCall[T any](call func() (T, error)) (wait func() (T, error)) {
	wait = sync.OnceValues(func() (_ T, err error) {
		defer recovery.CapturePanic(&err)
		return call()
	})
	go func() { _, _ = wait() }()
	return wait
}

// OpenedQuery is a connection on which a job's query was described. Its user closes DB.
type OpenedQuery struct {
	DB      *source.DB
	Columns source.Columns
}

// prefetch is the work of OpenQuery and OpenTarget, which a manual load starts before it acquires the lease.
// It reads no row and writes nothing, so it needs no term. Each result is used at most once.
type prefetch struct {
	job            *jobs.Job
	waitForQuery   func() (OpenedQuery, error)
	waitForProfile func() (cache.ServerProfile, error)
	cancelQuery    context.CancelCauseFunc

	isQueryTaken, isProfileTaken atomic.Bool
}

// OpenTarget returns the target of the run's writes.
func (env *Env) OpenTarget(ctx context.Context) (*cache.Target, error) {
	target, err := env.newTarget(ctx)
	if err != nil {
		return nil, err
	}
	if target.DeadlinePolicy = env.NewDeadlinePolicy(); env.waitsForEarlierWrites {
		err = target.WaitForEarlierWrites(ctx)
	}
	return target, err
}

func (env *Env) newTarget(ctx context.Context) (*cache.Target, error) {
	if p := env.prefetch; p != nil && p.waitForProfile != nil && !p.isProfileTaken.Swap(true) {
		profile, err := p.waitForProfile()
		if err != nil {
			return nil, err
		}
		return profile.NewTarget(env.Cache, env.Fence), nil
	}
	return cache.NewTarget(ctx, env.Cache, env.Fence)
}

// OpenQuery connects to the job's database and describes its query. It refuses a replica whose lag would hide changes from the job.
func (env *Env) OpenQuery(ctx context.Context) (OpenedQuery, error) {
	job := env.Job
	if p := env.prefetch; p != nil && p.job.Query == job.Query && slices.Equal(p.job.Params, job.Params) && !p.isQueryTaken.Swap(true) {
		defer context.AfterFunc(ctx, func() { p.cancelQuery(context.Cause(ctx)) })()
		return p.waitForQuery()
	}
	env.prefetch.closeQuery()
	db, columns, err := source.OpenQuery(ctx, env.Config.Databases[job.Database], source.NewJobQuery(job), job.IsSettlingEnabled() || job.Bloom != nil, env.Log)
	return OpenedQuery{db, columns}, err
}

// startPrefetch returns nil except for RunManually. A daemon's run may not be due, a wait for the lease
// may be long, and the value of a computed param is not known yet.
func (a *attempt) startPrefetch(ctx context.Context) *prefetch {
	job := a.boundJob
	hasComputedParam := slices.ContainsFunc(job.Params, func(param jobs.Param) bool { return param.From != "" })
	if !a.options.isKindRun || a.options.Wait || hasComputedParam || job.Shape() == nil && job.Bloom == nil {
		return nil
	}
	env := &Env{Config: a.jobsConfig, Job: job, RateLimiter: a.rateLimiter, Log: a.jobLog}
	queryCtx, cancelQuery := context.WithCancelCause(reportLockWaits(ctx, env))
	p := &prefetch{job: job, cancelQuery: cancelQuery, waitForQuery: startCall(func() (OpenedQuery, error) { return env.OpenQuery(queryCtx) })}
	if job.Shape() != nil {
		p.waitForProfile = startCall(func() (cache.ServerProfile, error) { return cache.ReadServerProfile(ctx, a.Cache, true) })
	}
	return p
}

// closeQuery ends the connection, unless the work has taken it. p may be nil.
func (p *prefetch) closeQuery() {
	if p == nil || p.isQueryTaken.Swap(true) {
		return
	}
	p.cancelQuery(nil)
	if query, err := p.waitForQuery(); err == nil {
		query.DB.Close()
	}
}

// prefetchState reads the record and the controls while the lease is acquired. wait returns nil unless
// the controls are as recent as those of a controlWatcher.
func (a *attempt) prefetchState(ctx context.Context) (wait func() *state.Controls) {
	start := time.Now()
	var controls *state.Controls
	var reads sync.WaitGroup
	if !a.run.Purpose.IsBrief() {
		reads.Go(func() { a.recordUpdater.Prefetch(ctx) })
		reads.Go(func() {
			if current, err := a.Store.ReadControls(ctx); err == nil { // beginRun repeats a failed read
				controls = &current
			}
		})
	}
	return func() *state.Controls {
		if reads.Wait(); time.Since(start) > controlPollInterval {
			return nil
		}
		return controls
	}
}
