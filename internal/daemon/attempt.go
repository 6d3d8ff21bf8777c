package daemon

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

const (
	// permitRenewalInterval is also how often replicas redistribute the overall rate.
	permitRenewalInterval = 250 * time.Millisecond
	// unrecordedRetryDelay follows an attempt whose failure could not be recorded.
	unrecordedRetryDelay = time.Second
)

// attempt is one execution of a job, in its own goroutine. The scheduler reads
// its results only after receiving it from endedAttempts.
type attempt struct {
	*Daemon
	jobRunner  *runner.Runner
	semaphore  state.Semaphore
	job        *jobs.Job
	purpose    state.Purpose
	localState localJobState
	stop       context.CancelCauseFunc
	// confirmation is nil until a run other than a top-up is confirmed under the lease. The scheduler may read it at any time.
	confirmation atomic.Pointer[runConfirmation]

	decision schedule.Decision
	run      state.Run
	err      error
	heal     schedule.HealRun
}

func getPurpose(due schedule.Due) state.Purpose {
	switch due.Cause {
	case schedule.Verify:
		return state.Repair
	case schedule.TopUp:
		return state.TopUp
	}
	return state.Load
}

func (a *attempt) needsPermit() bool { return a.purpose != state.TopUp }

func (s *scheduler) startAttempt(ctx context.Context, e *jobEntry, due schedule.Due, permit state.PermitStatus) {
	a := &attempt{Daemon: s.Daemon, jobRunner: s.jobRunner, semaphore: s.newSemaphore(getPermitClass(e.decision)), job: e.job, purpose: getPurpose(due), localState: e.localJobState}
	ctx, a.stop = context.WithCancelCause(ctx)
	s.activeAttempts[e.job.Name] = a
	go func() {
		if a.needsPermit() {
			release := a.keepPermit(ctx, permit)
			a.executeRun(ctx)
			release()
		} else {
			a.executeRun(ctx)
		}
		a.stop(nil)
		s.endedAttempts <- a
	}()
}

// keepPermit renews the job's permit, and this replica's ratio of the overall rate, until release is called.
func (a *attempt) keepPermit(ctx context.Context, permit state.PermitStatus) (release func()) {
	updateRateRatio := func(permit state.PermitStatus) {
		if permit.OwnCount > 0 {
			a.jobRunner.SetRateRatio(float64(permit.OwnCount) / float64(permit.TotalCount))
		}
	}
	updateRateRatio(permit)
	// The permit is kept after a signal, until the run has cleaned up.
	ctx = context.WithoutCancel(ctx)
	renewalCtx, stop := context.WithCancel(ctx)
	var renewer sync.WaitGroup
	renewer.Go(func() {
		for retry.Sleep(renewalCtx, permitRenewalInterval) == nil {
			permit, _ := a.semaphore.Acquire(renewalCtx, a.job.Name) // the run reports Redis errors itself
			updateRateRatio(permit)
		}
	})
	return func() {
		stop()
		renewer.Wait()
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_ = a.semaphore.Release(ctx, a.job.Name) // the permit expires anyway
	}
}

func (a *attempt) executeRun(ctx context.Context) {
	reportStartOnce := sync.OnceFunc(a.reportStart)
	daemonOptions := &runner.DaemonOptions{
		Decide: func(storedState runner.StoredJobState, now time.Time) schedule.Due {
			return a.confirmRun(ctx, storedState, now)
		},
		LastCheckpoint: a.localState.lastCheckpoint,
		OnMisses:       func(missCount int) { a.metrics.RecordMisses(a.job.Name, missCount) },
	}
	a.run, a.err = a.jobRunner.Run(ctx, a.job, func(ctx context.Context, env *runner.Env) (jobs.Result, error) {
		reportStartOnce()
		return a.executeWork(ctx, env)
	}, runner.Options{Purpose: a.purpose, Daemon: daemonOptions})
	a.localState.lastCheckpoint = daemonOptions.LastCheckpoint
	if a.run.Outcome == "" {
		return
	}
	a.reportOutcome()
	if a.decision.IsRecovery && a.purpose == state.Load && ctx.Err() == nil {
		stats, _ := a.jobRunner.Cache.ReadShardInfo(ctx, "stats") // on an error, the backoff ignores evictions
		a.heal.Started, a.heal.Ended, a.heal.Cause, a.heal.EvictedKeyCount = a.run.Started, time.Now(), a.run.Cause, stats.Sum("evicted_keys")
	}
}

