package readiness

import (
	"cmp"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/schedule"
)

// JobWindow is one job's state for one window that has not ended.
type JobWindow struct {
	schedule.Window
	// EventName is empty for a peak and for an event of the file.
	EventName   string
	IsPeak      bool
	IsPreloaded bool
	// ExpiryNote says whether the keys in the cache outlive the window; empty if that is unknown or does not apply.
	ExpiryNote string
	Readiness  Assessment
}

// listJobWindows returns the job's events and the next window of each peak, by start. assessment is the result of AssessJob.
func (j jobAssessor) listJobWindows(assessment Assessment) (windows []JobWindow) {
	for _, window := range j.Job.Triggers.Events {
		windows = append(windows, JobWindow{Window: window})
	}
	for _, preload := range j.Controls.ListJobPreloads(j.Job.Name) {
		if !preload.IsCancelled {
			windows = append(windows, JobWindow{Window: preload.Window, EventName: preload.ID})
		}
	}
	for _, peak := range j.Job.Triggers.Peaks {
		if window, found := peak.NextWindow(j.Now); found {
			windows = append(windows, JobWindow{Window: window, IsPeak: true})
		}
	}
	windows = slices.DeleteFunc(windows, func(window JobWindow) bool { return !window.End.After(j.Now) })
	if len(windows) == 0 {
		return nil
	}
	slices.SortStableFunc(windows, func(a, b JobWindow) int { return a.Start.Compare(b.Start) })
	checkedWindow, isChecked := j.findOwnWindow()
	// With shared keys, AssessJob compares expiry times with another job's window if that is earlier.
	if sharedWindow, found := j.findWindow(); found {
		checkedWindow, isChecked = sharedWindow, true
	}
	for i := range windows {
		window := &windows[i]
		window.IsPreloaded, window.ExpiryNote, window.Readiness = j.Record.Checkpoint.HasPreloaded(window.Window), j.describeExpiry(window.End), assessment
		if assessment.Status != Ready || j.Service != nil {
			continue
		}
		if !window.IsPreloaded && (!isChecked || window.End.After(checkedWindow.End)) {
			window.Readiness = j.assessUncheckedWindow(window.Window, isChecked)
		} else if unloaded, applies := j.assessEventParams(window.Window); applies {
			window.Readiness = unloaded
		}
	}
	return windows
}

// assessUncheckedWindow applies to a ready job, and a window that AssessJob did not compare its keys with.
func (j jobAssessor) assessUncheckedWindow(window schedule.Window, hasEarlierWindow bool) Assessment {
	if j.findQueryError() != "" {
		return j.newQueryAssessment(failedPreload)
	}
	assessment := newAssessment(Unchecked, "the window's preload has not run, and its start is over a day away")
	if hasEarlierWindow {
		assessment.Reason = "the window's preload has not run, and the keys were checked only against an earlier window"
	}
	assessment.IsPreloadPending = j.HasDaemon && !j.isPaused() && j.Now.Before(window.From)
	return assessment
}

func (j jobAssessor) describeExpiry(windowEnd time.Time) string {
	if j.Job.Shape() == nil {
		return ""
	}
	missingRatio := j.estimateMissingRatio(j.Now)
	expiringRatio := j.estimateMissingRatio(windowEnd.Add(-time.Millisecond)) - missingRatio
	switch {
	case !j.isInCache() || j.baseline.keyCount == 0 || missingRatio >= 1:
		return "no keys are loaded"
	case expiringRatio > 0:
		return formatRatio(expiringRatio) + " of the keys expire before it ends"
	case j.KeySample == nil && j.Job.Warmup != nil && (j.Record.LastSuccess == nil || j.Record.LastSuccess.ExpiresTo.Before(windowEnd)):
		return ""
	}
	return "the keys outlive it"
}

// AssessForWindow returns the job's readiness for its windows that begin at start. Readiness compares
// expiry times only with the next window, so for a later one it is Unchecked until that one's preload has run.
func (j Job) AssessForWindow(start time.Time) Assessment {
	for _, window := range j.Windows {
		if window.Start.Equal(start) && window.Readiness.Status != Ready {
			return window.Readiness
		}
	}
	return j.Readiness
}

