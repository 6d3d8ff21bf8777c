package web

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// maxRunBars and maxRowWindows are the numbers of run durations and of windows in a job's row.
const (
	maxRunBars    = 20
	maxRowWindows = 2
)

// jobRow is one job in the list.
type jobRow struct {
	Name, Kind, KeyTemplate string
	State                   readiness.State
	Leader                  string
	Progress                cell
	Last, Coverage          cell
	Next                    cell
	Runs                    []runBar
	// RunsNote summarizes Runs.
	RunsNote        string
	Readiness       statusLine
	Windows         []windowLine
	MoreWindowCount int
	Messages        []message
}

// cell is a value, a note under it, and an optional meter.
type cell struct {
	Value, Note string
	// Tone is good, warn, bad or empty.
	Tone     string
	HasMeter bool
	Meter    float64
}

// runBar is one run's duration. Its coordinates are ratios of the chart's size.
type runBar struct {
	X, Y, Height float64
	Failed       bool
	Title        string
}

func newJobRow(job readiness.Job, c timeFormatter) jobRow {
	row := jobRow{
		Name: job.Name, Kind: job.Kind, KeyTemplate: job.Definition.GetKeyTemplate(), State: job.State, Leader: job.Leader,
		Progress: newProgressCell(job, c), Last: newLastRunCell(job, c), Coverage: newCoverageCell(job, c), Next: newNextRunCell(job, c),
		Readiness: newJobStatusLine(job, c), Windows: listWindowLines(job, maxRowWindows, c), Messages: listMessages(job, c),
	}
	row.MoreWindowCount = len(job.Windows) - len(row.Windows)
	row.Runs, row.RunsNote = buildRunBars(job.History, c)
	return row
}

func newProgressCell(job readiness.Job, c timeFormatter) cell {
	if job.Running == nil && job.Follow != nil {
		return cell{Note: string(job.Follow.State) + " · lag " + formatLag(job.Follow)}
	} else if job.Running == nil {
		return cell{}
	}
	progress := cell{Note: "began " + c.formatRelative(job.Running.Started)}
	if p := job.Progress; p != nil && p.Phase != "" {
		progress.Note = p.Phase + " · " + human.FormatCount(p.Rows, "row")
		if p.Expected > p.Rows {
			progress.HasMeter, progress.Meter = true, float64(p.Rows)/float64(p.Expected)
			progress.Note = fmt.Sprintf("%s · %s of about %s", p.Phase, humanize.Comma(p.Rows), humanize.Comma(p.Expected))
		}
	}
	return progress
}

func newLastRunCell(job readiness.Job, c timeFormatter) cell {
	run := job.Last
	if run == nil && job.Service != nil {
		return cell{Value: "–"}
	} else if run == nil {
		return cell{Value: "never"}
	}
	last := cell{Value: formatOutcome(*run) + " " + c.formatRelative(run.GetEndTime()), Tone: getOutcomeTone(run.Outcome)}
	switch {
	case run.Outcome != state.OK && job.LastSuccess != nil:
		last.Note = "last good " + c.formatRelative(job.LastSuccess.Ended)
	case run.Outcome != state.OK:
		last.Note = "no good run yet"
	default:
		last.Note = describeResult(job.Definition, *run)
	}
	if job.Missed > 0 {
		last.Note += fmt.Sprintf(" · %d missed", job.Missed)
	}
	return last
}

// describeResult returns the main count of a good run.
func describeResult(definition *jobs.Job, run state.Run) string {
	switch {
	case run.Check != nil:
		return human.FormatCount(run.Check.Checked, "key") + " verified"
	case definition.Bloom != nil:
		return human.FormatCount(run.RowCount, "ID")
	case definition.Request != nil:
		return human.FormatCount(run.RequestCount, "request")
	case definition.Spread != nil:
		return human.FormatCount(run.WrittenCount, "key") + " moved"
	}
	return human.FormatCount(run.KeyCount, "key")
}

