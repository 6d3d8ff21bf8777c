package runner

import (
	"cmp"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
)

// lateWriteTimeout is how long after the end of its run a batch on a reset connection may still be applied.
const lateWriteTimeout = 5 * time.Second

// runState is the data of a run that applyRun depends on.
type runState struct {
	run state.Run
	// storedState is as of the start of the run.
	storedState StoredJobState
	target      state.Target
	// prunesRetiredOnly and liveKeyTemplates are set only for state.Retire.
	prunesRetiredOnly bool
	liveKeyTemplates  []string
	// windowDigest is state.SuccessfulLoad.WindowDigest.
	windowDigest string
	// isAfterSwitch is Env.IsAfterSwitch.
	isAfterSwitch bool
	// wasUnfinished is the record's value before this run set it.
	wasUnfinished bool
	// isRefused is true if the work failed with ErrRefused.
	isRefused bool
	// isSuperseded is true if a switch took the lease.
	isSuperseded bool
	isCluster    bool
}

// isProvable reports whether the run, if it succeeds, leaves all of the job's keys in the cache.
func (s *runState) isProvable() bool { return s.isFullLoad() && s.storedState.Job.HasOwnKeys() }

func (s *runState) isFullLoad() bool { return s.run.Purpose == state.Load && !s.run.IsPartial }

// getProofTime returns the time that identifies this load in the proof and the record.
func (s *runState) getProofTime() time.Time {
	if last := s.storedState.Record.LastSuccess; last != nil {
		return state.GetMonotonicTime(s.run.Started, last.Started)
	}
	return s.run.Started
}

// mayHaveWrittenLate reports whether a write may be applied after the run. On a Cluster
// a write cannot check the term, which is in another hash slot.
func (s *runState) mayHaveWrittenLate() bool {
	// A timed-out batch of a LateWrite run triggers no further run, or an overloaded Cluster would be reloaded indefinitely.
	hasTimedOutBatch := s.run.HasTimedOutBatch && s.run.Cause != schedule.LateWrite
	return hasTimedOutBatch || (s.run.Outcome == state.LostLease || s.isSuperseded) && s.isCluster
}

// applyRun applies the ended run to record, sets its final outcome, and reports whether it belongs
// in the history. leaseErr is nil if the lease is still held. It reads no clock and no server.
func (s *runState) applyRun(record *state.Record, leaseErr error, now time.Time) (isHistoryEntry bool) {
	if record.Last != nil && record.Last.Term == s.run.Term {
		return true // the write was applied, and its reply was lost
	}
	// A late write with overridden params must not trigger the first load of a job.
	if s.mayHaveWrittenLate() && (s.isFullLoad() || record.LastSuccess != nil) {
		if record.LateWriteCount++; s.run.HasTimedOutBatch {
			record.LateWriteDeadline = s.run.GetEndTime().Add(lateWriteTimeout)
		}
	}
	if s.run.Purpose == state.Reload {
		return true
	}
	if s.run.Purpose == state.Switchover {
		return s.applySwitch(record)
	}
	isOwnRun := record.Running != nil && record.Running.Term == s.run.Term
	if leaseErr != nil && !isOwnRun && s.run.Outcome != state.LostLease {
		s.run.Outcome, s.run.Error = state.LostLease, cmp.Or(s.run.Error, leaseErr.Error())
	}
	if !isOwnRun && s.run.Outcome == state.LostLease && (record.Running != nil || record.Last != nil) {
		return true // a successor owns the record
	}
	if isOwnRun {
		record.Running = nil
	}
	record.Checkpoint = record.Checkpoint.MergeIfLost(s.storedState.Record.Checkpoint)
	if s.run.Filter != nil && s.run.Outcome == state.OK {
		record.Filter = s.run.Filter
	}
	if s.run.Purpose == state.TopUp {
		return s.applyTopUp(record)
	}
	record.Last = new(s.run)
	if s.run.Purpose == state.Retire && (s.run.Outcome == state.OK || s.run.PrunedCount > 0) {
		s.resetPrunedRecords(record)
	}
	storedState := s.storedState
	storedState.Record = *record
	switch s.run.Outcome {
	case state.OK:
		s.applySuccess(record, storedState.BuildScheduleInput())
	case state.Cancelled: // no backoff
	default:
		// A failed prune is not a failed load, and no later run would reset Failures.
		if s.run.Purpose != state.Retire {
			s.applyFailure(record, storedState.BuildScheduleInput(), now)
		}
	}
	return true
}

