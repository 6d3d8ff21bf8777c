package runner

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// StoredJobState is a job with its state in Redis.
type StoredJobState struct {
	Job      *jobs.Job
	Record   state.Record
	Controls state.Controls
	// IsProven is true if the cache has the keys of the last successful load.
	IsProven bool
	// UnrecordedLoadTime is the start of a load that has a proof and no record. It is zero without an effective_time param.
	UnrecordedLoadTime time.Time
}

// NewStoredJobState returns the state of job with the proofs of a mirror.
func NewStoredJobState(job *jobs.Job, record state.Record, controls state.Controls, proofs *state.ProofMirror) StoredJobState {
	s := StoredJobState{Job: job, Record: record, Controls: controls, IsProven: proofs.IsProven(job.Name, record)}
	if s.mayHaveUnrecordedLoad() {
		s.UnrecordedLoadTime = proofs.GetLoadTime(job.Name, state.Target{KeyTemplate: job.GetKeyTemplate()})
	}
	return s
}

// mayHaveUnrecordedLoad is false after a prune, which resets the record and leaves the proof.
func (s StoredJobState) mayHaveUnrecordedLoad() bool {
	last := s.Record.Last
	return s.Record.LastSuccess == nil && s.Job.HasParamFrom(jobs.EffectiveTime) && (last == nil || last.Purpose != state.Retire)
}

// ReadStoredStates is ReadStoredState for many jobs, in a number of round trips that does not depend on their count.
// A record that cannot be decoded counts as empty.
func (r *Runner) ReadStoredStates(ctx context.Context, selectedJobs []*jobs.Job) ([]StoredJobState, error) {
	controls, err := r.Store.ReadControls(ctx)
	if err != nil {
		return nil, err
	}
	records := r.Store.NewRecordMirror()
	if _, err := records.Sync(ctx); err != nil {
		return nil, err
	}
	storedStates := make([]StoredJobState, len(selectedJobs))
	for index, job := range selectedJobs {
		record, _ := records.Get(job.Name) // `status` reports the error
		storedStates[index] = StoredJobState{Job: job, Record: record, Controls: controls}
	}
	return storedStates, nil
}

// ListActiveRuns returns the recorded runs of selectedJobs whose process holds the lease, for any target.
func (r *Runner) ListActiveRuns(ctx context.Context, selectedJobs []*jobs.Job) (runs []state.Run, err error) {
	storedStates, err := r.ReadStoredStates(ctx, selectedJobs)
	if err != nil {
		return nil, err
	}
	var jobNames []string
	for _, storedState := range storedStates {
		for _, record := range append([]state.Record{storedState.Record}, storedState.Record.OtherTargets...) {
			if record.Running != nil {
				runs, jobNames = append(runs, *record.Running), append(jobNames, storedState.Job.Name)
			}
		}
	}
	holders, err := r.NewLocker().ReadHolders(ctx, jobNames)
	return slices.DeleteFunc(runs, func(run state.Run) bool { return holders[run.Job] != run.Holder }), err
}

// BuildScheduleInput returns the job's schedule.Input, with a zero Local.
func (s StoredJobState) BuildScheduleInput() schedule.Input {
	job, record := s.Job, s.Record
	input := schedule.Input{
		Triggers: s.Controls.MergeTriggers(job.Name, job.Triggers), VerifyBefore: job.VerifyBefore, IsSpreadJob: !job.HasOwnKeys(), Location: job.Location,
		Checkpoint: record.Checkpoint, IsProofMissing: !s.IsProven, IsUnfinished: record.Unfinished,
		IsKeyTemplateNew: record.IsKeyTemplateNew(), HasOtherTargets: len(record.OtherTargets) > 0,
		LateWriteCount: record.LateWriteCount, RepairedLateWriteCount: record.RepairedLateWriteCount, LateWriteDeadline: record.LateWriteDeadline,
		FailureCount: record.Failures, Retry: record.Retry, IsReloadRequested: record.ReloadRequestCount > record.ServedReloadCount,
		HasEffectiveTime: job.HasParamFrom(jobs.EffectiveTime), EffectiveTime: record.GetEffectiveTime(), HasUnrecordedLoad: !s.UnrecordedLoadTime.IsZero(),
	}
	if record.HasUnsettledSwitch() {
		input.UnsettledSwitchAt = record.LastSwitch.EffectiveTime
	}
	if input.HasEffectiveTime {
		input.WindowCancelledAt = s.Controls.FindWindowCancellation(job.Name, input.EffectiveTime)
	}
	_, input.IsPaused = s.Controls.GetPause(job.Name)
	if stop, isActive := s.Controls.GetStop(job.Name); isActive {
		input.StoppedAt = stop.StoppedAt
	}
	if job.Bloom != nil {
		input.TopUpEvery = job.Bloom.TopUp
	}
	if record.LastSuccess != nil {
		input.LastLoad = &schedule.Load{Started: record.LastSuccess.Started, Definition: record.LastSuccess.Definition, EventParamsEnd: s.findEventParamsEnd()}
		if effectiveTime := record.LastSuccess.EffectiveTime; input.HasEffectiveTime && !effectiveTime.IsZero() {
			input.HasEditedWindow = record.LastSuccess.WindowDigest != job.Triggers.DigestStartedWindows(effectiveTime)
		}
	}
	return input
}

// FormatLeadWarning returns a warning if the last load took longer than the lead of w, and otherwise "".
func (s StoredJobState) FormatLeadWarning(w schedule.Window) string {
	lead := w.Start.Sub(w.From)
	if s.Record.LastSuccess == nil || s.Record.LastSuccess.GetDuration() <= lead {
		return ""
	}
	return fmt.Sprintf("the last run took %s, which does not fit in the lead of %s before the window at %s",
		human.FormatDuration(s.Record.LastSuccess.GetDuration()), human.FormatDuration(lead), human.FormatTime(w.Start, s.Job.Location))
}

// ListThrottleWarnings returns the deadlines that a run of the last run's size would miss under the job's throttle.
func (s StoredJobState) ListThrottleWarnings(now time.Time) (warnings []string) {
	rate, lastSuccess := s.Controls.GetThrottle(s.Job.Name).Rate, s.Record.LastSuccess
	if rate == 0 || lastSuccess == nil {
		return nil
	}
	duration := time.Duration(lastSuccess.Rows/int64(rate)) * time.Second
	addWarning := func(deadline string) {
		warnings = append(warnings, fmt.Sprintf("under the throttle, reading %s takes %s, longer than %s",
			human.FormatCount(lastSuccess.Rows, "row"), human.FormatDuration(duration), deadline))
	}
	if s.Job.Timeout > 0 && duration > s.Job.Timeout {
		addWarning("the job's timeout of " + human.FormatDuration(s.Job.Timeout))
	}
	window, found := s.BuildScheduleInput().ListCalendars().NextWindow(now)
	if found && now.Before(window.Start) && duration > window.Start.Sub(window.From) && !s.Record.Checkpoint.HasPreloaded(window) {
		addWarning("the lead of the window at " + human.FormatTime(window.Start, s.Job.Location))
	}
	return warnings
}

// FormatClockWarning returns a warning if the checkpoint is ahead of now, so that slots are skipped, and otherwise "".
func (s StoredJobState) FormatClockWarning(now time.Time) string {
	if !s.Record.Checkpoint.IsAhead(now) {
		return ""
	}
	return "the job's record is from the future, so its slots count as done: correct the replicas' clocks, then `preheat run` the job"
}
