package daemon

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
)

// pollInterval is how often Redis is polled for changes, such as a flush, a pause or a released permit.
const pollInterval = 250 * time.Millisecond

// scheduler is the daemon's main loop. Only that goroutine touches its fields.
type scheduler struct {
	*Daemon
	connection
	// entries are in the file's order.
	entries []*jobEntry
	byName  map[string]*jobEntry
	// activeAttempts holds the attempts in progress, by job name.
	activeAttempts map[string]*attempt
	endedAttempts  chan *attempt
	probes         chan map[string]*runner.FilterHealth

	// A full pass examines all entries, at nextPassAt. The steps between two passes, one
	// for each run that ends, examine only staleEntries, so that n runs cost O(n).
	nextPassAt   time.Time
	staleEntries []*jobEntry
	queue        runQueue

	reloadError   string
	lastHeartbeat heartbeat
	orphanLog     orphanedPreloadLog
}

// connection is the scheduler's state that belongs to one set of Redis settings.
type connection struct {
	jobRunner *runner.Runner
	records   *state.RecordMirror
	proofs    *state.ProofMirror
	controls  state.Controls
	// hasReportedRestartCheck is true once the log says that the cache has no run_id.
	hasReportedRestartCheck bool
	// stopWorkers cancels the goroutines that use the connection, and waits for them.
	stopWorkers func()
}

func newScheduler(d *Daemon) *scheduler {
	return &scheduler{Daemon: d, activeAttempts: map[string]*attempt{}, endedAttempts: make(chan *attempt), probes: make(chan map[string]*runner.FilterHealth)}
}

func (s *scheduler) runLoop(ctx context.Context, reloads <-chan reloadResult) {
	s.attachRunner(ctx, s.runner.Load())
	s.replaceJobs(s.jobRunner.GetConfig())
	for ctx.Err() == nil {
		select {
		case <-time.After(s.runStep(ctx)):
		case a := <-s.endedAttempts:
			s.finishAttempt(a)
		case healths := <-s.probes:
			s.updateFilterHealth(healths)
			s.nextPassAt = time.Time{}
		case next := <-reloads:
			s.applyReload(ctx, next)
			s.nextPassAt = time.Time{}
		case <-ctx.Done():
		}
	}
	s.unreadyReason.Store(new("stopping"))
	s.detachRunner(ctx, context.Cause(ctx))
}

func (s *scheduler) attachRunner(ctx context.Context, r *runner.Runner) {
	ctx, cancel := context.WithCancel(ctx)
	var workers sync.WaitGroup
	for _, service := range s.services {
		workers.Go(func() { service.Serve(ctx, r) })
	}
	workers.Go(func() { s.probeFilters(ctx, r) })
	workers.Go(func() { s.probeKeyLists(ctx, r) })
	s.connection = connection{jobRunner: r, records: r.Store.NewRecordMirror(), proofs: r.Store.NewProofMirror(), stopWorkers: func() {
		cancel()
		workers.Wait()
	}}
	s.runner.Store(r)
}

