package web

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/schedule"
)

const (
	maxTimelineRows = 10
	// axisResolution is the number of distinguishable positions on an axis. It bounds the work for a job that runs every second.
	axisResolution = 96
)

// axis maps a time to a ratio of the chart's width, from start.
type axis struct {
	timeFormatter
	start  time.Time
	length time.Duration
	Ticks  []axisTick
}

type axisTick struct {
	X     float64
	Label string
	// Class is start or end for the label "now", and minor for a label that a narrow screen omits.
	Class string
}

// mark is an instant on an axis, or a time range if it has a width.
type mark struct {
	X, Width float64
	Title    string
}

// newAxis puts a tick at each round multiple of step on the local clock. The axis starts or ends at now.
func newAxis(c timeFormatter, start time.Time, length, step time.Duration) axis {
	const nowLabelWidth, edgeMargin = 0.15, 0.07
	a := axis{timeFormatter: c, start: start, length: length, Ticks: []axisTick{{0, "now", "start"}}}
	minX, maxX := nowLabelWidth, 1-edgeMargin
	if start.Before(c.now) {
		a.Ticks[0], minX, maxX = axisTick{1, "now", "end"}, edgeMargin, 1-nowLabelWidth
	}
	offset := human.GetUTCOffset(c.now.In(c.zone))
	for t := start.Add(offset).Truncate(step).Add(-offset); a.computeX(t) < maxX; t = t.Add(step) {
		tick := axisTick{X: a.computeX(t), Label: t.In(c.zone).Format("15:04")}
		if step >= day {
			// Use noon, because a DST transition may have moved t into the previous day.
			tick.Label = t.Add(day / 2).In(c.zone).Format("Jan 2")
		}
		if len(a.Ticks)%2 == 0 {
			tick.Class = "minor"
		}
		if tick.X > minX {
			a.Ticks = append(a.Ticks, tick)
		}
	}
	return a
}

func (a axis) getEndTime() time.Time { return a.start.Add(a.length) }

func (a axis) computeX(t time.Time) float64 {
	return min(max(float64(t.Sub(a.start))/float64(a.length), 0), 1)
}

// newRangeMark returns a mark with a minimum width, so that it is visible.
func (a axis) newRangeMark(from, to time.Time, title string) mark {
	const minWidth = 0.004
	return mark{a.computeX(from), max(a.computeX(to)-a.computeX(from), minWidth), title}
}

// listWindows returns a job's windows on the axis. Of those within one axisResolution step, it returns the first.
func (a axis) listWindows(job readiness.Job) (found []schedule.Window) {
	for _, calendar := range job.Triggers.ListCalendars() {
		for t := a.start; ; {
			w, ok := calendar.NextWindow(t)
			if !ok || !w.From.Before(a.getEndTime()) {
				break
			}
			found = append(found, w)
			t = schedule.MaxTime(w.End, t.Add(a.length/axisResolution))
		}
	}
	return found
}

// timeline is the next 24 hours.
type timeline struct {
	Axis axis
	Rows []timelineRow
	// More counts the jobs for which there is no row.
	More int
}

type timelineRow struct {
	Name                 string
	Paused               bool
	Runs, Leads, Windows []mark
}

func newTimeline(allJobs []*readiness.Job, c timeFormatter) *timeline {
	t := &timeline{Axis: newAxis(c, c.now, day, 4*time.Hour)}
	getTimeUntilWindow := func(job *readiness.Job) time.Duration {
		if job.NextWindow == nil || job.NextWindow.From.Sub(c.now) >= day {
			return math.MaxInt64
		}
		return job.NextWindow.From.Sub(c.now)
	}
	active := slices.DeleteFunc(slices.Clone(allJobs), func(job *readiness.Job) bool {
		return getTimeUntilWindow(job) > day && (job.NextRun.IsZero() || job.NextRun.After(t.Axis.getEndTime()))
	})
	slices.SortStableFunc(active, func(a, b *readiness.Job) int { return cmp.Compare(getTimeUntilWindow(a), getTimeUntilWindow(b)) })
	for _, job := range active[:min(len(active), maxTimelineRows)] {
		t.Rows = append(t.Rows, t.Axis.buildRow(*job))
	}
	t.More = len(active) - len(t.Rows)
	return t
}

func (a axis) buildRow(job readiness.Job) timelineRow {
	row := timelineRow{Name: job.Name, Paused: job.Paused}
	for _, w := range a.listWindows(job) {
		if w.Start.After(w.From) && w.Start.After(a.now) {
			row.Leads = append(row.Leads, a.newRangeMark(w.From, w.Start, "preload from "+a.formatAbsolute(w.From)))
		}
		if w.Start.Before(a.getEndTime()) {
			row.Windows = append(row.Windows, a.newRangeMark(w.Start, w.End, "window from "+a.formatAbsolute(w.Start)+" to "+a.formatAbsolute(w.End)))
		}
	}
	cron := job.Triggers.Schedule
	if cron == nil {
		return row
	}
	// Runs within one axisResolution step merge into a line.
	step := a.length / axisResolution
	for t := cron.Next(a.now); !t.IsZero() && t.Before(a.getEndTime()); t = cron.Next(t) {
		first := t
		for last := cron.Last(t.Add(step)); last.After(t) && t.Before(a.getEndTime()); last = cron.Last(t.Add(step)) {
			t = last
		}
		run := mark{X: a.computeX(first), Width: a.computeX(t) - a.computeX(first), Title: "runs at " + a.formatAbsolute(first)}
		if run.Width > 0 {
			run.Title = "runs on the schedule " + cron.String()
		}
		row.Runs = append(row.Runs, run)
	}
	return row
}
