package schedule

import (
	"fmt"
	"time"

	"github.com/preheat/preheat/internal/human"
)

// followerStartTimeout is how long the first run of a followed job waits for its follower.
const followerStartTimeout = 2 * time.Second

// Input is everything that decides when one job runs, except the time. Callers fill it in and apply no rule.
type Input struct {
	// From the jobs file and the operator's controls:

	Triggers
	// VerifyBefore and TopUpEvery are 0 if disabled.
	VerifyBefore, TopUpEvery time.Duration
	// IsSpreadJob is true for a job that has no keys of its own.
	IsSpreadJob bool
	IsPaused    bool
	// HasEffectiveTime is true for a job whose values switch at the start and the end of each window.
	HasEffectiveTime bool
	// StoppedAt is the time of a `preheat stop` that has not been lifted, or zero.
	StoppedAt time.Time
	// Location is the time zone of Decision.WaitReason.
	Location *time.Location

	// From the job's state.Record and its proof:

	Checkpoint Checkpoint
	// LastLoad is nil if no full load has succeeded.
	LastLoad                               *Load
	IsProofMissing, IsUnfinished           bool
	IsKeyTemplateNew, HasOtherTargets      bool
	LateWriteCount, RepairedLateWriteCount int
	IsReloadRequested                      bool
	LateWriteDeadline                      time.Time
	FailureCount                           int
	Retry                                  Backoff

	// EffectiveTime is the time that the cached values are for, and UnsettledSwitchAt
	// the effective time of a switch that no load has followed. Either may be zero.
	EffectiveTime, UnsettledSwitchAt time.Time
	// WindowCancelledAt is when a window that contains EffectiveTime was cancelled or moved; zero if none was.
	WindowCancelledAt time.Time
	// HasEditedWindow is true if the jobs file has other started windows for the effective time of LastLoad than it had then.
	HasEditedWindow bool
	// HasUnrecordedLoad is true if the cache has the keys of a load whose record was lost.
	HasUnrecordedLoad bool

	// Local is zero outside a daemon.
	Local LocalState
}

// Load identifies a successful, full load.
type Load struct {
	Started time.Time
	// Definition is the job's digest at that time.
	Definition string
	// EventParamsEnd is when the event params that the load used cease to apply; zero if it used the job's own.
	EventParamsEnd time.Time
}

// LocalState is what one replica knows about a job that is not in Redis.
type LocalState struct {
	// Definition is the job's digest, and DefinitionReadAt the time when this replica first read it.
	Definition       string
	DefinitionReadAt time.Time
	// IsKeyEdited is true if the reload at DefinitionReadAt changed the job's key template.
	IsKeyEdited bool
	// ReloadedAt is when this replica last read the jobs file.
	ReloadedAt time.Time
	// FilterCause is Heal, FilterFull or CatchUp if the last probe of the job's filter requires a run.
	FilterCause Cause
	// HasUnrecordedLateWrite is true if this replica may have written after its lease and could not record that.
	HasUnrecordedLateWrite bool
	RecoveryBackoff        RecoveryBackoff
}

// Decision is what to do about a job at one time.
type Decision struct {
	// Run is the load or verify that is due. TopUp is independent of it, and is never delayed by a backoff.
	Run, TopUp Due
	// WindowRun is the preload or verify that is due, even if Run has another cause.
	WindowRun Due
	// IsUrgent is true if a window depends on Run, which then does not queue behind other work.
	IsUrgent bool
	// IsCorrection is true if the keys may have the values for another time until Run ends. It implies IsUrgent.
	IsCorrection bool
	// IsRecovery is true if Run reloads missing keys, so that RecoveryBackoff applies to it.
	IsRecovery bool
	// WaitReason, if not empty, is why Run must wait until WaitUntil.
	WaitReason string
	WaitUntil  time.Time
}

