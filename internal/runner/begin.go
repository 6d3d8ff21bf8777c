package runner

import (
	"context"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
)

// beginRun reads the stored state, lets the daemon confirm that the run is due, and records it as running.
// If controls is not nil, it replaces the first read of them.
func (a *attempt) beginRun(ctx context.Context, controls *state.Controls) error {
	var abandoned *state.Run
	var misses schedule.Misses
	change := func(record *state.Record) error {
		if record.Running != nil && record.Running.Term == a.run.Term {
			return nil // the write was applied, and its reply was lost
		}
		if err := a.decideRun(ctx, record); err != nil {
			return err
		}
		// Checked after the read, so that a leader that was suspended cannot overwrite its successor's run.
		if err := a.lease.Err(); err != nil || a.run.Purpose.IsBrief() {
			return err
		}
		if a.options.Daemon != nil {
			misses, record.Checkpoint = a.storedState.BuildScheduleInput().CountMisses(a.run.Started)
			record.Missed += misses.Count()
		}
		abandoned, record.Running = record.Running, new(a.run)
		a.wasUnfinished, record.Unfinished = record.Unfinished, record.Unfinished || a.run.Purpose == state.Load
		return nil
	}
	err := retry.Do(ctx, startRetryTimeout, nil, func() (err error) {
		if controls != nil {
			a.storedState.Controls, controls = *controls, nil
		} else if a.storedState.Controls, err = a.Store.ReadControls(ctx); err != nil {
			return err
		}
		if err := a.controlWatcher.applyControls(a.storedState.Controls); err != nil {
			return err
		}
		if a.target, err = a.Store.ResolveTarget(ctx, a.storedState.Job.GetKeyTemplate()); err != nil {
			return err
		}
		if a.run.Purpose == state.Retire {
			if a.liveKeyTemplates, err = a.Store.ListLiveKeyTemplates(ctx, a.run.Job); err != nil {
				return err
			}
		}
		if a.isProvable() && a.detector == nil {
			job, term := a.run.Job, a.run.Term
			wait := startCall(func() (*state.DataLossDetector, error) {
				return a.Store.StartDataLossDetector(ctx, job, a.target, term)
			})
			defer func() { a.detector, _ = wait() }() // the load repeats a failed start
		}
		if !a.run.Purpose.IsBrief() {
			a.storedState.Record, err = a.recordUpdater.Update(ctx, a.target, change)
			return err
		}
		record, err := a.Store.ReadRecord(ctx, a.run.Job, a.target)
		if err != nil {
			return err
		}
		return change(&record)
	})
	if err != nil {
		return err
	}
	if abandoned != nil {
		abandoned.Outcome, abandoned.Error = state.Abandoned, "its process exited, was unresponsive or lost its connection"
		a.jobLog.Warn("taking over from a run that did not end", "holder", abandoned.Holder, "started", abandoned.Started)
		a.appendHistory(ctx, *abandoned)
	}
	if misses.Count() > 0 {
		a.options.Daemon.OnMisses(misses.Count())
		a.reportMisses(ctx, a.buildMissEntries(a.storedState.Job, misses, a.run.Started))
	}
	return nil
}

// decideRun sets the run's start time, and for the daemon its cause.
func (a *attempt) decideRun(ctx context.Context, record *state.Record) error {
	daemonOptions := a.options.Daemon
	if daemonOptions != nil {
		record.Checkpoint = record.Checkpoint.MergeIfLost(daemonOptions.LastCheckpoint)
	}
	if err := a.readProof(ctx, *record); err != nil {
		return err
	}
	a.run.Started = time.Now().UTC()
	// Only a manual run resets a checkpoint from the future. Two daemons with different clocks would reset each other's indefinitely.
	if daemonOptions == nil && record.Checkpoint.IsAhead(a.run.Started) {
		record.Checkpoint, record.Retry = schedule.Checkpoint{Closed: a.run.Started}, schedule.Backoff{}
		if record.LastSuccess != nil {
			record.LastSuccess.Started, record.LastSuccess.Ended = a.run.Started, a.run.Started.Add(record.LastSuccess.GetDuration())
		}
	}
	a.storedState.Record = *record
	if daemonOptions != nil {
		if a.run.Due = daemonOptions.Decide(a.storedState, a.run.Started); a.run.Cause == "" {
			return ErrNotDue
		}
	}
	return nil
}

// readProof sets what storedState derives from the job's proof, if the run depends on it.
func (a *attempt) readProof(ctx context.Context, record state.Record) (err error) {
	switch a.storedState.Record = record; {
	case !readsProof(a.storedState.Job, a.options):
	case a.storedState.mayHaveUnrecordedLoad():
		a.storedState.UnrecordedLoadTime, err = a.Store.ReadLoadTime(ctx, a.run.Job, a.target)
	default:
		a.storedState.IsProven, err = a.Store.IsProven(ctx, a.run.Job, record)
	}
	return err
}

// appendHistory logs an error instead of failing the run.
func (r *Runner) appendHistory(ctx context.Context, run state.Run) {
	if err := r.Store.AppendHistory(ctx, run); err != nil {
		r.Log.Warn("cannot add to the history", "job", run.Job, "error", err)
	}
}
