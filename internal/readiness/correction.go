package readiness

import (
	"time"

	"github.com/preheat/preheat/jobs"
)

// correctionStartTimeout is how long after a switch a daemon may take to start the run that corrects it.
const correctionStartTimeout = 5 * time.Second

// assessPendingCorrection applies until a run has followed a switch, or a change of a window that had started.
func (j jobAssessor) assessPendingCorrection() (Assessment, bool) {
	if !j.Job.HasParamFrom(jobs.EffectiveTime) {
		return Assessment{}, false
	}
	input, lastSwitch := j.BuildScheduleInput(), j.Record.LastSwitch
	assessment := newAssessment(Unchecked, "a window that had started was moved, added or removed, and no run has followed")
	switch {
	// The time of an edit is unknown, so no verification is known to be later.
	case input.HasEditedWindow, input.HasCancelledValues(j.Now) && !j.isOutdatedByVerification(input.WindowCancelledAt):
	case j.Record.HasUnsettledSwitch() && !j.isOutdatedByVerification(lastSwitch.CompletedAt):
		assessment.Reason = "the values for " + j.formatTime(lastSwitch.Moment) + " were read ahead, and no run has followed the switch"
		assessment.isCorrectionOnTime = j.HasDaemon && !input.IsPaused && j.Now.Sub(lastSwitch.CompletedAt) < correctionStartTimeout
	default:
		return j.assessPendingScan()
	}
	assessment.isCorrectionOnTime = assessment.isCorrectionOnTime || j.IsRunning
	return assessment, true
}

// assessPendingScan applies to a followed job from a switch's moment until its follower has compared
// the keys that the application filled. No run and no verification reads those keys.
func (in Input) assessPendingScan() (Assessment, bool) {
	if in.Follow == nil || !in.Job.HasParamFrom(jobs.EffectiveTime) {
		return Assessment{}, false
	}
	isAfterSwitch := in.BuildScheduleInput().IsAfterSwitch(in.Now)
	if !isAfterSwitch && !in.Record.ValuesChangedAt.After(in.Follow.ScanEffectiveTime) {
		return Assessment{}, false
	}
	assessment := newAssessment(Unchecked, "the keys that the application filled have not been compared since the job's values switched")
	assessment.isCorrectionOnTime = isAfterSwitch || in.Record.LastSuccess != nil && in.Now.Sub(in.Record.LastSuccess.Ended) < overdueTolerance
	return assessment, true
}

// mayHaveValuesOfAnotherTime reports whether the cache may have, for example, sale prices after the sale,
// other than for the duration of an ordinary correction. That is a problem outside a window too.
func (j jobAssessor) mayHaveValuesOfAnotherTime() bool {
	if !j.Job.HasParamFrom(jobs.EffectiveTime) {
		return false
	}
	pending, isPending := j.assessPendingCorrection()
	return isPending && !pending.isCorrectionOnTime || j.BuildScheduleInput().MayHaveRestoredValues() && !j.isVerifiedReady()
}
