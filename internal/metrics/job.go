package metrics

import (
	"cmp"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// Job is the shared state of one job. A zero or nil field has no series.
type Job struct {
	Record  state.Record
	Paused  bool
	NextRun time.Time
	// Window is the open or next one.
	Window schedule.Window
	Filter *jobs.FilterStats
}

// SetJob sets a job's gauges.
func (m *Metrics) SetJob(name string, job Job) {
	set := func(vec *prometheus.GaugeVec, isKnown bool, value float64) {
		if isKnown {
			vec.WithLabelValues(name).Set(value)
		} else {
			vec.DeleteLabelValues(name)
		}
	}
	set(m.paused, true, convertBool(job.Paused))
	set(m.failures, true, float64(job.Record.Failures))
	set(m.nextRun, !job.NextRun.IsZero(), convertToUnixSeconds(job.NextRun))

	isKnown := !job.Window.Start.IsZero()
	set(m.windowStart, isKnown, convertToUnixSeconds(job.Window.Start))
	set(m.windowLead, isKnown, job.Window.Start.Sub(job.Window.From).Seconds())

	lastSuccess, isKnown := cmp.Or(job.Record.LastSuccess, &state.SuccessfulLoad{}), job.Record.LastSuccess != nil
	set(m.keys, isKnown, float64(lastSuccess.Keys))
	set(m.lastSuccess, isKnown, convertToUnixSeconds(lastSuccess.Ended))
	set(m.lastDuration, isKnown, lastSuccess.GetDuration().Seconds())

	lastSwitch, isKnown := cmp.Or(job.Record.LastSwitch, &state.Switch{}), job.Record.LastSwitch != nil
	set(m.switchTime, isKnown, convertToUnixSeconds(lastSwitch.Moment))
	set(m.switchDelay, isKnown, lastSwitch.GetDelay().Seconds())

	coverage, isKnown := cmp.Or(job.Record.Coverage, &state.Coverage{}), job.Record.Coverage != nil
	set(m.coverage, isKnown, coverage.Ratio)
	set(m.wrong, isKnown, float64(coverage.Wrong))
	set(m.verified, isKnown, convertToUnixSeconds(coverage.At))

	filter, isKnown := cmp.Or(job.Filter, &jobs.FilterStats{}), job.Filter != nil
	set(m.filterItems, isKnown, float64(filter.Items))
	set(m.filterCapacity, isKnown, float64(filter.Capacity))
	set(m.filterBytes, isKnown, float64(filter.Bytes))
	set(m.filterFill, isKnown, filter.Fill)
	set(m.filterErrorRate, isKnown, filter.ErrorRate)
}

func convertBool(value bool) float64 {
	if value {
		return 1
	}
	return 0
}

func convertToUnixSeconds(t time.Time) float64 { return float64(t.UnixMilli()) / 1000 }
