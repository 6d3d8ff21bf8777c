package readiness

import (
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/state"
)

// assessFollower applies to a followed job whose keys may miss a commit, now or later.
func (in Input) assessFollower() (assessment Assessment, applies bool) {
	switch status := in.Follow; {
	case in.Job.Follow == nil:
	case in.isPaused():
		return newAssessment(NotReady, "the job is paused, so its changes are not followed"), true
	case status == nil:
		return newAssessment(NotReady, "no daemon follows the job's changes"), true
	case status.Definition != in.getDefinition():
		return newAssessment(NotReady, "a daemon follows another definition of the job"), true
	case status.State == state.FollowStarting:
		return newAssessment(NotReady, "the stream of changes is starting"), true
	case status.State == state.FollowDown:
		return newAssessment(NotReady, "the stream of changes is down; `preheat status` has the error"), true
	case status.State == state.FollowReloading:
		return newAssessment(NotReady, "the job must be reloaded (%s)", status.LastReloadReason), true
	case status.State != state.Following:
		return newAssessment(NotReady, "the stream of changes is %s behind", human.FormatDuration(time.Duration(status.LagSeconds)*time.Second)), true
	}
	return Assessment{}, false
}

// assessUncheckedKeys applies to a followed job whose template has keys that may be stale, and that are not the job's to delete.
func (in Input) assessUncheckedKeys() (assessment Assessment, applies bool) {
	if in.Job.Follow == nil || in.Follow == nil || in.Follow.UncheckedKeyCount == 0 {
		return Assessment{}, false
	}
	return newAssessment(Unchecked, "%s of its template may be stale, or another application's; `preheat status` has examples",
		human.FormatCount(in.Follow.UncheckedKeyCount, "key")), true
}
