package readiness

import "github.com/preheat/preheat/internal/schedule"

// assessEventParams applies if window starts under an event's params that do not apply yet.
// Runs and verifications use the current params, so neither is evidence for that window's keys.
func (in Input) assessEventParams(window schedule.Window) (assessment Assessment, applies bool) {
	if !window.Start.After(in.Now) {
		return Assessment{}, false
	}
	windowDigest, eventID := in.DigestEventParams(window.Start)
	if currentDigest, _ := in.DigestEventParams(in.Now); windowDigest == "" || windowDigest == currentDigest {
		return Assessment{}, false
	}
	event, _ := in.Controls.FindEventParams(in.Job.Name, window.Start)
	assessment = newAssessment(Unchecked, "event %q has other params, whose keys are not loaded before its preload at %s", eventID, in.formatTime(event.From))
	if !in.HasDaemon {
		assessment.Reason += "; no daemon is alive to run it"
	}
	assessment.IsPreloadPending = in.HasDaemon && !in.isPaused()
	return assessment, true
}

// assessNextEventParams is assessEventParams for the job's next window, if that is near.
func (in Input) assessNextEventParams() (assessment Assessment, applies bool) {
	if window, found := in.findOwnWindow(); found {
		return in.assessEventParams(window)
	}
	return Assessment{}, false
}
