package runner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/lock"
)

const (
	leasePollInterval = 100 * time.Millisecond
	progressInterval  = 500 * time.Millisecond
	// redisRetryTimeout bounds the retries of Redis calls before and after the work. It covers a failover.
	redisRetryTimeout = 8 * time.Second
	// startRetryTimeout is shorter, so that an unreachable server is reported quickly.
	startRetryTimeout = 2 * time.Second
	// maxLoads bounds the loads of one run, which are repeated if Redis loses data during them.
	maxLoads = 3
)

// ErrNotDue means that the job was no longer due when the daemon had acquired the lease.
var ErrNotDue = errors.New("no longer due")

// DaemonOptions are the options of a run that a daemon starts.
type DaemonOptions struct {
	// Decide is called once the lease is acquired, since another replica may have just
	// done the work. The zero Due ends the attempt with ErrNotDue.
	Decide func(StoredJobState, time.Time) schedule.Due
	// LastCheckpoint replaces the stored checkpoint if Redis has lost it. The run updates it.
	LastCheckpoint schedule.Checkpoint
	// OnMisses receives the number of missed slots and windows that this run found.
	OnMisses func(int)
}

// attempt is one call of Run.
type attempt struct {
	*Runner
	runSetup
	runState
	lease         *lock.Lease
	recordUpdater *state.RecordUpdater
	// detector is nil unless beginRun has started it, and no load has taken it yet.
	detector *state.DataLossDetector
	// hasHistoryEntry is set by finishRun if the run belongs in the history.
	hasHistoryEntry bool
	// isDataLossSuspected stays set for all later loads of this run.
	isDataLossSuspected bool
}

// Run calls work for job under its lease, and records the run. The returned run is valid
// even with an error; its Outcome is empty if work never began.
func (r *Runner) Run(ctx context.Context, job *jobs.Job, work WorkFunc, options Options) (state.Run, error) {
	options.Purpose = cmp.Or(options.Purpose, state.Load)
	run := state.Run{Job: job.Name, Purpose: options.Purpose, Holder: r.Name, Due: schedule.Due{Cause: schedule.Manual}}
	if run.Switch = options.Switch; run.Switch != nil {
		run.Due = schedule.Due{Cause: schedule.Switch, At: run.Switch.Moment}
	}
	if options.Daemon == nil && !options.Purpose.IsBrief() || options.isManualReload {
		run.By = GetOperator()
	}
	// A stop cancels the run as a signal does.
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	setup, err := r.prepareRun(job, options)
	if err != nil {
		return run, err
	}
	a := &attempt{Runner: r, runSetup: setup, recordUpdater: r.Store.NewRecordUpdater(job.Name)}
	a.runState = runState{run: run, storedState: StoredJobState{Job: job}, prunesRetiredOnly: options.PrunesRetiredOnly, isCluster: r.Cache.IsCluster()}
	prefetch := a.startPrefetch(ctx)
	defer prefetch.closeQuery()
	waitForState := a.prefetchState(ctx)
	if err := a.acquireLease(ctx); err != nil {
		return a.run, err
	}
	defer a.releaseLease(ctx)
	a.run.Term, a.run.IsPartial = a.lease.Token(), setup.isPartial

	// The work's context is a child of the lease's, so losing the lease cancels it synchronously.
	workCtx, cancel := context.WithCancelCause(a.lease.Context())
	defer cancel(nil)
	defer context.AfterFunc(ctx, func() { cancel(context.Cause(ctx)) })()
	if err := a.beginRun(workCtx, waitForState()); err != nil {
		return a.run, err
	}
	go a.publishProgress(workCtx, a.run)
	go a.controlWatcher.watchControls(workCtx, stop)
	env := r.buildEnv(a.lease.Context(), cache.Fence{Key: a.lease.TokenKey(), Term: a.lease.Token()}, setup, a.storedState)
	env.ResumeToken, env.prefetch = a.buildResumeToken(), prefetch
	// A switch waits just before its writes. The delete queue's reloads are too frequent to wait for each other.
	env.waitsForEarlierWrites = options.Purpose != state.Switchover && (options.Purpose != state.Reload || options.isManualReload)
	a.run.Result, err = RunWithLimits(workCtx, env, func(ctx context.Context, env *Env) (jobs.Result, error) {
		if err := r.bindParams(ctx, env, options, a.storedState, a.run.Started); err != nil {
			return jobs.Result{}, err
		}
		a.run.IsPartial, a.run.EventParamsDigest, a.run.EffectiveTime = env.hasOverriddenParams, env.DigestEventParams(), env.EffectiveTime
		if job.HasParamFrom(jobs.EffectiveTime) {
			a.windowDigest, a.isAfterSwitch = r.getReloadedJob(job).Triggers.DigestStartedWindows(env.EffectiveTime), env.IsAfterSwitch
		}
		return a.runWork(ctx, *env, work)
	})
	err = a.finishRun(ctx, err)
	return a.run, err
}

