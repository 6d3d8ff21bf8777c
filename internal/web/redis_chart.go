package web

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
)

// redisChartColumns makes a column of the shortest range two sample intervals wide, so that none is empty.
const redisChartColumns = 90

type chartRange struct {
	name         string
	length, step time.Duration
}

var chartRanges = []chartRange{{"15m", 15 * time.Minute, 3 * time.Minute}, {"1h", time.Hour, 10 * time.Minute}, {"6h", 6 * time.Hour, time.Hour}}

// redisChart shows the recent samples of the cache on one time axis with runs and windows.
type redisChart struct {
	Axis   axis
	Ranges []link
	Plots  []plot
	// Restarts are the times at which a master was replaced.
	Leads, Windows, Restarts []mark
	Runs                     []runMark
}

// plot is one line. Line and Area are SVG paths in a square of 100 units, and MaxLabel labels its top.
type plot struct{ Title, Value, Note, MaxLabel, Line, Area, Description string }

type runMark struct {
	mark
	// Class is run, preload or failed.
	Class string
}

// newRedisChart marks the windows and the History of markedJobs.
func newRedisChart(samples []RedisSample, markedJobs []readiness.Job, s selection, c timeFormatter) *redisChart {
	selectedRange := chartRanges[0]
	if index := slices.IndexFunc(chartRanges, func(r chartRange) bool { return r.name == s.Range }); index >= 0 {
		selectedRange = chartRanges[index]
	} else if len(samples) > 0 && c.now.Sub(samples[0].Time) > selectedRange.length {
		selectedRange = chartRanges[1]
	}
	chart := &redisChart{Axis: newAxis(c, c.now.Add(-selectedRange.length), selectedRange.length, selectedRange.step)}
	for _, candidate := range chartRanges {
		s.Range = candidate.name
		chart.Ranges = append(chart.Ranges, link{Label: candidate.name, URL: s.buildLink(), IsSelected: candidate == selectedRange})
	}
	chart.addPlots(samples)
	chart.addMarks(markedJobs)
	return chart
}

// sumColumns returns one sample for each column, with a zero Time if it has no data.
func (chart *redisChart) sumColumns(samples []RedisSample) []RedisSample {
	a, columns := chart.Axis, make([]RedisSample, redisChartColumns+1)
	// Columns start at round times, so that the line keeps its shape between refreshes.
	columnWidth := a.length / redisChartColumns
	for _, sample := range samples {
		if sample.Time.Before(a.start) {
			continue
		}
		column := &columns[min(int(sample.Time.Sub(a.start.Truncate(columnWidth))/columnWidth), redisChartColumns)]
		column.Time, column.Interval = sample.Time, column.Interval+sample.Interval
		column.HitCount, column.MissCount = column.HitCount+sample.HitCount, column.MissCount+sample.MissCount
		column.EvictionCount += sample.EvictionCount
		column.UsedBytes, column.MaxBytes = max(column.UsedBytes, sample.UsedBytes), sample.MaxBytes
		if sample.IsServerReplaced {
			chart.Restarts = append(chart.Restarts, mark{X: a.computeX(sample.Time), Title: "Redis was restarted or failed over before " + a.formatAbsolute(sample.Time)})
		}
	}
	return columns
}

// The compute functions return NaN for an unknown value.

func computeHitRate(s RedisSample) float64 {
	return float64(s.HitCount) / float64(s.HitCount+s.MissCount)
}

func computeMissRate(s RedisSample) float64 { return float64(s.MissCount) / s.Interval.Seconds() }

func computeEvictionRate(s RedisSample) float64 {
	return float64(s.EvictionCount) / s.Interval.Seconds()
}

func computeUsedBytes(s RedisSample) float64 {
	if s.UsedBytes == 0 {
		return math.NaN()
	}
	return float64(s.UsedBytes)
}

func formatBytes(byteCount float64) string { return humanize.Bytes(uint64(byteCount)) }

func formatRate(rate float64) string {
	if rate < 10 {
		return humanize.FtoaWithDigits(rate, 1) + "/s"
	}
	return humanize.Comma(int64(math.Round(rate))) + "/s"
}

