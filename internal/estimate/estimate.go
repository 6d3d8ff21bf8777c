package estimate

import (
	"context"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load"
	"github.com/preheat/preheat/internal/load/expiry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

// The approximate server time per key, element and byte.
const (
	keyTime     = 1500 * time.Nanosecond
	elementTime = 500 * time.Nanosecond
	byteTime    = time.Nanosecond
	// sequentialRoundTrips is the approximate number of round trips that a run cannot overlap.
	sequentialRoundTrips = 12
)

// EstimateRun reads all rows, at the job's rate, and estimates a run's memory and duration. It writes nothing.
func (Previewer) EstimateRun(ctx context.Context, env *runner.Env) (runner.Estimate, error) {
	l, err := load.Open(ctx, env)
	if err != nil {
		return runner.Estimate{}, err
	}
	defer l.Close()
	estimator := l.Target.NewMemoryEstimator()
	var writeTime time.Duration
	var keyCounts [cache.RoleCount]int64
	result, err := l.SimulateRun(ctx, false, func(entry *cache.Entry) {
		estimator.AddEntry(entry)
		keyCounts[entry.Role]++
		writeTime += keyTime + time.Duration(entry.Value.Count)*elementTime + time.Duration(len(entry.Value.Data))*byteTime
	})
	readTime := time.Since(l.StartedAt)

	// Single-row keys are written during the read, and multi-row keys after it.
	total := max(readTime, writeTime/time.Duration(len(l.Target.Info)))
	if l.IsGrouped() {
		total = readTime + writeTime
	}
	if env.Job.IsSettlingEnabled() {
		total += readTime
	}
	return runner.Estimate{
		Rows:         result.RowCount,
		ReadPath:     l.DescribeStrategy(),
		Keys:         keyCounts[cache.Main] + keyCounts[cache.Backup] + keyCounts[cache.Marker],
		Bytes:        estimator.GetTotalBytes(),
		Seconds:      (total + sequentialRoundTrips*l.Target.GetRoundTripTime()).Seconds(),
		PeakExpiries: estimatePeakExpiries(env.Job, keyCounts),
	}, err
}

// estimatePeakExpiries returns the maximum over the roles, since their expiry ranges seldom overlap.
func estimatePeakExpiries(job *jobs.Job, keyCounts [cache.RoleCount]int64) (peak int64) {
	for role, lifetime := range load.GetLifetimes(job) {
		if lifetime != nil {
			peak = max(peak, expiry.EstimatePeak(keyCounts[role], lifetime.Jitter))
		}
	}
	return peak
}
