package schedule

import (
	"slices"
	"time"
)

// Cause is why a job runs.
type Cause string

// The causes of a run.
const (
	Manual  Cause = "manual"
	Slot    Cause = "schedule"
	Preload Cause = "preload"
	// Verify is the check before a window.
	Verify Cause = "verify"
	// TopUp adds new IDs to a bloom filter.
	TopUp Cause = "top-up"
	// Heal follows a loss of the job's keys.
	Heal Cause = "heal"
	// Changed follows a change of the job's definition.
	Changed Cause = "changed"
	// Unfinished follows a run that was killed, was cancelled or failed.
	Unfinished Cause = "unfinished"
	// LateWrite follows a leader that may have written after losing its lease.
	LateWrite Cause = "late write"
	// Switch is a switch of values, or the load that settles it.
	Switch Cause = "switch"
	// FilterFull follows a bloom filter's growth past its capacity.
	FilterFull Cause = "filter full"
	// CatchUp follows a rebuild that could not yet add the IDs created during it.
	CatchUp Cause = "catch-up"
	// Follow is a reload that the job's follower has requested.
	Follow Cause = "follow"
)

// Due is one piece of work. The zero value means none.
type Due struct {
	Cause Cause `json:"cause"`
	// At is the scheduled time, which names the slot; zero for work that has none.
	At time.Time `json:"slot,omitzero"`
}

// FindDue returns the work that is due at now, regardless of pauses and backoffs.
func (in Input) FindDue(now time.Time) Due {
	if due := in.findDueRun(in.findStaleCause(now), now); due.Cause != "" {
		return due
	}
	return in.findDueTopUp(now)
}

// findDueRun returns the load that is due at now, or else the verify. A load serves
// every slot and window that has begun, so its Due is that of the newest.
func (in Input) findDueRun(staleCause Cause, now time.Time) Due {
	var due Due
	if in.Schedule != nil {
		if slot := in.Schedule.Last(now); in.Checkpoint.Slot.IsZero() || slot.After(in.Checkpoint.Slot) {
			due = Due{Slot, slot}
		}
	}
	for _, w := range in.Checkpoint.listPending(in.Checkpoint.Preloaded, in.ListOpenWindows(now)) {
		if !w.From.Before(due.At) {
			due = Due{Preload, w.From}
		}
	}
	if due.Cause == "" || in.UnsettledSwitchAt.After(due.At) {
		due = in.findCorrection(now)
	}
	if due.Cause != "" {
		return due
	}
	// Keys must be warm under a schedule or in a window. Wrong values are repaired regardless of the triggers.
	mayHaveWrongValues := staleCause == LateWrite || in.MayHaveRestoredValues()
	if staleCause != "" && (in.Schedule != nil || in.IsFollowed || len(in.ListOpenWindows(now)) > 0 || mayHaveWrongValues) {
		return Due{Cause: staleCause}
	}
	for _, w := range in.Checkpoint.listPending(in.Checkpoint.Verified, in.listWindowsToVerify(now)) {
		due = Due{Verify, MaxTime(due.At, w.Start.Add(-in.VerifyBefore))}
	}
	return due
}

func (in Input) findDueTopUp(now time.Time) Due {
	if slot := now.Truncate(in.TopUpEvery); in.TopUpEvery > 0 && slot.After(in.Checkpoint.ToppedUp) {
		return Due{TopUp, slot}
	}
	return Due{}
}

// FindNextRun returns the first slot or preload after now, or zero if there is none.
func (tr Triggers) FindNextRun(now time.Time) time.Time {
	var next time.Time
	if tr.Schedule != nil {
		next = tr.Schedule.Next(now)
	}
	return MinTime(next, tr.findNextBoundary(now, func(w Window) time.Time { return w.From }))
}

// FindNextChange returns the first time after now at which FindDue or
// ListMissedWindows may return another result, or zero if there is none.
func (in Input) FindNextChange(now time.Time) time.Time {
	next := MinTime(in.FindNextRun(now), in.findNextBoundary(now, func(w Window) time.Time { return w.End }))
	if in.VerifyBefore > 0 {
		next = MinTime(next, in.findNextBoundary(now, func(w Window) time.Time { return w.Start.Add(-in.VerifyBefore) }))
	}
	if in.WindowCancelledAt.After(now) {
		next = MinTime(next, in.WindowCancelledAt)
	}
	if in.TopUpEvery > 0 {
		next = MinTime(next, now.Truncate(in.TopUpEvery).Add(in.TopUpEvery))
	}
	return next
}

// IsManualOnly reports whether the job has no trigger.
func (tr Triggers) IsManualOnly() bool {
	return tr.Schedule == nil && len(tr.Peaks) == 0 && len(tr.Events) == 0 && !tr.IsFollowed
}

// ListOpenWindows returns the windows that have begun, lead included, and not ended.
func (tr Triggers) ListOpenWindows(now time.Time) []Window { return tr.ListWindowsBetween(now, now) }

// ListWindowsBetween returns the windows that end after from and begin by to, lead included, in order.
func (tr Triggers) ListWindowsBetween(from, to time.Time) []Window {
	return tr.listWindowsWhile(from, func(w Window) bool { return !w.From.After(to) })
}

// listWindowsToVerify returns the windows whose check may run at now.
func (in Input) listWindowsToVerify(now time.Time) []Window {
	if in.VerifyBefore <= 0 {
		return nil
	}
	return in.listWindowsWhile(now, func(w Window) bool { return !w.Start.Add(-in.VerifyBefore).After(now) })
}

// listWindowsWhile returns, from each peak and event, the windows that end after from, until predicate is false.
func (tr Triggers) listWindowsWhile(from time.Time, predicate func(Window) bool) (found []Window) {
	for _, calendar := range tr.ListCalendars() {
		w, ok := calendar.NextWindow(from)
		for stepCount := 0; ok && predicate(w) && stepCount < maxSearchSteps; stepCount++ {
			found = append(found, w)
			w, ok = calendar.NextWindow(w.End)
		}
	}
	slices.SortStableFunc(found, func(a, b Window) int { return a.From.Compare(b.From) })
	return found
}

// findNextBoundary returns the first time after now that getBoundary returns for any window.
func (tr Triggers) findNextBoundary(now time.Time, getBoundary func(Window) time.Time) (next time.Time) {
	for _, calendar := range tr.ListCalendars() {
		w, ok := calendar.NextWindow(now)
		for ok && !getBoundary(w).After(now) {
			w, ok = calendar.NextWindow(w.End)
		}
		if ok {
			next = MinTime(next, getBoundary(w))
		}
	}
	return next
}

// MinTime returns the earlier of two times, of which zero means never.
func MinTime(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// MaxTime returns the later of two times.
func MaxTime(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