func formatOutcome(run state.Run) string { return strings.ReplaceAll(string(run.Outcome), "_", " ") }

func getOutcomeTone(outcome state.Outcome) string {
	switch outcome {
	case state.OK:
		return "good"
	case state.Cancelled, state.Missed:
		return "warn"
	}
	return "bad"
}

// newCoverageCell shows a verify's coverage only while the job is ready, because it is outdated otherwise.
func newCoverageCell(job readiness.Job, c timeFormatter) cell {
	switch verification := job.Verification; {
	case !job.Definition.HasOwnKeys(), !job.Definition.HasCheckableKeys():
		return cell{Value: "–"}
	case job.LastSuccess == nil && !job.Warm:
		return cell{Value: "not loaded"}
	case !job.Warm:
		return cell{Value: "cold", Note: "expired or lost", Tone: "warn"}
	case job.Filter != nil:
		filter := cell{
			Value: fmt.Sprintf("%.0f%% full", 100*job.Filter.Fill), HasMeter: true, Meter: min(job.Filter.Fill, 1),
			Note: fmt.Sprintf("%s · %s false positives", humanize.Bytes(uint64(job.Filter.Bytes)), human.FormatPercent(job.Filter.ErrorRate)),
		}
		if job.Filter.Fill > 1 {
			filter.Tone = "warn"
		}
		return filter
	case job.Readiness.Status != readiness.Ready:
		return cell{Value: job.Readiness.Status.FormatText(), Note: human.FormatCount(job.Readiness.LiveKeyCount, "key") + " present", Tone: "warn"}
	case verification == nil:
		return cell{Value: "warm", Note: "not verified"}
	default:
		ratio := readiness.ComputeCoverage(verification.Check)
		verified := cell{Value: human.FormatPercent(ratio), Tone: "good", HasMeter: true, Meter: ratio, Note: "verified"}
		if repairedCount := verification.Check.Repaired; repairedCount > 0 {
			verified.Tone, verified.Note = "warn", humanize.Comma(repairedCount)+" repaired"
		}
		verified.Note += " " + c.formatRelative(verification.Ended)
		return verified
	}
}

func newNextRunCell(job readiness.Job, c timeFormatter) cell {
	switch {
	case job.Paused:
		return cell{Value: "when resumed"}
	case job.Service != nil:
		return cell{Value: "continuous"}
	case job.Triggers.IsManualOnly():
		return cell{Value: "manual"}
	case job.NextRun.IsZero() && job.Triggers.IsFollowed:
		return cell{Value: "each commit"}
	case job.NextRun.IsZero():
		return cell{Value: "none"}
	}
	return cell{Value: c.formatRelative(job.NextRun), Note: c.formatAbsolute(job.NextRun)}
}

// buildRunBars draws the newest run at the right.
func buildRunBars(history []state.Run, c timeFormatter) (bars []runBar, note string) {
	const minHeight = 0.12
	runs := slices.DeleteFunc(slices.Clone(history), func(run state.Run) bool { return run.Outcome == state.Missed })
	if runs = runs[:min(len(runs), maxRunBars)]; len(runs) == 0 {
		return nil, ""
	}
	longest := slices.MaxFunc(runs, func(a, b state.Run) int { return cmp.Compare(a.Seconds, b.Seconds) })
	for i, run := range runs {
		height := max(minHeight, run.Seconds/cmp.Or(longest.Seconds, 1))
		bars = append(bars, runBar{
			X: float64(maxRunBars-1-i) / maxRunBars, Y: 1 - height, Height: height, Failed: getOutcomeTone(run.Outcome) == "bad",
			Title: fmt.Sprintf("%s: %s, %s, on %s", c.formatAbsolute(run.Started), formatOutcome(run), human.FormatDuration(run.GetDuration()), run.Holder),
		})
	}
	if note = "last " + human.FormatDuration(runs[0].GetDuration()); len(runs) > 1 {
		note += " · max " + human.FormatDuration(longest.GetDuration())
	}
	return bars, note
}
