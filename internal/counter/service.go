package counter

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/lock"
)

const (
	// pollInterval is how often a daemon looks for a changed jobs file, and for a free lease.
	pollInterval = 200 * time.Millisecond
	// maxRetryInterval bounds the wait after a pass that failed or was skipped.
	maxRetryInterval = time.Second
	// shutdownTimeout bounds the last pass of a daemon that stops.
	shutdownTimeout = 3 * time.Second
)

// Service is the daemon's service that writes every counter job back.
type Service struct{}

// jobSettings is what a job's worker depends on.
type jobSettings struct {
	digest   string
	counter  jobs.Counter
	database jobs.Postgres
}

type worker struct {
	settings jobSettings
	cancel   context.CancelFunc
}

// Serve implements runner.Service.
func (Service) Serve(ctx context.Context, r *runner.Runner) {
	var running sync.WaitGroup
	defer running.Wait()
	var workers map[string]worker
	for config := (*jobs.Config)(nil); ctx.Err() == nil; _ = retry.WaitForTick(ctx, pollInterval) {
		if config == r.GetConfig() {
			continue
		}
		outdatedWorkers := workers
		config, workers = r.GetConfig(), map[string]worker{}
		for _, job := range config.Jobs {
			if job.Counter == nil {
				continue
			}
			settings := jobSettings{job.Digest(), *job.Counter, config.Databases[job.Database]}
			if w, exists := outdatedWorkers[job.Name]; exists && reflect.DeepEqual(w.settings, settings) {
				workers[job.Name] = w
				delete(outdatedWorkers, job.Name)
				continue
			}
			jobCtx, cancel := context.WithCancel(ctx)
			workers[job.Name] = worker{settings, cancel}
			running.Go(func() { serveJob(jobCtx, r, job, settings.database) })
		}
		for _, w := range outdatedWorkers {
			w.cancel()
		}
	}
}

// buildLeaseName starts with a character that no job's name can. The job's own lease stays free for `run`.
func buildLeaseName(job *jobs.Job) string { return "-counter:" + buildLogID(job.Counter) }

func serveJob(ctx context.Context, r *runner.Runner, job *jobs.Job, database jobs.Postgres) {
	for ; ctx.Err() == nil; _ = retry.Sleep(ctx, pollInterval) {
		// The daemon reports a Redis that cannot be reached.
		if lease, err := r.NewLocker().Acquire(ctx, buildLeaseName(job), r.Name); err == nil {
			l := &leader{runner: r, job: job, database: database, log: r.Log.With("job", job.Name)}
			l.runPasses(ctx, lease)
			lease.Release()
		}
	}
}

// leader runs a job's passes while it holds the lease.
type leader struct {
	runner   *runner.Runner
	job      *jobs.Job
	database jobs.Postgres
	log      *slog.Logger
	// writer is nil before the first pass, and after an error of PostgreSQL. state is the latest writer's.
	writer *writer
	state  *logState
	status storedStatus
}

func (l *leader) runPasses(ctx context.Context, lease *lock.Lease) {
	l.log.Info("writing counters back")
	defer l.closeWriter()
	// The passes outlive ctx, so that a daemon that stops writes back the last changes.
	passCtx, cancel := context.WithCancel(lease.Context())
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(shutdownTimeout, cancel) })()
	l.status, _ = readStatus(passCtx, l.runner.Cache, l.job) // the first successful pass replaces it
	l.status.Error = ""
	for lease.Err() == nil && passCtx.Err() == nil {
		started, isLastPass, interval := time.Now(), ctx.Err() != nil, l.job.Counter.Interval
		if !l.runPass(passCtx) {
			interval = min(interval, maxRetryInterval)
		}
		if isLastPass {
			return
		}
		select {
		case <-time.After(time.Until(started.Add(interval))):
		case <-ctx.Done():
		case <-passCtx.Done():
		}
	}
}

func (l *leader) closeWriter() {
	if l.writer != nil {
		l.writer.db.Close()
		l.writer = nil
	}
}

// runPass reports whether a pass ran and succeeded.
func (l *leader) runPass(ctx context.Context) bool {
	if isAllowed, err := l.isPassAllowed(ctx); !isAllowed || err != nil {
		return false
	}
	result, err := l.runWriter(ctx)
	if errors.Is(err, errSuperseded) {
		l.closeWriter()
		return false
	}
	if err != nil {
		l.closeWriter()
	}
	if ctx.Err() != nil {
		return false
	}
	next := l.status
	if err == nil {
		next = buildStatus(l.state, result)
	} else if l.state != nil {
		next.Backlog = countChangedKeys(ctx, newKeyspace(l.runner.Cache, l.job), l.state)
	}
	if err = cmp.Or(err, result.redisErr, result.refusal); err != nil {
		next.Error = err.Error()
	}
	l.logChanges(next, result)
	l.status = next
	_ = writeStatus(ctx, l.runner.Cache, l.job, next) // a status that is not renewed becomes not ready
	return err == nil
}

// isPassAllowed is false while the job is paused, or a run has its lease.
func (l *leader) isPassAllowed(ctx context.Context) (bool, error) {
	controls, err := l.runner.Store.ReadControls(ctx)
	if _, isPaused := controls.GetPause(l.job.Name); isPaused || err != nil {
		return false, err
	}
	holders, err := l.runner.NewLocker().ReadHolders(ctx, []string{l.job.Name})
	return len(holders) == 0, err
}

func (l *leader) runWriter(ctx context.Context) (result passResult, err error) {
	defer recovery.CapturePanic(&err)
	if l.writer == nil {
		if l.writer, err = openWriter(ctx, l.database, l.runner.Cache, l.job, false); err != nil {
			return result, err
		}
		l.state = l.writer.state
	}
	return l.writer.runPass(ctx, false)
}

func (l *leader) logChanges(next storedStatus, result passResult) {
	if next.Error != "" && next.Error != l.status.Error {
		l.log.Error("write-back failed", "error", next.Error)
	}
	if result.hasLoss {
		l.log.Warn(describeLoss(l.state.LastLoss, l.job))
	}
	for _, description := range result.changeReports {
		l.log.Warn(description)
	}
	if next.LostKeyCount > l.status.LostKeyCount {
		l.log.Error(describeStop(next.LostKeyCount, l.job), "keys", next.LostKeys)
	}
	for _, name := range slices.Sorted(maps.Keys(next.BlockedRows)) {
		if reason := next.BlockedRows[name]; reason != l.status.BlockedRows[name] {
			l.log.Warn("a counter is not written back", "key", name, "reason", reason)
		}
	}
}

// countChangedKeys measures the backlog without PostgreSQL.
func countChangedKeys(ctx context.Context, k *keyspace, state *logState) (changedKeyCount int64) {
	keys := make([]*counterKey, 0, len(state.keys))
	for name, recorded := range state.keys {
		keys = append(keys, new(k.newKey(name, nil, recorded)))
	}
	k.readValuesInChunks(ctx, keys)
	for _, key := range keys {
		if key.hasUnwrittenChange() {
			changedKeyCount++
		}
	}
	return changedKeyCount
}