// detachRunner stops all runs, each of which releases its lease.
func (s *scheduler) detachRunner(ctx context.Context, cause error) {
	for _, a := range s.activeAttempts {
		a.stop(cause)
	}
	for len(s.activeAttempts) > 0 {
		s.finishAttempt(<-s.endedAttempts)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = s.jobRunner.Store.DeleteHeartbeat(ctx, s.jobRunner.Name) // the heartbeat expires anyway
	s.stopWorkers()
}

// runStep starts what is due, and returns the delay until the next step.
func (s *scheduler) runStep(ctx context.Context) time.Duration {
	err := s.syncState(ctx)
	now := time.Now()
	isFullPass := err != nil || !now.Before(s.nextPassAt) || s.reviewStaleEntries(ctx, now)
	if isFullPass {
		s.nextPassAt = now.Add(retry.GetTickDelay(now, pollInterval))
	}
	if err == nil {
		if isFullPass {
			s.orphanLog.logNewOrphans(ctx, s.jobRunner, s.controls)
			s.reviewAllEntries(ctx, now)
		}
		err = s.dispatchRuns(ctx)
	}
	if ctx.Err() != nil {
		return 0
	}
	if isFullPass && err == nil {
		s.reportQueue()
	}
	if isFullPass {
		err = cmp.Or(err, s.sendHeartbeat(ctx))
	}
	if err != nil {
		s.reloadClusterState(ctx)
	}
	s.setHealth(err)
	return time.Until(s.nextPassAt)
}

func (s *scheduler) markStale(e *jobEntry) {
	if !e.isStale {
		e.isStale, s.staleEntries = true, append(s.staleEntries, e)
	}
}

// reviewStaleEntries reports whether one of them is now due and missing from the queue.
func (s *scheduler) reviewStaleEntries(ctx context.Context, now time.Time) (isQueueStale bool) {
	for _, e := range s.staleEntries {
		s.reviewJob(ctx, e, now)
		s.nextPassAt = schedule.MinTime(s.nextPassAt, e.reviewAt)
		isQueueStale = isQueueStale || !e.isQueued && (s.isRunDue(e, now) || s.isTopUpDue(e, now))
	}
	s.staleEntries = nil
	return isQueueStale
}

func (s *scheduler) reviewAllEntries(ctx context.Context, now time.Time) {
	for _, e := range s.entries {
		if e.isStale || !e.reviewAt.IsZero() && !now.Before(e.reviewAt) {
			s.reviewJob(ctx, e, now)
		}
		s.nextPassAt = schedule.MinTime(s.nextPassAt, e.reviewAt)
	}
	s.staleEntries = nil
	s.rebuildQueue(now)
}

// syncState reads the changes from Redis, and marks the affected jobs as stale. Its cost is independent of the job count.
func (s *scheduler) syncState(ctx context.Context) error {
	controls, err := s.jobRunner.Store.ReadControls(ctx)
	if controls.Revision != s.controls.Revision {
		s.logCommands(controls)
		s.controls, s.nextPassAt = controls, time.Time{}
		for _, e := range s.entries {
			e.isStale = true
		}
	}
	if err != nil {
		return err
	}
	if err := s.jobRunner.CheckServers(ctx); err != nil {
		return err
	}
	for _, mirror := range []func(context.Context) ([]string, error){s.records.Sync, s.proofs.Sync} {
		changed, err := mirror(ctx)
		for _, job := range changed {
			if e := s.byName[job]; e != nil {
				s.markStale(e)
			}
		}
		if err != nil {
			return err
		}
	}
	if s.proofs.IsRestartCheckOff() && !s.hasReportedRestartCheck {
		s.hasReportedRestartCheck = true
		s.log.Warn("restart detection is off", "detail", "INFO server has no run_id; run the jobs after Redis restarts from a snapshot or fails over")
	}
	return nil
}

// logCommands logs the commands that were given since this replica started, and that it has not yet read.
func (s *scheduler) logCommands(controls state.Controls) {
	for _, command := range controls.ListCommandsSince(s.controls) {
		if s.controls.Revision > 0 || command.At.After(s.started) {
			s.log.Info("command", "job", command.Job, "operation", command.Operation, "detail", command.Detail, "by", command.By)
		}
	}
}

// reloadClusterState makes Cluster clients discover new masters. Otherwise go-redis keeps dialling a failed one.
func (s *scheduler) reloadClusterState(ctx context.Context) {
	for _, client := range s.jobRunner.ListClients() {
		if cluster, isCluster := client.UniversalClient.(*redis.ClusterClient); isCluster {
			cluster.ReloadState(ctx)
		}
	}
}

// newStopError returns the cause with which the daemon cancels a run.
func newStopError(cause string) error {
	return fmt.Errorf("stopped because %s: %w", cause, context.Canceled)
}