// Decide returns what a daemon does about the job at now.
func (in Input) Decide(now time.Time) (decision Decision) {
	if in.IsPaused {
		return decision
	}
	staleCause := in.findStaleCause(now)
	decision.Run, decision.TopUp = in.findDueRun(staleCause, now), in.findDueTopUp(now)
	windowInput := in
	windowInput.Schedule = nil
	decision.WindowRun = windowInput.findDueRun("", now)
	decision.IsCorrection = in.findCorrection(now).Cause != "" || in.MayHaveRestoredValues()
	decision.IsUrgent = decision.IsCorrection || decision.WindowRun.Cause != "" || staleCause != "" && len(in.ListOpenWindows(now)) > 0
	// A job whose runs take longer than its interval always has a slot due, which would starve the verify.
	if decision.WindowRun.Cause == Verify && staleCause == "" && in.FailureCount == 0 {
		decision.Run = decision.WindowRun
	}
	// The live filter may have false negatives, so a catch-up is due even for a job with no trigger.
	if decision.Run.Cause == "" && in.Local.FilterCause == CatchUp {
		decision.Run.Cause = CatchUp
	}
	if decision.Run.Cause != "" {
		decision.IsRecovery = !in.IsSpreadJob && in.IsProofMissing || in.Local.FilterCause != ""
		in.applyBackoffs(&decision, now)
		in.applyStop(&decision, now)
	}
	return decision
}

// DecideDeferredCatchUp returns the run for a filter whose open transactions have ended. Only a pause prevents it.
func (in Input) DecideDeferredCatchUp() Due {
	if in.IsPaused {
		return Due{}
	}
	return Due{Cause: CatchUp}
}

// findStaleCause returns why the job's keys may be missing or outdated, or "" if they are valid.
func (in Input) findStaleCause(now time.Time) Cause {
	local := in.Local
	switch {
	case local.HasUnrecordedLateWrite && !in.IsSpreadJob:
		return LateWrite
	case in.IsKeyTemplateNew && in.LateWriteCount == 0:
		return Changed
	case in.IsSpreadJob && in.LastLoad == nil && in.HasOtherTargets:
		return Unfinished // the slot in its checkpoint ran on another cache
	case in.IsSpreadJob:
		return ""
	case in.LateWriteCount > in.RepairedLateWriteCount:
		return LateWrite
	case in.IsProofMissing:
		return Heal
	case in.IsUnfinished:
		return Unfinished
	// A load that started after DefinitionReadAt is that of a replica with another jobs file.
	// Running again would make the two overwrite each other for the duration of a rollout.
	case in.LastLoad != nil && (in.LastLoad.Definition != local.Definition || local.IsKeyEdited) && in.LastLoad.Started.Before(local.DefinitionReadAt):
		return Changed
	case in.LastLoad != nil && !in.LastLoad.EventParamsEnd.IsZero() && !now.Before(in.LastLoad.EventParamsEnd):
		return Changed
	case in.IsFollowed && in.IsReloadRequested:
		return Follow
	}
	return local.FilterCause
}

// applyBackoffs sets WaitReason and WaitUntil from the longest backoff that delays decision.Run.
func (in Input) applyBackoffs(decision *Decision, now time.Time) {
	applyBackoff := func(backoff Backoff, reason string) {
		if backoff.IsDelaying(decision.Run, now) && backoff.Until.After(decision.WaitUntil) {
			decision.WaitUntil = backoff.Until
			decision.WaitReason = fmt.Sprintf("back-off until %s: %s", human.FormatTime(backoff.Until, in.Location), reason)
		}
	}
	if in.Retry.Until.Equal(in.LateWriteDeadline) {
		applyBackoff(in.Retry, "a write may still be in flight")
	} else if !in.Retry.Since.Before(in.Local.ReloadedAt) { // a reload may have fixed the cause of earlier failures
		applyBackoff(in.Retry, human.FormatCount(int64(in.FailureCount), "failure")+" in a row")
	}
	// A new follower requests a load, which would repeat one that began before its stream.
	if startedBy := in.Local.DefinitionReadAt.Add(followerStartTimeout); in.IsFollowed && !in.IsReloadRequested && now.Before(startedBy) && decision.WaitReason == "" {
		decision.WaitReason, decision.WaitUntil = "the stream of changes is starting", startedBy
	}
	if recovery := in.Local.RecoveryBackoff; decision.IsRecovery && (recovery.onlyCause == "" || recovery.onlyCause == decision.Run.Cause) {
		applyBackoff(recovery.backoff, recovery.reason)
	}
}

// FindFirstPendingRun returns the time of the oldest slot or preload that has not run, which may be after now.
func (in Input) FindFirstPendingRun(now time.Time) time.Time {
	first := in.FindNextRun(now)
	if due := in.FindDue(now); due.Cause == Preload {
		first = due.At
	}
	switch {
	case in.Schedule == nil:
		return first
	case in.Checkpoint.Slot.IsZero():
		return MinTime(first, in.Local.DefinitionReadAt)
	}
	return MinTime(first, in.Schedule.Next(in.Checkpoint.Slot))
}
