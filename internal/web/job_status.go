package web

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/readiness"
)

func newJobStatusLine(job readiness.Job, c timeFormatter) statusLine {
	line := newStatusLine("", job.Readiness)
	if job.Readiness.Evidence != "" {
		line.Reason += fmt.Sprintf(" (%s, %s)", job.Readiness.Evidence, c.formatRelative(job.Readiness.EvidenceAt))
	}
	return line
}

// windowLine is one window of a job. Its times are in the job's own zone.
type windowLine struct {
	Name, Times, Preload, Expiry string
	Readiness                    statusLine
}

func listWindowLines(job readiness.Job, limit int, c timeFormatter) (lines []windowLine) {
	c.zone = cmp.Or(job.Definition.Location, c.zone)
	for _, window := range job.Windows[:min(len(job.Windows), limit)] {
		lines = append(lines, windowLine{
			Name: formatWindowName(window.EventName, window.IsPeak), Times: c.formatWindow(window.Window),
			Preload: describePreload(job, window, c), Expiry: window.ExpiryNote, Readiness: newStatusLine("", window.Readiness),
		})
	}
	return lines
}

func describePreload(job readiness.Job, window readiness.JobWindow, c timeFormatter) string {
	preloadTime := c.formatAbsolute(window.From)
	switch {
	case window.IsPreloaded:
		return "preload of " + preloadTime + " done"
	case window.From.After(c.now):
		return "preload at " + preloadTime + ", " + c.formatRelative(window.From)
	case job.Running != nil:
		return "preload of " + preloadTime + " running"
	}
	return "preload of " + preloadTime + " not done"
}

// message is a line of text. Tone is bad, warn or empty.
type message struct{ Tone, Text string }

// listMessages returns only the categories of a run's error and warnings, because their text may quote rows.
func listMessages(job readiness.Job, c timeFormatter) (messages []message) {
	addMessage := func(tone, text string) {
		if text != "" && !slices.Contains(messages, message{tone, text}) {
			messages = append(messages, message{tone, text})
		}
	}
	detailHint := "; `" + formatCommand("status", job.Name) + "` prints the detail"
	if run := cmp.Or(job.LastFailure, job.Last); run != nil && run.Error != "" {
		if check := job.QueryCheck; check != nil && check.Error == "" && check.CheckedAt.After(run.GetEndTime()) {
			addMessage("", fmt.Sprintf("the query passed a check %s, after the last failure; a good run clears it: `%s`", c.formatRelative(check.CheckedAt), formatCommand("run", job.Name)))
		}
		addMessage("bad", readiness.DescribeFailure(*run)+detailHint)
	}
	if job.Follow != nil && job.Follow.Error != "" {
		addMessage("bad", "follow: "+readiness.DescribeError(job.Follow.Error)+detailHint)
	}
	if check := job.QueryCheck; check != nil && check.IsInconclusive {
		addMessage("warn", "the query could not be checked: "+check.Error)
	}
	for _, warning := range job.Warnings {
		addMessage("warn", warning)
	}
	if job.Last != nil {
		for _, warning := range job.Last.Warnings {
			addMessage("warn", readiness.DescribeWarning(warning)+detailHint)
		}
	}
	if late := job.LateSwitch; late != nil && !late.CompletedAt.IsZero() {
		addMessage("warn", fmt.Sprintf("the switch of %s was %s late", c.formatAbsolute(late.Moment), human.FormatDuration(late.CompletedAt.Sub(late.Moment))))
	}
	addMessage("", readiness.FormatWait(readiness.DescribeWait(job.Waiting)))
	return messages
}