func (chart *redisChart) addPlots(samples []RedisSample) {
	columns := chart.sumColumns(samples)
	var latest RedisSample
	if len(samples) > 0 && chart.Axis.now.Sub(samples[len(samples)-1].Time) < 3*sampleInterval {
		latest = samples[len(samples)-1]
	}
	// buildPlot extends the y axis beyond minTop if a value is higher.
	buildPlot := func(title string, minTop float64, computeValue func(RedisSample) float64, formatValue func(float64) string) plot {
		p := plot{Title: title, Value: "–", Description: title + ": no data"}
		if value := computeValue(latest); !math.IsNaN(value) {
			p.Value = formatValue(value)
		}
		lowest, highest := math.Inf(1), 0.0
		for _, column := range columns {
			if value := computeValue(column); !math.IsNaN(value) {
				lowest, highest = min(lowest, value), max(highest, value)
				p.Description = fmt.Sprintf("%s: from %s to %s", title, formatValue(lowest), formatValue(highest))
			}
		}
		top := minTop
		if highest > top {
			top = roundUp(highest)
		}
		p.MaxLabel = formatValue(top)
		p.Line, p.Area = chart.buildPaths(columns, func(column RedisSample) float64 { return computeValue(column) / top })
		return p
	}
	hitRate := buildPlot("Hit rate", 1, computeHitRate, func(ratio float64) string { return human.FormatPercent(math.Floor(ratio*1000+1e-6) / 1000) })
	if latest.Interval > 0 {
		hitRate.Note = "of " + formatRate(float64(latest.HitCount+latest.MissCount)/latest.Interval.Seconds())
	}
	// preheat's own reads, such as those of a counter job, are mostly hits. They raise the hit rate, but not this plot.
	misses := buildPlot("Misses", 1, computeMissRate, formatRate)
	memory := buildPlot("Memory", max(float64(latest.MaxBytes), 1), computeUsedBytes, formatBytes)
	if latest.MaxBytes > 0 {
		memory.Note = "of " + formatBytes(float64(latest.MaxBytes))
	} else if latest.UsedBytes > 0 {
		memory.Note = "no maxmemory"
	}
	evictions := buildPlot("Evictions", 1, computeEvictionRate, formatRate)
	var evictionCount int64
	for _, column := range columns {
		evictionCount += column.EvictionCount
	}
	evictions.Note = humanize.Comma(evictionCount) + " in " + human.FormatDuration(chart.Axis.length)
	chart.Plots = []plot{hitRate, misses, memory, evictions}
}

// buildPaths leaves a gap where computeRatio returns NaN.
func (chart *redisChart) buildPaths(columns []RedisSample, computeRatio func(RedisSample) float64) (line, area string) {
	var points []string
	var firstX, lastX float64
	for _, column := range append(columns, RedisSample{}) { // the last element ends the last segment
		if ratio := computeRatio(column); !math.IsNaN(ratio) {
			if lastX = 100 * chart.Axis.computeX(column.Time); len(points) == 0 {
				firstX = lastX
			}
			points = append(points, fmt.Sprintf("%.2f,%.1f", lastX, 100*(1-ratio)))
		} else if len(points) > 0 {
			segment := strings.Join(points, " ")
			line += "M" + segment + "h0" // h0 makes a single point visible
			area += fmt.Sprintf("M%.2f,100 %s %.2f,100z", firstX, segment, lastX)
			points = nil
		}
	}
	return line, area
}

// runClasses are in drawing order, so that a frequent job hides no preload or failure.
var runClasses = []string{"run", "preload", "failed"}

func classifyRun(run state.Run) string {
	switch {
	case getOutcomeTone(run.Outcome) == "bad" && run.Outcome != "":
		return "failed"
	case run.Cause == schedule.Preload:
		return "preload"
	}
	return "run"
}

// addMarks draws one mark for all runs, or all windows, that have the same position.
func (chart *redisChart) addMarks(markedJobs []readiness.Job) {
	type position struct {
		class                  string
		startColumn, endColumn int
	}
	a, marks := chart.Axis, map[position]mark{}
	addMark := func(class string, from, to time.Time, title string) {
		key := position{class, int(a.computeX(from) * redisChartColumns), int(a.computeX(to) * redisChartColumns)}
		if _, exists := marks[key]; !exists && to.After(a.start) && from.Before(a.now) {
			marks[key] = a.newRangeMark(from, to, title)
		}
	}
	for _, job := range markedJobs {
		for _, window := range a.listWindows(job) {
			if window.From.Before(window.Start) {
				addMark("lead", window.From, window.Start, "lead of "+job.Name+" from "+a.formatAbsolute(window.From))
			}
			addMark("window", window.Start, window.End, "window of "+job.Name+" from "+a.formatAbsolute(window.Start))
		}
		if run := job.Running; run != nil {
			addMark(classifyRun(*run), run.Started, a.now, job.Name+": running since "+a.formatAbsolute(run.Started))
		}
		for _, run := range job.History {
			if run.Outcome != state.Missed {
				addMark(classifyRun(run), run.Started, run.GetEndTime(), fmt.Sprintf("%s: %s at %s, %s", job.Name, run.Cause, a.formatAbsolute(run.Started), formatOutcome(run)))
			}
		}
	}
	for _, key := range slices.SortedFunc(maps.Keys(marks), func(a, b position) int {
		return cmp.Or(slices.Index(runClasses, a.class)-slices.Index(runClasses, b.class), a.startColumn-b.startColumn, a.endColumn-b.endColumn)
	}) {
		switch key.class {
		case "lead":
			chart.Leads = append(chart.Leads, marks[key])
		case "window":
			chart.Windows = append(chart.Windows, marks[key])
		default:
			chart.Runs = append(chart.Runs, runMark{marks[key], key.class})
		}
	}
}
