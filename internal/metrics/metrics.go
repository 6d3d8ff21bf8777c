// Package metrics holds the daemon's Prometheus metrics.
//
// Counters count what this replica did, so sum them over replicas. Gauges show
// the shared state, the same on each replica, so take their maximum. The label
// is job_name because Prometheus keeps job for the scrape target.
package metrics

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
)

const jobLabel = "job_name"

// Metrics are those of one daemon.
type Metrics struct {
	registry *prometheus.Registry
	// contentRegistry has the gauges that are only true while Redis can be read.
	contentRegistry *prometheus.Registry
	names           []string
	perJob          []*prometheus.MetricVec

	runs, topUps, missed, leasesLost, dropped, written, heals *prometheus.CounterVec
	duration                                                  *prometheus.HistogramVec
	startDelay                                                prometheus.Histogram

	info, running, paused, failures, keys, lastSuccess, lastDuration, nextRun *prometheus.GaugeVec
	windowStart, windowLead, coverage, wrong, verified                        *prometheus.GaugeVec
	filterItems, filterCapacity, filterBytes, filterFill, filterErrorRate     *prometheus.GaugeVec
	switchTime, switchDelay, ready, reloadOK, queued                          *prometheus.GaugeVec
}

// New returns the metrics of a daemon that has done nothing yet.
func New() *Metrics {
	m := &Metrics{registry: prometheus.NewRegistry(), contentRegistry: prometheus.NewRegistry(), names: []string{warmName, readinessName, evidenceTimeName, queryFailingName, switchOverdueName}}
	m.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	m.runs = m.addCounter("preheat_runs_total", "Runs by result: ok, failed, timeout, cancelled or lost_lease.", "result")
	m.topUps = m.addCounter("preheat_top_ups_total", "Top-ups of a bloom filter by result.", "result")
	m.missed = m.addCounter("preheat_missed_slots_total", "Scheduled times and windows that passed with no run.")
	m.leasesLost = m.addCounter("preheat_leases_lost_total", "Runs that lost their lease.")
	m.dropped = m.addCounter("preheat_keys_dropped_total", "Keys that settling deleted because their rows changed or left the result.")
	m.written = m.addCounter("preheat_keys_written_total", "Keys that runs changed in Redis.")
	m.heals = m.addCounter("preheat_heals_total", "Runs that followed a loss of the job's keys.")
	m.duration = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: m.registerName("preheat_run_duration_seconds"), Help: "How long runs took.", Buckets: []float64{0.1, 1, 10, 60, 300, 1800},
	}, []string{jobLabel})
	m.perJob = append(m.perJob, m.duration.MetricVec)
	m.startDelay = prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: m.registerName("preheat_start_delay_seconds"), Help: "Time from a scheduled time or a preload's start to the start of its run.",
		Buckets: []float64{0.01, 0.05, 0.25, 1, 5, 30, 300},
	})
	m.registry.MustRegister(m.duration, m.startDelay)

	m.info = m.addGauge("preheat_job_info", "1 for each job, with its kind.", jobLabel, "kind")
	m.running = m.addGauge("preheat_running", "1 while this replica runs the job.", jobLabel)
	m.paused = m.addGauge("preheat_paused", "1 while the job is paused.", jobLabel)
	m.failures = m.addContentGauge("preheat_consecutive_failures", "Failed runs since the last good one.", jobLabel)
	m.keys = m.addContentGauge("preheat_keys", "Keys after the last good run.", jobLabel)
	m.lastSuccess = m.addGauge("preheat_last_success_timestamp_seconds", "When the last good run ended.", jobLabel)
	m.lastDuration = m.addGauge("preheat_last_duration_seconds", "How long the last good run took.", jobLabel)
	m.nextRun = m.addGauge("preheat_next_run_timestamp_seconds",
		"The first slot or preload that no good run has served. It is in the past while the job is overdue.", jobLabel)
	m.windowStart = m.addGauge("preheat_window_start_timestamp_seconds", "When the open or next window starts.", jobLabel)
	m.windowLead = m.addGauge("preheat_window_lead_seconds", "The lead of the open or next window.", jobLabel)
	m.switchTime = m.addGauge("preheat_last_switch_timestamp_seconds", "When the last switch of values was due.", jobLabel)
	m.switchDelay = m.addGauge("preheat_last_switch_delay_seconds", "The time from then until its last key was written.", jobLabel)
	m.coverage = m.addContentGauge("preheat_coverage_ratio", "Ratio of keys that the last repairing verify found present.", jobLabel)
	m.wrong = m.addContentGauge("preheat_verify_wrong_keys", "Keys that the last repairing verify found wrong.", jobLabel)
	m.verified = m.addGauge("preheat_last_verify_timestamp_seconds", "When the last repairing verify ended.", jobLabel)
	m.filterItems = m.addContentGauge("preheat_filter_items", "Items in the bloom filter.", jobLabel)
	m.filterCapacity = m.addContentGauge("preheat_filter_capacity", "Items that the bloom filter is sized for.", jobLabel)
	m.filterBytes = m.addContentGauge("preheat_filter_bytes", "Size of the bloom filter.", jobLabel)
	m.filterFill = m.addContentGauge("preheat_filter_fill_ratio", "Items over capacity.", jobLabel)
	m.filterErrorRate = m.addContentGauge("preheat_filter_error_rate", "Estimated false-positive rate of the bloom filter.", jobLabel)
	m.ready = m.addGauge("preheat_ready", "1 while this replica can read its state in Redis.")
	m.reloadOK = m.addGauge("preheat_config_last_reload_successful", "0 while the file is invalid and the previous jobs keep running.")
	m.queued = m.addGauge("preheat_queued_jobs", "Jobs that wait because max_concurrent are running.")
	m.SetReady(false)
	m.SetReloadOK(true)
	m.SetQueued(0)
	return m
}

