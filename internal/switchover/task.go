package switchover

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/lock"
)

const (
	// leaseAdvance is how long before the moment the lease is taken, plus leaseRoundTrips round trips to Redis.
	leaseAdvance    = 250 * time.Millisecond
	leaseRoundTrips = 30
	// minLeaseTTL is short, so that another replica switches within a second of a killed one. It doubles if the lease is lost.
	minLeaseTTL         = 500 * time.Millisecond
	leasePollInterval   = 25 * time.Millisecond
	clockSampleInterval = time.Second
	// The read-ahead is repeated repeatFactor times its duration before the moment, plus repeatMargin.
	repeatFactor = 3
	repeatMargin = 2 * time.Second
	// The delay after a failure doubles from minRetryDelay to maxRetryDelay.
	minRetryDelay = 100 * time.Millisecond
	maxRetryDelay = 5 * time.Second
	// recordTimeout bounds the delay that recording a failure adds to the next attempt.
	recordTimeout = 500 * time.Millisecond
)

// task makes one switch of one job, unless another replica does.
type task struct {
	runner      *runner.Runner
	readPermits *semaphore.Weighted
	job         *jobs.Job
	log         *slog.Logger
	moment      time.Time
	// previousTime is the effective time of the values that are in the cache.
	previousTime  time.Time
	eventRevision int64
	// readAheadTime is how long before the moment a task starts.
	readAheadTime time.Duration

	cancel  context.CancelFunc
	isEnded atomic.Bool
}

// isStillDue is false once the switch is made, its window is moved or cancelled, or the job is paused.
func (t *task) isStillDue(stored runner.StoredJobState) bool {
	input := stored.BuildScheduleInput()
	return !stored.Record.HasSwitched(t.moment) && !input.IsPaused && input.FindNextSwitch(t.moment.Add(-time.Nanosecond)).Equal(t.moment)
}

func (t *task) runUntilSwitched(ctx context.Context) {
	var changes *changeSet
	err := t.retryUntilSuccess(ctx, "cannot read ahead for a switch", func() (err error) {
		changes, err = t.readAhead(ctx)
		return err
	})
	if err != nil {
		return
	}
	t.recordFailure(ctx, nil)
	t.log.Info("switch prepared", "changed", len(changes.entries), "removed", len(changes.removedKeys))
	changes = t.repeatReadAhead(ctx, changes)
	if t.trackChangesUntil(ctx, changes, t.moment.Add(-leaseAdvance)); ctx.Err() != nil {
		return
	}
	leaseTTL := minLeaseTTL + leaseRoundTrips*changes.target.GetRoundTripTime()
	_ = t.retryUntilSuccess(ctx, "switch failed", func() error { // it fails only if ctx ends
		err := t.switchUnderLease(ctx, changes, leaseTTL)
		if err != nil {
			leaseTTL = max(leaseTTL, min(2*leaseTTL, t.runner.GetConfig().Lease))
		}
		return err
	})
}

// trackChangesUntil keeps changes current until leaseRoundTrips round trips before endTime. It also samples the round-trip
// time again, since a value that was measured under the load of a read-ahead would lengthen the lease.
func (t *task) trackChangesUntil(ctx context.Context, changes *changeSet, endTime time.Time) {
	interval := clockSampleInterval
	if t.job.Follow != nil {
		interval = changePollInterval
	}
	for ctx.Err() == nil {
		target := changes.target
		_ = target.SampleClock(ctx, target.Client) // after an error, the earlier samples apply
		remaining := endTime.Sub(target.Now()) - leaseRoundTrips*target.GetRoundTripTime()
		if remaining <= 0 {
			return
		}
		pollCtx, cancel := context.WithTimeout(ctx, remaining)
		if retry.Sleep(pollCtx, interval) == nil {
			t.updateChanges(pollCtx, changes)
		}
		cancel()
	}
}

// retryUntilSuccess returns an error only if ctx ends. It logs and records each error that differs from the previous one.
func (t *task) retryUntilSuccess(ctx context.Context, message string, attempt func() error) error {
	for delay, lastError := minRetryDelay, ""; ; delay = min(2*delay, maxRetryDelay) {
		err := attempt()
		if err == nil || ctx.Err() != nil && !errors.Is(err, lock.ErrLost) {
			return ctx.Err()
		}
		if err.Error() != lastError {
			lastError = err.Error()
			t.log.Error(message, "error", err)
			t.recordFailure(ctx, &state.SwitchFailure{Moment: t.moment, Error: strings.ToValidUTF8(fmt.Sprintf("%.2000s", lastError), "")})
		}
		if err := retry.Sleep(ctx, delay); err != nil {
			return err
		}
	}
}