func (s *runState) applyFailure(record *state.Record, input schedule.Input, now time.Time) {
	record.Failures++
	isLoad := s.run.Purpose == state.Load
	// beginRun has set Unfinished, but a flush may have deleted that record.
	record.Unfinished = record.Unfinished || s.isFullLoad()
	if isLoad || record.LastFailure == nil || record.LastFailure.Purpose != state.Load {
		record.LastFailure = new(s.run)
	}
	input.FailureCount = record.Failures
	// A refusal of overridden params does not apply to the job's own params.
	delay := input.ComputeRetryDelay(s.run.GetDuration(), s.isRefused && !s.run.IsPartial, now)
	record.Retry = schedule.Backoff{Since: s.run.Started, Until: now.Add(delay)}
}

// applyTopUp sets no backoff, since top-ups are frequent. Only a change of the error belongs in the history.
func (s *runState) applyTopUp(record *state.Record) (isHistoryEntry bool) {
	record.Checkpoint.ToppedUp = s.run.Started
	var lastError string
	if record.Last != nil && record.Last.Purpose == state.TopUp {
		lastError = record.Last.Error
	}
	if isHistoryEntry = s.run.Error != lastError; isHistoryEntry {
		record.Last = new(s.run)
	}
	return isHistoryEntry
}

func (s *runState) applySuccess(record *state.Record, input schedule.Input) {
	if s.isFullLoad() || !s.run.KeyListLostAt.IsZero() {
		record.KeyListLostAt = s.run.KeyListLostAt
	}
	switch {
	case s.isFullLoad():
		record.Checkpoint = input.AdvanceAfterLoad(s.run.Started)
		record.LastSuccess = &state.SuccessfulLoad{
			Started: s.getProofTime(), Ended: s.getProofTime().Add(s.run.GetDuration()), Definition: s.storedState.Job.Digest(),
			Rows: s.run.RowCount, Keys: s.run.KeyCount, ExpiresFrom: s.run.ExpiresFrom, ExpiresTo: s.run.ExpiresTo,
			UncheckedReason: s.run.UncheckedReason, EventParamsDigest: s.run.EventParamsDigest, EffectiveTime: s.run.EffectiveTime,
			WindowDigest: s.windowDigest,
		}
		record.Unfinished, record.RetiredKeys = false, s.run.RetiredKeys
		record.ServedReloadCount = min(s.storedState.Record.ReloadRequestCount, record.ReloadRequestCount)
		record.ResetFailures()
		s.settleSwitch(record, input)
		// The upper bound keeps a replica whose clock is far ahead from delaying the job.
		if wait := record.LateWriteDeadline.Sub(s.run.Started); wait > 0 && wait <= s.run.GetDuration()+2*lateWriteTimeout {
			record.Retry = schedule.Backoff{Since: s.run.Started, Until: record.LateWriteDeadline}
		} else {
			record.RepairedLateWriteCount = min(s.storedState.Record.LateWriteCount, record.LateWriteCount)
		}
	case s.run.Purpose == state.Load:
		record.Unfinished = s.wasUnfinished
	case s.run.Purpose == state.Retire:
		record.RetiredKeys = s.run.RetiredKeys
	case s.run.Purpose == state.Repair:
		record.Checkpoint = input.AdvanceAfterVerify(s.run.Started)
		if check := s.run.Check; check != nil {
			record.Coverage = &state.Coverage{
				At: s.run.GetEndTime(), Ratio: check.ComputeCoverage(),
				Checked: check.Checked, Missing: check.Missing, Wrong: check.Wrong, Repaired: check.Repaired,
			}
		}
		if isLoadFailing := record.LastFailure != nil && record.LastFailure.Purpose == state.Load; !record.Unfinished && !isLoadFailing {
			record.ResetFailures()
		}
	}
}

// resetPrunedRecords resets the records of the targets whose keys a prune has deleted.
func (s *runState) resetPrunedRecords(record *state.Record) {
	record.OtherTargets = slices.DeleteFunc(slices.Clone(record.OtherTargets), func(other state.Record) bool { return s.isPruned(other.Target) })
	if s.isPruned(record.Target) {
		*record = state.Record{
			Target: record.Target, OtherTargets: record.OtherTargets, Checkpoint: record.Checkpoint, Last: record.Last, Missed: record.Missed,
		}
	}
}

func (s *runState) isPruned(target state.Target) bool {
	if target == s.target && target.KeyTemplate != "" {
		return !s.prunesRetiredOnly
	}
	return target.CacheIndex == s.target.CacheIndex && !slices.Contains(s.liveKeyTemplates, target.KeyTemplate)
}
