package web

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/schedule"
)

const (
	chartColumns = 72
	// maxNamedSeries is the number of jobs that have their own colour.
	maxNamedSeries = 4
)

// chartScales are the lengths that the chart's axis can have, and the steps of their ticks.
var chartScales = []struct{ length, step time.Duration }{
	{12 * time.Minute, 2 * time.Minute}, {72 * time.Minute, 15 * time.Minute}, {3 * time.Hour, 30 * time.Minute},
	{6 * time.Hour, time.Hour}, {12 * time.Hour, 2 * time.Hour}, {day, 4 * time.Hour}, {3 * day, day}, {9 * day, 2 * day}, {36 * day, 7 * day},
}

// expiryChart shows when the jobs' keys expire, from the actual expiry times of a sample.
type expiryChart struct {
	Axis axis
	Bars []bar
	// Windows shade the plot if it has one job. With several, a shade would also cover
	// the keys of the others, so each job's windows are in a row of WindowRows instead.
	Windows    []mark
	WindowRows []windowRow
	// Series names the colours, in order.
	Series []string
	// MaxLabel labels the maximum of the y axis.
	MaxLabel, Summary string
}

// bar is one job's part of a column. Its coordinates are ratios of the chart's size.
type bar struct {
	mark
	Y, Height float64
	Series    int
}

type windowRow struct {
	Series  int
	Windows []mark
}

// expirySeries holds the future expiry times in one job's key sample, as Unix milliseconds.
type expirySeries struct {
	job         *readiness.Job
	expiryTimes []int64
	// weight is the number of keys that one sampled key represents.
	weight float64
}

func newExpirySeries(job *readiness.Job, now time.Time) expirySeries {
	series := expirySeries{job: job}
	if sample := job.KeySample; sample != nil {
		series.weight = max(float64(sample.ListedCount)/float64(len(sample.ExpiryTimes)), 1)
		// A key that is missing or has no TTL has a negative expiry time.
		series.expiryTimes = slices.DeleteFunc(slices.Clone(sample.ExpiryTimes), func(unixMilli int64) bool { return unixMilli <= now.UnixMilli() })
	}
	return series
}

func (s expirySeries) countKeys() float64 { return s.weight * float64(len(s.expiryTimes)) }

// newExpiryChart returns nil if no key is going to expire.
func newExpiryChart(allJobs []*readiness.Job, c timeFormatter) *expiryChart {
	var allSeries []expirySeries
	var maxTTL time.Duration
	for _, job := range allJobs {
		if series := newExpirySeries(job, c.now); len(series.expiryTimes) > 0 {
			allSeries = append(allSeries, series)
			maxTTL = max(maxTTL, time.UnixMilli(slices.Max(series.expiryTimes)).Sub(c.now))
		}
	}
	if len(allSeries) == 0 {
		return nil
	}
	slices.SortStableFunc(allSeries, func(a, b expirySeries) int { return cmp.Compare(b.countKeys(), a.countKeys()) })
	scale := chartScales[len(chartScales)-1]
	for _, shorter := range slices.Backward(chartScales) {
		if shorter.length > maxTTL {
			scale = shorter
		}
	}
	chart := &expiryChart{Axis: newAxis(c, c.now, scale.length, scale.step)}
	peakRate, peakStart := findPeakRate(allSeries)
	chart.Summary = fmt.Sprintf("Up to %s a second, at %s, unless a run renews them first.", humanize.Comma(int64(max(math.Round(peakRate), 1))), c.formatAbsolute(peakStart))
	for _, series := range allSeries[:min(len(allSeries), maxNamedSeries)] {
		chart.Series = append(chart.Series, series.job.Name)
	}
	if others := len(allSeries) - maxNamedSeries; others > 0 {
		chart.Series = append(chart.Series, human.FormatCount(int64(others), "other job"))
	}
	if maxTTL > scale.length {
		chart.Summary += " Some expire after the chart ends."
	}
	chart.addStackedBars(allSeries)
	chart.addWindows(allSeries)
	return chart
}

func (chart *expiryChart) addStackedBars(allSeries []expirySeries) {
	const gap = 0.14
	a, step := chart.Axis, chart.Axis.length/chartColumns
	var maxKeyCount float64
	// Columns start at round times, as windows do, so that none appears to overlap a window.
	start := a.now.Truncate(step)
	columns := make([][maxNamedSeries + 1]float64, (a.getEndTime().Sub(start)+step-1)/step)
	for i, series := range allSeries {
		for _, unixMilli := range series.expiryTimes {
			if column := (unixMilli - start.UnixMilli()) / step.Milliseconds(); column < int64(len(columns)) {
				columns[column][min(i, maxNamedSeries)] += series.weight
			}
		}
	}
	for column, keys := range columns {
		to := start.Add(time.Duration(column+1) * step)
		from := schedule.MaxTime(to.Add(-step), a.now)
		var stackedCount float64
		for series, count := range keys {
			if count == 0 {
				continue
			}
			title := fmt.Sprintf("%s: %s from %s", chart.Series[series], human.FormatCount(int64(math.Ceil(count)), "key"), a.formatAbsolute(from))
			stackedCount += count
			chart.Bars = append(chart.Bars, bar{mark{a.computeX(from), (1 - gap) * (a.computeX(to) - a.computeX(from)), title}, stackedCount, count, series})
		}
		maxKeyCount = max(maxKeyCount, stackedCount)
	}
	top := roundUp(maxKeyCount)
	chart.MaxLabel = humanize.Comma(int64(top)) + " keys in " + human.FormatDuration(step)
	for i, b := range chart.Bars {
		const minHeight = 0.012
		chart.Bars[i].Height = max(b.Height/top, minHeight)
		chart.Bars[i].Y = 1 - (b.Y-b.Height)/top - chart.Bars[i].Height
	}
}

// addWindows marks the windows of the jobs that have a colour of their own.
func (chart *expiryChart) addWindows(allSeries []expirySeries) {
	for seriesIndex, series := range allSeries[:min(len(allSeries), maxNamedSeries)] {
		row := windowRow{Series: seriesIndex}
		for _, window := range chart.Axis.listWindows(*series.job) {
			row.Windows = append(row.Windows, chart.Axis.newRangeMark(window.From, window.End, "window of "+series.job.Name))
		}
		if len(allSeries) == 1 {
			chart.Windows = row.Windows
		} else if len(row.Windows) > 0 {
			chart.WindowRows = append(chart.WindowRows, row)
		}
	}
}

// roundUp returns the next round number, such as 15,000 or 20,000.
func roundUp(count float64) float64 {
	unit := max(1, math.Pow(10, math.Floor(math.Log10(count)))/2)
	return max(1, math.Ceil(count/unit)*unit)
}
