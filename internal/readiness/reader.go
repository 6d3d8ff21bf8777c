package readiness

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/ratelimit"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// Options select what a report includes.
type Options struct {
	// HistoryLength is the number of runs to include for each job.
	HistoryLength int
	Kinds         runner.Kinds
	// SkipsKeySamples saves the reads of expiry times, for a caller that does not use Job.Readiness.
	SkipsKeySamples bool
	// SkipsIdleLeases saves one read for each job with no recorded run in progress, whose Job.Leader is then empty.
	SkipsIdleLeases bool
}

// Reader reads reports, and caches key samples between them. The zero value is
// usable, and is safe for concurrent use.
type Reader struct {
	mutex        sync.Mutex
	samplesByJob map[string]*cachedSample
	// retainsSamples keeps the samples of the jobs that a report does not select.
	retainsSamples bool
}

// snapshot is the shared state in Redis at one time.
type snapshot struct {
	controls        state.Controls
	records         *state.RecordMirror
	proofs          *state.ProofMirror
	queryChecks     state.QueryCheckMirror
	isHotSetMissing map[string]bool
	verifications   map[string]*state.Verification
	followers       map[string]*state.FollowStatus
	oldFilterKeys   map[string][]string
	daemons         []state.Daemon
	leaders         map[string]string
	progress        map[string]ratelimit.Status
	history         map[string][]state.Run
}

// ReadReport returns the state and the readiness of selectedJobs.
func (reader *Reader) ReadReport(ctx context.Context, r *runner.Runner, selectedJobs []*jobs.Job, options Options) (Report, error) {
	monitor := NewMonitor(r)
	if _, err := monitor.Sync(ctx); err != nil {
		return Report{}, err
	}
	return reader.buildReport(ctx, monitor, selectedJobs, options)
}

func (reader *Reader) buildReport(ctx context.Context, monitor *Monitor, selectedJobs []*jobs.Job, options Options) (Report, error) {
	verifications, err := monitor.verifications.ReadAll(ctx)
	if err != nil {
		return Report{}, err
	}
	return reader.assessJobs(ctx, monitor, verifications, selectedJobs, options)
}

// assessJobs is buildReport for a caller that has read the verifications.
func (reader *Reader) assessJobs(ctx context.Context, monitor *Monitor, verifications map[string]*state.Verification, selectedJobs []*jobs.Job, options Options) (Report, error) {
	r := monitor.runner
	stored, err := readSnapshot(ctx, monitor, selectedJobs, options)
	if err != nil {
		return Report{}, err
	}
	stored.verifications = verifications
	inputs := make([]Input, len(selectedJobs))
	filters, filterWarnings := make([]*jobs.FilterStats, len(selectedJobs)), make([]string, len(selectedJobs))
	var reads errgroup.Group
	reads.SetLimit(maxConcurrentReads)
	for i, job := range selectedJobs {
		inputs[i] = stored.buildInput(r, job)
		inputs[i].definition = monitor.getDefinition(job)
		if kind, isService := options.Kinds.GetKind(job).(runner.ServiceKind); isService {
			reads.Go(func() error {
				readServiceStatus(ctx, r, kind, &inputs[i])
				return nil
			})
		}
		if kind, isFilter := options.Kinds.GetKind(job).(runner.FilterKind); isFilter {
			reads.Go(func() error {
				filters[i], filterWarnings[i] = probeFilter(ctx, r, kind, &inputs[i])
				return nil
			})
		}
	}
	_ = reads.Wait() // each probe reports its own error
	if !options.SkipsKeySamples {
		reader.fillSamples(ctx, r.Cache, inputs)
	}

	report := Report{Now: time.Now().UTC(), Location: r.GetConfig().Location, Daemons: stored.daemons, Jobs: make([]Job, len(inputs))}
	for i, in := range inputs {
		in.Now = report.Now
		report.Jobs[i] = stored.describeJob(in, filters[i], filterWarnings[i])
		report.Jobs[i].Follow = report.Jobs[i].Readiness.Follow
	}
	report.OrphanedPreloads = DeleteServedPreloads(ListOrphanedPreloads(r.GetConfig(), stored.controls, report.Now), stored.daemons)
	return report, nil
}