// buildResumeToken changes with the slot and the definition, after a successful run, and after a write that may have been late.
func (a *attempt) buildResumeToken() string {
	if a.options.Daemon == nil || a.run.Purpose != state.Load {
		return ""
	}
	record, lastStart := a.storedState.Record, int64(0)
	if record.LastSuccess != nil {
		lastStart = record.LastSuccess.Started.UnixNano()
	}
	// The ranges of a run with other params, or from before a switch, have other values.
	event, _ := a.storedState.Controls.FindEventParams(a.run.Job, a.run.Started)
	nextSwitch := a.storedState.BuildScheduleInput().FindNextSwitch(a.run.Started)
	return fmt.Sprintln(a.run.At.Unix(), a.storedState.Job.Digest(), lastStart, record.LateWriteCount,
		event.Revision, nextSwitch.UnixMicro(), record.GetEffectiveTime().UnixMicro())
}

func (a *attempt) acquireLease(ctx context.Context) error {
	holder := a.Name
	if a.options.isManualReload {
		holder += manualReloadSuffix
	} else if a.options.Purpose.IsBrief() {
		holder += formatHolderSuffix(a.options.Purpose)
	}
	defer a.rateLimiter.SetWaiting("")
	for hasLogged := false; ; hasLogged = true {
		err := retry.Do(ctx, startRetryTimeout, nil, func() (err error) {
			if err = a.CheckServers(ctx); err == nil {
				a.lease, err = a.acquireLeaseOnce(ctx, holder)
			}
			return err
		})
		heldErr, isHeld := errors.AsType[*lock.HeldError](err)
		mayWait := isHeld && (a.options.Wait || a.options.Daemon == nil && a.run.Switch == nil && isBriefHolder(heldErr.Holder))
		if !mayWait {
			return err
		}
		if !hasLogged {
			a.jobLog.Info("waiting for the lease", "holder", heldErr.Holder)
		}
		a.rateLimiter.SetWaiting("lease held by " + heldErr.Holder)
		if err := a.controlWatcher.pollControls(ctx); err != nil {
			return err
		}
		if err := retry.Sleep(ctx, leasePollInterval); err != nil {
			return err
		}
	}
}

// formatHolderSuffix returns the suffix of the lease holder's name during a brief run.
func formatHolderSuffix(purpose state.Purpose) string { return " (" + string(purpose) + ")" }

func isBriefHolder(holder string) bool {
	return strings.HasSuffix(holder, formatHolderSuffix(state.TopUp)) || strings.HasSuffix(holder, formatHolderSuffix(state.Reload)) ||
		strings.HasSuffix(holder, manualReloadSuffix) || isSwitchHolder(holder)
}

// runWork calls work, and repeats it if a failover or the loss of a Cluster shard dropped keys without ending the term.
func (a *attempt) runWork(ctx context.Context, env Env, work WorkFunc) (jobs.Result, error) {
	for loadCount, hasTimedOutBatch := 1, false; ; loadCount++ {
		result, err := a.runWorkAndWriteProof(ctx, env, work)
		hasTimedOutBatch = hasTimedOutBatch || result.HasTimedOutBatch
		result.HasTimedOutBatch = hasTimedOutBatch
		if !errors.Is(err, cache.ErrDataLost) {
			return result, err
		}
		if fenceErr := env.Fence.CheckWithRetry(ctx, a.Cache); fenceErr != nil {
			return result, fenceErr
		}
		if loadCount == maxLoads {
			return result, fmt.Errorf("%w (in each of %d loads; it may be evicting keys)", err, loadCount)
		}
		a.jobLog.Warn("loading again", "reason", err)
		a.isDataLossSuspected = true
	}
}

func (a *attempt) runWorkAndWriteProof(ctx context.Context, env Env, work WorkFunc) (result jobs.Result, err error) {
	if !a.isProvable() {
		env.DataLossSuspected = a.isDataLossSuspected
		return work(ctx, &env)
	}
	detector := a.detector
	a.detector = nil
	err = retry.Do(ctx, redisRetryTimeout, nil, func() (err error) {
		if detector == nil {
			if detector, err = a.Store.StartDataLossDetector(ctx, a.run.Job, a.target, a.run.Term); err != nil {
				return err
			}
		}
		return a.checkEarlierDataLoss(ctx)
	})
	if err != nil {
		return result, err
	}
	env.DataLossSuspected = a.isDataLossSuspected
	if result, err = work(ctx, &env); err != nil {
		return result, err
	}
	// The keys are written, so a signal must not prevent the proof.
	leaseCtx := env.LeaseContext
	return result, retry.Do(leaseCtx, redisRetryTimeout, nil, func() error { return detector.WriteProof(leaseCtx, a.getProofTime()) })
}

// checkEarlierDataLoss must follow StartDataLossDetector, so that no loss between the two calls goes undetected.
func (a *attempt) checkEarlierDataLoss(ctx context.Context) error {
	if !a.Cache.IsCluster() {
		return nil
	}
	record := a.storedState.Record
	isProven, err := a.Store.IsProven(ctx, a.run.Job, record)
	a.isDataLossSuspected = a.isDataLossSuspected || !isProven || a.wasUnfinished || record.LateWriteCount > record.RepairedLateWriteCount
	return err
}

func (a *attempt) publishProgress(ctx context.Context, run state.Run) {
	for retry.Sleep(ctx, progressInterval) == nil {
		_ = a.Store.PublishProgress(ctx, run, a.rateLimiter.GetStatus()) // progress is informational
	}
}
