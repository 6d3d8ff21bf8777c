package schedule

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"time"
)

// SwitchTolerance is how long after its moment a switch counts as late.
const SwitchTolerance = time.Second

// FindNextSwitch returns the first start or end of a window after t; zero if there is none, or the job's values never switch.
func (in Input) FindNextSwitch(t time.Time) time.Time {
	if !in.HasEffectiveTime {
		return time.Time{}
	}
	return MinTime(
		in.findNextBoundary(t, func(w Window) time.Time { return w.Start }),
		in.findNextBoundary(t, func(w Window) time.Time { return w.End }))
}

// FindPendingSwitch returns the moment of the first switch that the cached values predate. It may be before now.
func (in Input) FindPendingSwitch(now time.Time) time.Time {
	if in.EffectiveTime.IsZero() {
		return in.FindNextSwitch(now)
	}
	return in.FindNextSwitch(in.EffectiveTime)
}

// FindLateSwitch returns the moment of a switch that is overdue at now; zero if there is none.
func (in Input) FindLateSwitch(now time.Time) time.Time {
	if moment := in.FindPendingSwitch(now); !moment.IsZero() && now.Sub(moment) >= SwitchTolerance {
		return moment
	}
	return time.Time{}
}

// FindSwitchDeadline returns the first time after now at which a switch becomes late if it is not made; zero if there is none.
func (in Input) FindSwitchDeadline(now time.Time) time.Time {
	moment := in.FindNextSwitch(now.Add(-SwitchTolerance))
	if moment.IsZero() {
		return moment
	}
	return moment.Add(SwitchTolerance)
}

// listStartedWindows returns the distinct bounds, sorted, of the windows that have started and not ended at t.
func (tr Triggers) listStartedWindows(t time.Time) (bounds []string) {
	for _, w := range tr.ListOpenWindows(t) {
		if !w.Start.After(t) {
			bounds = append(bounds, fmt.Sprint(w.Start.UnixMicro(), w.End.UnixMicro()))
		}
	}
	slices.Sort(bounds)
	return slices.Compact(bounds)
}

// CountStartedWindows counts the windows that have started and not ended at t.
func (tr Triggers) CountStartedWindows(t time.Time) int { return len(tr.listStartedWindows(t)) }

// DigestStartedWindows identifies the windows that have started and not ended at t. It returns "" if there is none.
func (tr Triggers) DigestStartedWindows(t time.Time) string {
	bounds := tr.listStartedWindows(t)
	if len(bounds) == 0 {
		return ""
	}
	digest := sha256.Sum256(fmt.Append(nil, bounds))
	return fmt.Sprintf("%x", digest[:8])
}

// HasCancelledValues reports whether the cached values are those of a window that a command then
// cancelled or moved. No switch would replace them, since that window has no end any more.
func (in Input) HasCancelledValues(now time.Time) bool {
	return in.LastLoad != nil && in.LastLoad.Started.Before(in.WindowCancelledAt) && !now.Before(in.WindowCancelledAt)
}

// MayHaveRestoredValues reports whether a snapshot or a lagging replica may have brought back the values from before a switch.
// If the record was lost, the time that the values are for is unknown too.
func (in Input) MayHaveRestoredValues() bool {
	return in.HasEffectiveTime && (in.LastLoad != nil || in.HasUnrecordedLoad) && in.IsProofMissing
}

// findCorrection returns the load that must follow a switch, or a change of a window that has started.
func (in Input) findCorrection(now time.Time) Due {
	switch reloadedAt := in.Local.ReloadedAt; {
	case !in.UnsettledSwitchAt.IsZero():
		return Due{Switch, in.UnsettledSwitchAt}
	case in.HasCancelledValues(now):
		return Due{Switch, in.WindowCancelledAt}
	// As in findStaleCause, a later load is that of a replica with another jobs file. reloadedAt is zero outside a daemon.
	case in.HasEditedWindow && (reloadedAt.IsZero() || in.LastLoad.Started.Before(reloadedAt)):
		return Due{Switch, reloadedAt}
	}
	return Due{}
}