func (a *attempt) executeWork(ctx context.Context, env *runner.Env) (jobs.Result, error) {
	kind := a.kinds.GetKind(a.job)
	switch a.purpose {
	case state.Repair:
		options := readiness.VerifyOptions{VerifyOptions: runner.VerifyOptions{Repair: true}, MinCoverage: 1}
		result, _, err := readiness.RunVerification(ctx, env, kind, options)
		return result, err
	case state.TopUp:
		return kind.(runner.FilterKind).TopUp(ctx, env)
	}
	return kind.Run(ctx, env)
}

// confirmRun repeats the decision under the lease, with the current storedState.
func (a *attempt) confirmRun(ctx context.Context, storedState runner.StoredJobState, now time.Time) schedule.Due {
	if a.localState.filter.RunCause != "" {
		// The last probe may have seen a rebuild that was still in progress.
		a.localState.filter, _ = a.probeFilter(ctx, a.jobRunner, a.job) // the next probe tries again
	}
	input := a.localState.buildScheduleInput(storedState)
	a.decision = input.Decide(now)
	a.heal.IsInWindow = len(input.ListOpenWindows(now)) > 0
	switch {
	case a.purpose == state.TopUp:
		return a.decision.TopUp
	case a.decision.WaitReason != "", getPurpose(a.decision.Run) != a.purpose:
		return schedule.Due{}
	}
	a.confirmation.Store(&runConfirmation{localState: a.localState, storedState: storedState, decidedAt: now, decision: a.decision})
	return a.decision.Run
}

func (a *attempt) reportStart() {
	if a.purpose == state.TopUp {
		return
	}
	due := a.decision.Run
	a.metrics.SetRunning(a.job.Name, true)
	if due.At.After(a.localState.DefinitionReadAt) {
		a.metrics.RecordStartDelay(time.Since(due.At))
	}
	attrs := []any{"job", a.job.Name, "cause", due.Cause}
	if !due.At.IsZero() {
		attrs = append(attrs, "slot", due.At)
	}
	if reason := a.localState.filter.RebuildReason; reason != "" {
		attrs = append(attrs, "reason", reason)
	}
	a.log.Info("run started", append(attrs, "operation", a.purpose.GetOperation())...)
}

func (a *attempt) reportOutcome() {
	run := a.run
	a.metrics.SetRunning(run.Job, false)
	a.metrics.RecordRun(run)
	log := a.log.With("job", run.Job, "cause", run.Cause, "took", human.FormatDuration(run.GetDuration()), "operation", run.Purpose.GetOperation())
	for _, warning := range run.Warnings {
		log.Warn("run warning", "detail", warning)
	}
	switch {
	case run.Outcome == state.Cancelled:
		log.Info("run stopped", "reason", a.err)
	case a.err != nil:
		log.Error("run failed", "result", run.Outcome, "error", a.err)
	case run.Purpose == state.TopUp:
		log.Debug("run done", "added", run.WrittenCount)
	case run.Check != nil:
		log.Info("run done", "coverage", human.FormatPercent(run.Check.ComputeCoverage()), "checked", run.Check.Checked,
			"missing", run.Check.Missing, "wrong", run.Check.Wrong, "repaired", run.Check.Repaired)
	default:
		log.Info("run done", "rows", run.RowCount, "keys", run.KeyCount, "dropped", run.DroppedCount, "pruned", run.PrunedCount)
	}
}