func (m *Metrics) registerName(name string) string {
	m.names = append(m.names, name)
	return name
}

func (m *Metrics) addCounter(name, help string, extraLabels ...string) *prometheus.CounterVec {
	vec := prometheus.NewCounterVec(prometheus.CounterOpts{Name: m.registerName(name), Help: help}, append([]string{jobLabel}, extraLabels...))
	m.registry.MustRegister(vec)
	m.perJob = append(m.perJob, vec.MetricVec)
	return vec
}

func (m *Metrics) addGauge(name, help string, labels ...string) *prometheus.GaugeVec {
	vec := registerGauge(m.registry, m.registerName(name), help, labels...)
	m.perJob = append(m.perJob, vec.MetricVec)
	return vec
}

func (m *Metrics) addContentGauge(name, help string, labels ...string) *prometheus.GaugeVec {
	vec := registerGauge(m.contentRegistry, m.registerName(name), help, labels...)
	m.perJob = append(m.perJob, vec.MetricVec)
	return vec
}

// ListNames returns the names of preheat's own metrics. A histogram's series add _bucket, _sum and _count.
func ListNames() []string { return slices.Concat(New().names, followNames, counterNames) }

// counterNames are the gauges in a counter job's runner.ServiceStatus.
var counterNames = []string{
	"preheat_counter_synced_timestamp_seconds", "preheat_counter_backlog", "preheat_counter_lost_keys",
	"preheat_counter_loss_start_timestamp_seconds", "preheat_counter_loss_end_timestamp_seconds",
}

// AddJob starts a job's counters at zero, so that their first increase shows.
func (m *Metrics) AddJob(job, kind string) {
	m.info.WithLabelValues(job, kind).Set(1)
	m.running.WithLabelValues(job)
	for _, result := range []state.Outcome{state.OK, state.Failed, state.TimedOut, state.Cancelled, state.LostLease} {
		m.runs.WithLabelValues(job, string(result))
		if kind == "bloom" {
			m.topUps.WithLabelValues(job, string(result))
		}
	}
	m.duration.WithLabelValues(job)
	for _, counter := range []*prometheus.CounterVec{m.missed, m.leasesLost, m.dropped, m.written, m.heals} {
		counter.WithLabelValues(job)
	}
}

// RemoveJob drops every series of a job.
func (m *Metrics) RemoveJob(job string) {
	for _, vec := range m.perJob {
		vec.DeletePartialMatch(prometheus.Labels{jobLabel: job})
	}
}

// RecordRun counts a run that this replica led.
func (m *Metrics) RecordRun(run state.Run) {
	if run.Outcome == state.LostLease {
		m.leasesLost.WithLabelValues(run.Job).Inc()
	}
	if run.Purpose == state.TopUp {
		m.topUps.WithLabelValues(run.Job, string(run.Outcome)).Inc()
		return
	}
	m.runs.WithLabelValues(run.Job, string(run.Outcome)).Inc()
	m.duration.WithLabelValues(run.Job).Observe(run.Seconds)
	m.dropped.WithLabelValues(run.Job).Add(float64(run.DroppedCount))
	m.written.WithLabelValues(run.Job).Add(float64(run.WrittenCount))
	if run.Cause == schedule.Heal {
		m.heals.WithLabelValues(run.Job).Inc()
	}
}

// RecordStartDelay records the time from when a run was due to its start.
func (m *Metrics) RecordStartDelay(delay time.Duration) { m.startDelay.Observe(delay.Seconds()) }

// RecordMisses counts slots and windows that this replica found missed.
func (m *Metrics) RecordMisses(job string, count int) {
	m.missed.WithLabelValues(job).Add(float64(count))
}

// SetRunning records whether this replica runs the job.
func (m *Metrics) SetRunning(job string, value bool) {
	m.running.WithLabelValues(job).Set(convertBool(value))
}

// SetReady records whether this replica can read its state.
func (m *Metrics) SetReady(value bool) { m.ready.WithLabelValues().Set(convertBool(value)) }

// SetReloadOK records whether the file was valid when it was last read.
func (m *Metrics) SetReloadOK(value bool) { m.reloadOK.WithLabelValues().Set(convertBool(value)) }

// SetQueued records how many jobs wait for a max_concurrent permit.
func (m *Metrics) SetQueued(count int) { m.queued.WithLabelValues().Set(float64(count)) }
