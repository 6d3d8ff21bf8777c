package runner

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/ratelimit"
	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// maxSchemaAttempts bounds the calls of work that keeps failing with source.ErrSchemaChanged.
const maxSchemaAttempts = 5

// ErrTimeout means that the job's timeout ended the run.
var ErrTimeout = errors.New("timed out")

// Options configure one run. The zero value is a manual load.
type Options struct {
	// Purpose says what the work does to the job's keys; empty means state.Load.
	Purpose state.Purpose
	// Wait waits for a lease that is held, instead of failing with a *lock.HeldError.
	Wait bool
	// Force overrides the shrink guard.
	Force bool
	// Reseed is passed on to Env.
	Reseed bool
	// PrunesRetiredOnly is true if a state.Retire keeps the keys of the job's current template.
	PrunesRetiredOnly bool
	// Params override the job's, by name.
	Params map[string]string
	// At, if set, is the time as of which read-only work runs: for its event, its effective time and its expiry.
	At time.Time
	// Rate is a further limit for this run, in rows a second; 0 means none.
	Rate int
	// Switch is recorded with a state.Switchover, whose work completes it. Such a run takes the lease from any other kind of run.
	Switch *state.Switch
	// LeaseTTL, if not 0, replaces the file's `lease`.
	LeaseTTL time.Duration
	// OnStart, if set, is called once with the run's progress, before the lease is acquired. It must not block.
	OnStart func(*ratelimit.Progress)
	// Daemon is set by the daemon only.
	Daemon *DaemonOptions
	// isManualReload distinguishes the state.Reload of `run --keys-file` from those of the delete queue.
	isManualReload bool
	// isKindRun is true if the work is Kind.Run, which opens the job's query.
	isKindRun bool
}

// ReadEnv returns the Env for read-only work; it takes no lease. If Redis cannot be read, the error
// comes with an Env that is missing only LastRowCount and the windows of `schedule add`.
func (r *Runner) ReadEnv(ctx context.Context, job *jobs.Job, options Options) (*Env, error) {
	setup, err := r.prepareRun(job, options)
	if err != nil {
		return nil, err
	}
	return r.readEnv(ctx, job, setup)
}

func (r *Runner) readEnv(ctx context.Context, job *jobs.Job, setup runSetup) (*Env, error) {
	storedState, err := r.ReadStoredState(ctx, job)
	if err == nil {
		err = setup.controlWatcher.applyControls(storedState.Controls)
	}
	env := r.buildEnv(context.WithoutCancel(ctx), cache.Fence{}, setup, storedState)
	if err != nil {
		return env.WithEffectiveTime(time.Now()), err
	}
	return env, r.bindParams(ctx, env, setup.options, storedState, time.Now())
}

// ReadStoredState returns job with its Controls and Record. With an error, it returns the part that was read.
func (r *Runner) ReadStoredState(ctx context.Context, job *jobs.Job) (storedState StoredJobState, err error) {
	storedState.Job = job
	if storedState.Controls, err = r.Store.ReadControls(ctx); err != nil {
		return storedState, err
	}
	target, err := r.Store.ResolveTarget(ctx, job.GetKeyTemplate())
	if err == nil {
		storedState.Record, err = r.Store.ReadRecord(ctx, job.Name, target)
	}
	return storedState, err
}