func probeFilter(ctx context.Context, r *runner.Runner, kind runner.FilterKind, in *Input) (filter *jobs.FilterStats, warning string) {
	health, err := kind.Probe(ctx, r.Cache, in.Job)
	if err != nil {
		in.HasReadError = true
		return nil, "read the filter: " + DescribeError(err.Error()) + "; `preheat verify` prints the error"
	}
	// A filter over its capacity has no false negatives, and a catch-up is the normal last phase of a run.
	if health.RunCause == schedule.Heal || health.RunCause == schedule.CatchUp && !in.IsRunning {
		in.FilterDefect = cmp.Or(health.RebuildReason, "the filter must be rebuilt")
	}
	if in.IsCatchUpDeferred = health.DeferredCatchUp != ""; in.IsCatchUpDeferred {
		warning = "the filter may be missing the IDs of transactions that were open at its swap; a daemon adds them when those end"
	}
	return health.Filter, warning
}

// readSnapshot takes a number of round trips that is independent of the number of selectedJobs.
func readSnapshot(ctx context.Context, monitor *Monitor, selectedJobs []*jobs.Job, options Options) (s snapshot, err error) {
	r := monitor.runner
	s = snapshot{controls: monitor.controls, records: monitor.records, proofs: monitor.proofs, queryChecks: monitor.queryChecks}
	if s.daemons, err = r.Store.ListDaemons(ctx); err != nil {
		return s, err
	}
	s.isHotSetMissing = map[string]bool{}
	for _, job := range selectedJobs {
		if job.HasParamFrom(jobs.HotKeys) {
			hotSet, err := r.Store.ReadHotSet(ctx, state.LearnedHotSet, job.Name)
			if err != nil {
				return s, err
			}
			s.isHotSetMissing[job.Name] = len(hotSet.IDs) == 0
		}
	}
	for _, kind := range options.Kinds {
		if filterKind, isFilter := kind.(runner.FilterKind); isFilter {
			if s.oldFilterKeys, err = filterKind.ListOldFilterKeys(ctx, r.Cache, addBloomJobs(selectedJobs, r.GetConfig())); err != nil {
				return s, err
			}
		}
	}
	if s.followers, err = r.Store.ReadFollowStatuses(ctx, selectedJobs...); err != nil {
		return s, err
	}
	var jobNames, leaseNames []string
	var activeRuns []state.Run
	for _, job := range selectedJobs {
		jobNames = append(jobNames, job.Name)
		record, _ := s.records.Get(job.Name)
		if record.Running != nil {
			activeRuns = append(activeRuns, *record.Running)
		}
		if record.Running != nil || !options.SkipsIdleLeases {
			leaseNames = append(leaseNames, job.Name)
		}
	}
	if s.leaders, err = r.NewLocker().ReadHolders(ctx, leaseNames); err != nil {
		return s, err
	}
	if s.progress, err = r.Store.ReadProgress(ctx, activeRuns); err != nil || options.HistoryLength == 0 {
		return s, err
	}
	s.history, err = r.Store.ReadHistory(ctx, options.HistoryLength, jobNames...)
	return s, err
}

// addBloomJobs returns selectedJobs with all bloom jobs of config, whose current filters are no job's old ones.
func addBloomJobs(selectedJobs []*jobs.Job, config *jobs.Config) []*jobs.Job {
	result := slices.DeleteFunc(slices.Clone(selectedJobs), func(job *jobs.Job) bool { return job.Bloom != nil })
	for _, job := range config.Jobs {
		if job.Bloom != nil {
			result = append(result, job)
		}
	}
	return result
}

func (s snapshot) buildInput(r *runner.Runner, job *jobs.Job) Input {
	record, err := s.records.Get(job.Name)
	in := Input{
		StoredJobState: runner.NewStoredJobState(job, record, s.controls, s.proofs),
		IsRunning:      record.Running != nil && s.leaders[job.Name] != "", HasDaemon: len(s.daemons) > 0,
		Verification: s.verifications[job.Name], Follow: s.followers[job.Name], HasReadError: err != nil,
		IsHotSetMissing: s.isHotSetMissing[job.Name], QueryCheck: s.queryChecks.GetCheck(job.Name),
	}
	if job.Shape() != nil || job.Request != nil {
		in.Windows = r.ListWindows(job, s.controls)
	}
	return in
}
