package readiness

import (
	"context"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// Keys can expire or be deleted with no change of the stored state, so an unchanged job is assessed
// again after reviewIntervalPerJob times the file's job count, and after maxReviewInterval at the latest.
const (
	reviewIntervalPerJob = time.Millisecond
	maxReviewInterval    = 10 * time.Second
)

// ReportUpdater keeps a report of all jobs current, and assesses only the jobs whose
// readiness may have changed since its last call. It is not safe for concurrent use.
type ReportUpdater struct {
	monitor *Monitor
	options Options

	// config is nil if lastJobs cannot be reused.
	config           *jobs.Config
	controlsRevision int
	verifications    map[string]*state.Verification
	// lastJobs and assessedAt are in the order of config.Jobs.
	lastJobs   []Job
	assessedAt []time.Time
}

// NewReportUpdater returns an updater that has read nothing yet.
func NewReportUpdater(r *runner.Runner, kinds runner.Kinds) *ReportUpdater {
	u := &ReportUpdater{monitor: NewMonitor(r), options: Options{Kinds: kinds, SkipsIdleLeases: true}}
	u.monitor.reader.retainsSamples = true
	return u
}

// ReadReport returns a report that later calls do not modify.
func (u *ReportUpdater) ReadReport(ctx context.Context) (Report, error) {
	config, lastConfig := u.monitor.runner.GetConfig(), u.config
	u.config = nil // after an error, the changes that Sync has consumed are unknown
	changedJobs, err := u.monitor.Sync(ctx)
	if err != nil {
		return Report{}, err
	}
	verifications, err := u.monitor.verifications.ReadAll(ctx)
	if err != nil {
		return Report{}, err
	}
	if config != u.monitor.config {
		u.monitor.reader.samplesByJob = nil // it may have removed jobs
	}
	if config != lastConfig || u.monitor.controls.Revision != u.controlsRevision {
		u.lastJobs, u.assessedAt = make([]Job, len(config.Jobs)), make([]time.Time, len(config.Jobs))
	}
	isChanged := make(map[string]bool, len(changedJobs))
	for _, jobName := range changedJobs {
		isChanged[jobName] = true
	}
	now, reviewInterval := time.Now(), min(time.Duration(len(config.Jobs))*reviewIntervalPerJob, maxReviewInterval)
	var selectedJobs []*jobs.Job
	var selectedIndexes []int
	for i, job := range config.Jobs {
		if isChanged[job.Name] || now.Sub(u.assessedAt[i]) >= reviewInterval || u.lastJobs[i].isVolatile(u.assessedAt[i], now) ||
			!isSameVerification(verifications[job.Name], u.verifications[job.Name]) {
			selectedJobs, selectedIndexes = append(selectedJobs, job), append(selectedIndexes, i)
		}
	}
	report, err := u.monitor.reader.assessJobs(ctx, u.monitor, verifications, selectedJobs, u.options)
	if err != nil {
		return Report{}, err
	}
	if len(selectedJobs) > 0 {
		u.lastJobs = slices.Clone(u.lastJobs)
	}
	for i, index := range selectedIndexes {
		u.lastJobs[index], u.assessedAt[index] = report.Jobs[i], now
	}
	u.config, u.controlsRevision, u.verifications, report.Jobs = config, u.monitor.controls.Revision, verifications, u.lastJobs
	return report, nil
}

// isVolatile reports whether j, as of assessedAt, can be outdated at now although its stored state is unchanged.
func (j *Job) isVolatile(assessedAt, now time.Time) bool {
	hasPassed := func(t time.Time) bool { return t.After(assessedAt) && !t.After(now) }
	return j.Running != nil || j.State == Waiting || j.Service != nil || j.Follow != nil || j.Definition.Bloom != nil ||
		j.Definition.HasParamFrom(jobs.EffectiveTime) || hasPassed(j.NextRun) ||
		slices.ContainsFunc(j.Windows, func(window JobWindow) bool { return hasPassed(window.Start) || hasPassed(window.End) })
}

func isSameVerification(a, b *state.Verification) bool {
	return a == b || a != nil && b != nil && a.Ended.Equal(b.Ended)
}