// RunReadOnly calls work that writes nothing, such as a dry run or a plain verify, within
// the job's timeout and limits. It takes no lease and writes no record.
func (r *Runner) RunReadOnly(ctx context.Context, job *jobs.Job, work WorkFunc, options Options) (jobs.Result, error) {
	setup, err := r.prepareRun(job, options)
	if err != nil {
		return jobs.Result{}, err
	}
	env, err := r.readEnv(ctx, job, setup)
	if err != nil {
		return jobs.Result{}, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go setup.controlWatcher.watchControls(ctx, cancel)
	return RunWithLimits(ctx, env, work)
}

// runSetup is what a run needs before it acquires the lease or reads Redis.
type runSetup struct {
	options    Options
	jobsConfig *jobs.Config
	// boundJob has options.Params applied, and isPartial is true if they differ from the job's.
	boundJob       *jobs.Job
	isPartial      bool
	rateLimiter    *ratelimit.Limiter
	controlWatcher *controlWatcher
	jobLog         *slog.Logger
}

func (r *Runner) prepareRun(job *jobs.Job, options Options) (runSetup, error) {
	boundJob, err := job.WithParams(options.Params)
	if err != nil {
		return runSetup{}, err
	}
	watcher := r.newControlWatcher(job, options)
	if options.OnStart != nil {
		options.OnStart(&watcher.rateLimiter.Progress)
	}
	return runSetup{
		options: options, jobsConfig: r.GetConfig(), boundJob: boundJob, isPartial: !slices.Equal(boundJob.Params, job.Params),
		rateLimiter: watcher.rateLimiter, controlWatcher: watcher, jobLog: r.Log.With("job", job.Name),
	}, nil
}

// buildEnv is the only constructor of a run's Env. fence is zero for work without a lease.
func (r *Runner) buildEnv(leaseCtx context.Context, fence cache.Fence, setup runSetup, storedState StoredJobState) *Env {
	job := storedState.Job
	windows, cancelledWindows := r.windowIndex.Load().listWindows(job, storedState.Controls)
	lastRowCount, hasDefinitionChanged := int64(0), storedState.Record.IsKeyTemplateNew()
	if lastLoad := storedState.Record.LastSuccess; lastLoad != nil {
		lastRowCount, hasDefinitionChanged = lastLoad.Rows, lastLoad.Definition != job.Digest()
		if lastLoad.EventParamsDigest != "" {
			lastRowCount = 0 // an event's row count is no baseline for the job's own params
		}
	}
	return &Env{
		Config: setup.jobsConfig, Job: setup.boundJob, Cache: r.Cache, Fence: fence, LeaseContext: leaseCtx, RateLimiter: setup.rateLimiter, Log: setup.jobLog,
		IsPartial: setup.isPartial, Force: setup.options.Force, Reseed: setup.options.Reseed,
		Windows: windows, CancelledWindows: cancelledWindows, ReadWindows: r.newWindowReader(job), deadlinePolicy: r.buildDeadlinePolicy(storedState),
		LastRowCount: lastRowCount, DefinitionChanged: hasDefinitionChanged,
		ListLiveFilterKeys: func(ctx context.Context) ([]string, error) { return r.listLiveFilterKeys(ctx, job) },
	}
}

// listLiveFilterKeys returns the filter keys in the files of other live daemons. It includes
// job's own key only if one of them has it under another job name.
func (r *Runner) listLiveFilterKeys(ctx context.Context, job *jobs.Job) (filterKeys []string, err error) {
	daemons, err := r.Store.ListDaemons(ctx)
	var daemonsWithJob []string
	if err == nil && job.Bloom != nil {
		daemonsWithJob, err = r.Store.ListDaemonsWithFilterJob(ctx, job.Bloom.Key, job.Name)
	}
	for _, daemon := range daemons {
		if daemon.Name == r.Name { // its own heartbeat is stale just after a reload
			continue
		}
		if slices.Contains(daemonsWithJob, daemon.Name) {
			daemon.FilterKeys = slices.DeleteFunc(daemon.FilterKeys, func(key string) bool { return key == job.Bloom.Key })
		}
		filterKeys = append(filterKeys, daemon.FilterKeys...)
	}
	return filterKeys, err
}

// RunWithLimits calls work with the job's timeout, and throttles it while Redis is slow. A panic becomes an
// error, and a schema change restarts work. If ctx ended, the error wraps its cause.
func RunWithLimits(ctx context.Context, env *Env, work WorkFunc) (jobs.Result, error) {
	if timeout := env.Job.Timeout; timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, timeout, fmt.Errorf("%w after %s (the job's timeout)", ErrTimeout, human.FormatDuration(timeout)))
		defer cancel()
	}
	if env.Job.Backoff {
		defer env.RateLimiter.BackOffWhenSlow(ctx, func(ctx context.Context) error { return env.Cache.Ping(ctx).Err() })()
	}
	result, err := restartOnSchemaChange(reportLockWaits(ctx, env), env, work)
	if cause := context.Cause(ctx); err != nil && cause != nil && !errors.Is(err, cause) {
		err = fmt.Errorf("%w: %w", cause, err)
	}
	return result, err
}

func restartOnSchemaChange(ctx context.Context, env *Env, work WorkFunc) (jobs.Result, error) {
	for attemptCount, hasTimedOutBatch := 1, false; ; attemptCount++ {
		result, err := callWithRecovery(ctx, env, work)
		hasTimedOutBatch = hasTimedOutBatch || result.HasTimedOutBatch
		result.HasTimedOutBatch = hasTimedOutBatch
		if panicErr, isPanic := errors.AsType[*recovery.PanicError](err); isPanic {
			env.Log.Error("recovered from a panic", "panic", panicErr.Message, "stack", panicErr.Stack)
		}
		if !errors.Is(err, source.ErrSchemaChanged) || ctx.Err() != nil {
			return result, err
		}
		if attemptCount == maxSchemaAttempts {
			return result, fmt.Errorf("%w (in each of %d attempts)", err, attemptCount)
		}
		env.Log.Warn("restarting the run", "reason", err)
	}
}

func callWithRecovery(ctx context.Context, env *Env, work WorkFunc) (_ jobs.Result, err error) {
	defer recovery.CapturePanic(&err)
	return work(ctx, env)
}