// JobAssessment is an Assessment with its job's name.
type JobAssessment struct {
	JobName string
	Assessment
}

// WindowAssessment is the readiness of all jobs that share an event, or the start of a peak.
type WindowAssessment struct {
	// Window has the latest From and End of the jobs.
	schedule.Window
	EventName string
	IsPeak    bool
	JobCount  int
	// Status is Ready only if Blockers is empty, and NotReady if any of them is.
	Status Status
	// IsPreloadPending is true if there are Blockers, and all of them wait for a preload.
	IsPreloadPending bool
	// Blockers are the jobs that are not ready. Those that wait for a preload are last.
	Blockers []JobAssessment
}

// openWindowDistance orders an open window after those that start within this time, and before all others.
const openWindowDistance = time.Hour

// AssessWindows returns the readiness for each window of the report's jobs, the nearest first.
// The exception is a window that needs action: see moveBlockedWindowFirst.
func (r Report) AssessWindows() []*WindowAssessment {
	type windowKey struct {
		eventName      string
		isPeak         bool
		startUnixMilli int64
	}
	var windows []*WindowAssessment
	windowsByKey := map[windowKey]*WindowAssessment{}
	addJob := func(jobName string, jobWindow JobWindow) {
		key := windowKey{jobWindow.EventName, jobWindow.IsPeak, jobWindow.Start.UnixMilli()}
		if windowsByKey[key] == nil {
			windowsByKey[key] = &WindowAssessment{Window: jobWindow.Window, EventName: key.eventName, IsPeak: key.isPeak, Status: Ready}
			windows = append(windows, windowsByKey[key])
		}
		windowsByKey[key].addJob(jobName, jobWindow)
	}
	for _, job := range r.Jobs {
		for _, jobWindow := range job.Windows {
			addJob(job.Name, jobWindow)
		}
	}
	for _, orphan := range r.OrphanedPreloads {
		addJob(orphan.Job, JobWindow{Window: orphan.Window, EventName: orphan.ID, Readiness: newAssessment(NotReady, "the job is not in the jobs file")})
	}
	for _, window := range windows {
		slices.SortStableFunc(window.Blockers, func(a, b JobAssessment) int { return compareBools(a.IsPreloadPending, b.IsPreloadPending) })
		window.IsPreloadPending = len(window.Blockers) > 0 && window.Blockers[0].IsPreloadPending
	}
	getDistance := func(window *WindowAssessment) time.Duration {
		if window.Start.After(r.Now) {
			return window.Start.Sub(r.Now)
		}
		return openWindowDistance
	}
	slices.SortStableFunc(windows, func(a, b *WindowAssessment) int {
		return cmp.Or(cmp.Compare(getDistance(a), getDistance(b)), compareBools(a.IsPeak, b.IsPeak), b.Start.Compare(a.Start))
	})
	moveBlockedWindowFirst(windows, r.Now)
	return windows
}

// isBlocked reports whether a job is not ready for w, and no pending preload explains it.
func (w *WindowAssessment) isBlocked() bool { return w.Status != Ready && !w.IsPreloadPending }

// moveBlockedWindowFirst keeps the nearest window from hiding a blocked one that is
// open, starts within openWindowDistance, or starts before the nearest one ends.
func moveBlockedWindowFirst(windows []*WindowAssessment, now time.Time) {
	index := slices.IndexFunc(windows, func(window *WindowAssessment) bool {
		isConcurrent := window.Start.Sub(now) <= openWindowDistance || window.Start.Before(windows[0].End)
		return window.isBlocked() && isConcurrent
	})
	if index > 0 {
		blocked := windows[index]
		copy(windows[1:], windows[:index])
		windows[0] = blocked
	}
}

func (w *WindowAssessment) addJob(jobName string, jobWindow JobWindow) {
	w.From, w.End, w.JobCount = schedule.MaxTime(w.From, jobWindow.From), schedule.MaxTime(w.End, jobWindow.End), w.JobCount+1
	if status := jobWindow.Readiness.Status; status != Ready {
		w.Blockers = append(w.Blockers, JobAssessment{jobName, jobWindow.Readiness})
		if w.Status != NotReady {
			w.Status = status
		}
	}
}

// compareBools orders false before true.
func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	}
	return -1
}
