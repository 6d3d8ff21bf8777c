package web

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/state"
)

const (
	maxBlockers     = 5
	maxOtherWindows = 3
)

// headline presents package readiness's result, and decides nothing itself.
type headline struct {
	// Tone is good, warn or bad.
	Tone, Title, Detail string
	Blockers            []statusLine
	MoreBlockerCount    int
	// Others are the summary of all jobs and the windows after the first.
	Others          []statusLine
	MoreWindowCount int
}

// statusLine is a status with its subject and its reason.
type statusLine struct{ Subject, Tone, Status, Reason string }

// describeStatus returns the tone and the words for a status.
func describeStatus(status readiness.Status, isPreloadPending bool) (tone, text string) {
	switch {
	case status == readiness.Ready:
		return "good", "Ready"
	case status == readiness.NotReady && isPreloadPending:
		return "warn", "Not ready yet"
	case status == readiness.NotReady:
		return "bad", "Not ready"
	case isPreloadPending:
		return "warn", "Not checked yet"
	}
	return "warn", "Unchecked"
}

func newStatusLine(subject string, assessment readiness.Assessment) statusLine {
	tone, text := describeStatus(assessment.Status, assessment.IsPreloadPending)
	return statusLine{subject, tone, text, assessment.Reason}
}

func formatWindowName(eventName string, isPeak bool) string {
	if isPeak {
		return "peak"
	}
	return cmp.Or(eventName, "event")
}

func (h *headline) addBlocker(jobName string, assessment readiness.Assessment) {
	if len(h.Blockers) == maxBlockers {
		h.MoreBlockerCount++
	} else {
		h.Blockers = append(h.Blockers, newStatusLine(jobName, assessment))
	}
}

func newOverviewHeadline(report readiness.Report, allJobs []*readiness.Job, c timeFormatter) (h headline) {
	summaryTone, summary := summarizeJobs(report, allJobs)
	windows := report.AssessWindows()
	if len(windows) == 0 {
		h = headline{Tone: summaryTone, Title: summary, Detail: "No event or peak is ahead."}
		for _, job := range slices.SortedStableFunc(slices.Values(allJobs), compareSeverity) {
			if job.Readiness.Status != readiness.Ready {
				h.addBlocker(job.Name, job.Readiness)
			}
		}
		return h
	}

	next := windows[0]
	h.Tone, h.Title = describeStatus(next.Status, next.IsPreloadPending)
	name := cmp.Or(next.EventName, "the "+formatWindowName("", next.IsPeak))
	if next.Start.After(c.now) {
		h.Title += " for " + name + " " + c.formatRelative(next.Start)
	} else {
		h.Title += " for " + name + ", open now"
	}
	h.Detail = c.formatWindow(next.Window) + " · " + describeJobCounts(next, c)
	for _, blocker := range next.Blockers {
		h.addBlocker(blocker.JobName, blocker.Assessment)
	}
	h.Others = []statusLine{{Subject: "all jobs, now", Tone: summaryTone, Status: summary}}
	// Peaks are last, so that frequent ones cannot displace an event.
	var events, peaks []*readiness.WindowAssessment
	for _, window := range windows[1:] {
		if window.IsPeak {
			peaks = append(peaks, window)
		} else {
			events = append(events, window)
		}
	}
	h.MoreWindowCount = max(len(windows)-1-maxOtherWindows, 0)
	for _, window := range slices.Concat(events, peaks)[:min(len(windows)-1, maxOtherWindows)] {
		tone, text := describeStatus(window.Status, window.IsPreloadPending)
		h.Others = append(h.Others, statusLine{formatWindowName(window.EventName, window.IsPeak), tone, text, c.formatWindow(window.Window) + " · " + describeJobCounts(window, c)})
	}
	return h
}

func describeJobCounts(window *readiness.WindowAssessment, c timeFormatter) string {
	text := fmt.Sprintf("%d of %s ready", window.JobCount-len(window.Blockers), human.FormatCount(int64(window.JobCount), "job"))
	if window.From.After(c.now) {
		text += " · preload at " + c.formatAbsolute(window.From)
	}
	return text
}

func newJobHeadline(job readiness.Job, c timeFormatter) headline {
	status := newJobStatusLine(job, c)
	return headline{Tone: status.Tone, Title: job.Name + ": " + status.Status, Detail: status.Reason}
}

// summarizeJobs describes the most severe condition of any job.
func summarizeJobs(report readiness.Report, allJobs []*readiness.Job) (tone, summary string) {
	counts := map[severity]int64{}
	for _, job := range allJobs {
		counts[getSeverity(job)]++
	}
	switch {
	case counts[severityFailing] > 0:
		return "bad", human.FormatCount(counts[severityFailing], "job") + " failing"
	case counts[severityNotReady] > 0:
		return "bad", human.FormatCount(counts[severityNotReady], "job") + " not ready"
	case len(report.OrphanedPreloads) > 0:
		return "bad", human.FormatCount(int64(len(report.OrphanedPreloads)), "preload") + " with no job"
	case slices.ContainsFunc(report.Daemons, func(d state.Daemon) bool { return d.ReloadError != "" }):
		return "warn", "Reload failed"
	case counts[severityPreloadPending] > 0:
		return "warn", human.FormatCount(counts[severityPreloadPending], "job") + " not ready until preloaded"
	case counts[severityUnchecked] > 0:
		return "warn", human.FormatCount(counts[severityUnchecked], "job") + " unchecked"
	case counts[severityWarning] > 0:
		return "warn", human.FormatCount(counts[severityWarning], "job") + " to check"
	case len(allJobs) == 0:
		return "warn", "The file has no jobs"
	}
	return "good", "All jobs are ready"
}
