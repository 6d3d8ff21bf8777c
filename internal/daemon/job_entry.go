package daemon

import (
	"cmp"
	"context"
	"time"

	"github.com/preheat/preheat/internal/metrics"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/jobs"
)

// localJobState is this replica's state of a job. It is a plain value, so that an attempt can copy it and decide again under the lease.
type localJobState struct {
	schedule.LocalState
	// lastCheckpoint replaces the stored one after a flush, so that preloaded windows are not counted as missed.
	lastCheckpoint schedule.Checkpoint
	filter         runner.FilterHealth
}

func (l localJobState) buildScheduleInput(storedState runner.StoredJobState) schedule.Input {
	input := storedState.BuildScheduleInput()
	input.Local = l.LocalState
	input.Local.FilterCause = l.filter.RunCause
	return input
}

// jobEntry is the scheduler's state of one job.
type jobEntry struct {
	job *jobs.Job
	localJobState
	decision schedule.Decision
	// isStale is true if an input of decision has changed. reviewAt is when time alone changes it.
	isStale  bool
	reviewAt time.Time
	// isRunning is true if the record has a run in progress, possibly on another replica.
	isRunning bool
	// hasOtherTargets is true if another file or cache may have a job that shares this one's lease.
	hasOtherTargets bool
	// isQueued is true while the entry is in scheduler.queue.
	isQueued bool
	// blockedReason is why the last attempt did not start a run, and retryAt the time of the next.
	blockedReason string
	retryAt       time.Time
	// warnedWindowStart is the start of the last window whose lead was logged as too short.
	warnedWindowStart time.Time
}

// reviewJob recomputes the job's decision, interrupts its run if necessary, and publishes its metrics.
func (s *scheduler) reviewJob(ctx context.Context, e *jobEntry, now time.Time) {
	name := e.job.Name
	e.isStale, e.reviewAt, e.decision = false, time.Time{}, schedule.Decision{}
	record, err := s.records.Get(name)
	if err != nil {
		e.decision.WaitReason = err.Error()
		s.log.Error("the job cannot run", "job", name, "error", err)
		return
	}
	record.Checkpoint = record.Checkpoint.MergeIfLost(e.lastCheckpoint)
	e.lastCheckpoint, e.isRunning = record.Checkpoint, record.Running != nil
	e.hasOtherTargets = len(record.OtherTargets) > 0
	storedState := runner.NewStoredJobState(e.job, record, s.controls, s.proofs)
	input := e.buildScheduleInput(storedState)

	e.decision = input.Decide(now)
	e.reviewAt = schedule.MinTime(input.FindNextChange(now), e.decision.WaitUntil)
	if e.decision.Run.Cause == "" {
		e.blockedReason = ""
	}
	if input.IsPaused {
		s.stopRun(name, "the job was paused")
	} else {
		s.interruptRun(e, now)
	}
	if len(input.ListMissedWindows(now)) > 0 {
		missCount, err := s.jobRunner.RecordMisses(ctx, storedState)
		s.metrics.RecordMisses(name, missCount)
		e.isStale = err != nil
	}
	window, _ := input.ListCalendars().NextWindow(now) // zero if there is none
	if now.Before(window.Start) && !e.warnedWindowStart.Equal(window.Start) {
		if warning := storedState.FormatLeadWarning(window); warning != "" {
			e.warnedWindowStart = window.Start
			s.log.Warn("the lead is too short", "job", name, "detail", warning)
		}
	}
	if warning := storedState.FormatClockWarning(now); warning != "" {
		s.log.Warn("a clock is wrong", "job", name, "detail", warning)
	}
	gauges := metrics.Job{Record: record, Paused: input.IsPaused, NextRun: input.FindFirstPendingRun(now), Window: window, Filter: e.filter.Filter}
	if gauges.Filter == nil && e.filter.RunCause == "" {
		gauges.Filter = record.Filter // until the first probe
	}
	s.metrics.SetJob(name, gauges)
}

// getWaitReason returns why a due job does not run on this replica.
func (e *jobEntry) getWaitReason() string { return cmp.Or(e.decision.WaitReason, e.blockedReason) }
