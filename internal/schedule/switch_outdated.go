package schedule

import "time"

// IsAfterSwitch reports whether the values for effectiveTime are separated from those of the
// last load by a switch, whether or not it was made, or by a change of an open window.
func (in Input) IsAfterSwitch(effectiveTime time.Time) bool {
	moment := in.FindPendingSwitch(effectiveTime)
	return !moment.IsZero() && !moment.After(effectiveTime) || !in.UnsettledSwitchAt.IsZero() || in.HasCancelledValues(effectiveTime) || in.HasEditedWindow
}