// recordFailure stores failure for readiness; nil clears it. An error is only logged, since a switch that fails becomes late anyway.
func (t *task) recordFailure(ctx context.Context, failure *state.SwitchFailure) {
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	record, err := t.runner.Store.ReadJobRecord(ctx, t.job.Name)
	if err == nil && (failure != nil || record.SwitchFailure != nil) {
		_, err = t.runner.Store.UpdateJobRecord(ctx, t.job.Name, func(record *state.Record) error {
			record.SwitchFailure = failure
			return nil
		})
	}
	if err != nil {
		t.log.Debug("cannot record the state of the switch", "error", err)
	}
}

// repeatReadAhead reads again shortly before the moment, if there is time. It returns changes if that fails or is too slow.
func (t *task) repeatReadAhead(ctx context.Context, changes *changeSet) *changeSet {
	repeatTime := t.moment.Add(-repeatFactor*changes.readDuration - repeatMargin)
	if repeatTime.Sub(changes.target.Now()) < repeatMargin {
		return changes
	}
	t.trackChangesUntil(ctx, changes, repeatTime) // a migration may lock the table by then
	ctx, cancel := context.WithTimeout(ctx, t.moment.Sub(changes.target.Now())-repeatMargin/2)
	defer cancel()
	newerChanges, err := t.readAhead(ctx)
	if err != nil {
		t.log.Debug("keeping the first read-ahead", "error", err)
		return changes
	}
	return newerChanges
}

// switchUnderLease returns nil if this replica or another has made the switch, or if it is no longer due.
func (t *task) switchUnderLease(ctx context.Context, changes *changeSet, leaseTTL time.Duration) error {
	for {
		record := &state.Switch{Moment: t.moment, EffectiveTime: changes.effectiveTime, KeyCount: changes.keyCount}
		run, err := t.runner.Run(ctx, t.job, func(ctx context.Context, env *runner.Env) (jobs.Result, error) {
			return t.writeIfDue(ctx, env, changes, record)
		}, runner.Options{Purpose: state.Switchover, Switch: record, LeaseTTL: leaseTTL})
		switch {
		case errors.As(err, new(*lock.HeldError)):
			if err := retry.Sleep(ctx, leasePollInterval); err != nil {
				return err
			}
		case errors.Is(err, runner.ErrNotDue):
			return nil
		case err != nil:
			return err
		default:
			t.log.Info("switch done", "delay", human.FormatDuration(record.GetDelay()), "written", run.WrittenCount, "deleted", run.PrunedCount)
			for _, warning := range run.Warnings {
				t.log.Warn("run warning", "detail", warning)
			}
			return nil
		}
	}
}

func (t *task) writeIfDue(ctx context.Context, env *runner.Env, changes *changeSet, record *state.Switch) (jobs.Result, error) {
	stored, err := t.runner.ReadStoredState(ctx, t.job)
	if err != nil {
		return jobs.Result{}, err
	}
	// The job's triggers may have been reloaded without a change of its digest.
	if reloadedJob, err := t.runner.GetConfig().FindJob(t.job.Name); err == nil {
		stored.Job = reloadedJob
	}
	// Values that a later moment has already outdated are not written; the next task reads them again.
	input := stored.BuildScheduleInput()
	nextMoment := input.FindNextSwitch(changes.effectiveTime)
	if !t.isStillDue(stored) || !nextMoment.IsZero() && !nextMoment.After(env.EffectiveTime) {
		return jobs.Result{}, runner.ErrNotDue
	}
	t.updateChanges(ctx, changes) // no reload can write under this lease
	record.KeyCount = changes.keyCount
	result, err := t.writeChanges(ctx, env, changes, input)
	if record.CompletedAt = changes.target.Now().UTC(); err == nil && record.GetDelay() > schedule.SwitchTolerance {
		result.Warnings = append(result.Warnings, fmt.Sprintf("the switch for %s was %s late",
			human.FormatTime(t.moment, t.job.Location), human.FormatDuration(record.GetDelay())))
	}
	return result, err
}
