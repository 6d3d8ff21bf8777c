package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/lock"
)

// minCorrectionPermits lets jobs that switch together be corrected together under a low max_concurrent. There is
// still a limit, or hundreds of such jobs would use up the database's connections at the start of a sale.
const minCorrectionPermits = 8

// permitClasses are in the order in which their runs start.
var permitClasses = []state.PermitClass{state.CorrectionPermit, state.UrgentPermit, state.RegularPermit}

func getPermitClass(decision schedule.Decision) state.PermitClass {
	switch {
	case decision.IsCorrection:
		return state.CorrectionPermit
	case decision.IsUrgent:
		return state.UrgentPermit
	}
	return state.RegularPermit
}

func (s *scheduler) newSemaphore(class state.PermitClass) state.Semaphore {
	cfg := s.jobRunner.GetConfig()
	semaphore := state.Semaphore{Store: s.jobRunner.Store, Owner: s.jobRunner.Name, Max: cfg.MaxConcurrent, TTL: cfg.Lease, Class: class}
	if class == state.CorrectionPermit {
		semaphore.Max = max(semaphore.Max, minCorrectionPermits)
	}
	return semaphore
}

// runQueue holds the jobs that could start at the last full pass, in the order in which they should.
type runQueue struct {
	runsByClass map[state.PermitClass][]*jobEntry
	topUps      []*jobEntry
}

func (s *scheduler) isRunDue(e *jobEntry, now time.Time) bool {
	return e.decision.Run.Cause != "" && e.decision.WaitReason == "" && !now.Before(e.retryAt) && s.activeAttempts[e.job.Name] == nil
}

func (s *scheduler) isTopUpDue(e *jobEntry, now time.Time) bool {
	return e.decision.TopUp.Cause != "" && !now.Before(e.retryAt) && s.activeAttempts[e.job.Name] == nil
}

func (s *scheduler) rebuildQueue(now time.Time) {
	s.queue = runQueue{runsByClass: map[state.PermitClass][]*jobEntry{}}
	for _, e := range s.entries {
		isRunDue, isTopUpDue := s.isRunDue(e, now), s.isTopUpDue(e, now)
		e.isQueued = isRunDue || isTopUpDue
		if isRunDue {
			class := getPermitClass(e.decision)
			s.queue.runsByClass[class] = append(s.queue.runsByClass[class], e)
		}
		if isTopUpDue {
			s.queue.topUps = append(s.queue.topUps, e)
		}
	}
	for _, entries := range s.queue.runsByClass {
		slices.SortStableFunc(entries, comparePriority)
	}
}

// dispatchRuns starts queued jobs, in order, while permits are available.
func (s *scheduler) dispatchRuns(ctx context.Context) (err error) {
	for _, class := range permitClasses {
		if entries := s.queue.runsByClass[class]; len(entries) > 0 {
			if s.queue.runsByClass[class], err = s.startRuns(ctx, entries, s.newSemaphore(class)); err != nil {
				return err
			}
		}
	}
	// A top-up is short, and the filter rejects new IDs until it runs, so it does not queue behind loads.
	for ; len(s.queue.topUps) > 0 && s.countAttempts(false) < s.jobRunner.GetConfig().MaxConcurrent; s.queue.topUps = s.queue.topUps[1:] {
		e := s.queue.topUps[0]
		if e.isQueued = false; s.isTopUpDue(e, time.Now()) {
			s.startAttempt(ctx, e, e.decision.TopUp, state.PermitStatus{})
		}
	}
	return nil
}

// startRuns starts the jobs at the head of queue, and returns those that got no permit.
func (s *scheduler) startRuns(ctx context.Context, queue []*jobEntry, semaphore state.Semaphore) ([]*jobEntry, error) {
	for ; len(queue) > 0 && (semaphore.Class != state.RegularPermit || s.countAttempts(true) < semaphore.Max); queue = queue[1:] {
		e, now := queue[0], time.Now()
		if s.isRunDue(e, now) {
			permit, err := semaphore.Acquire(ctx, e.job.Name)
			switch {
			case err != nil || permit.Owner == "":
				return queue, err
			case permit.Owner == semaphore.Owner:
				s.startAttempt(ctx, e, e.decision.Run, permit)
			default:
				e.blockedReason, e.retryAt = "lease held by "+permit.Owner, now.Add(pollInterval/2)
			}
		}
		e.isQueued = false
	}
	return queue, nil
}

// reportQueue sets the wait reason of the jobs that got no permit, and publishes their count.
func (s *scheduler) reportQueue() {
	queuedCount, reason := 0, fmt.Sprintf("queued: max_concurrent is %d", s.jobRunner.GetConfig().MaxConcurrent)
	for _, entries := range s.queue.runsByClass {
		for _, e := range entries {
			if e.blockedReason = reason; !e.isRunning {
				queuedCount++
			}
		}
	}
	s.metrics.SetQueued(queuedCount)
}

// countAttempts counts the active attempts whose needsPermit equals hasPermit.
func (s *scheduler) countAttempts(hasPermit bool) (attemptCount int) {
	for _, a := range s.activeAttempts {
		if a.needsPermit() == hasPermit {
			attemptCount++
		}
	}
	return attemptCount
}

// comparePriority orders by descending priority, then by the oldest last slot.
func comparePriority(a, b *jobEntry) int {
	return cmp.Or(cmp.Compare(b.job.Priority, a.job.Priority), a.lastCheckpoint.Counted.Compare(b.lastCheckpoint.Counted))
}

// finishAttempt applies the results of an ended attempt to its job's entry.
func (s *scheduler) finishAttempt(a *attempt) {
	name := a.job.Name
	delete(s.activeAttempts, name)
	e := s.byName[name]
	if e == nil {
		s.metrics.RemoveJob(name)
		return
	}
	s.markStale(e)
	e.blockedReason = ""
	if a.run.Outcome == state.OK && a.job.GetKeyTemplate() == e.job.GetKeyTemplate() {
		e.lastCheckpoint = a.localState.lastCheckpoint // Redis may lose the record before the mirror sees it
	}
	if a.purpose == state.Load {
		e.filter.RunCause, e.filter.RebuildReason = "", "" // until the next probe
	}
	if !a.heal.Started.IsZero() {
		e.RecoveryBackoff = e.RecoveryBackoff.AddHeal(a.heal)
	}
	var heldErr *lock.HeldError
	switch {
	case errors.As(a.err, &heldErr):
		e.blockedReason, e.retryAt = "lease held by "+heldErr.Holder, time.Now().Add(pollInterval/2)
	case errors.Is(a.err, runner.ErrNotDue):
		e.retryAt = time.Now().Add(pollInterval / 2) // in case the mirrors and Redis keep disagreeing
	case errors.Is(a.err, runner.ErrUnrecorded):
		e.HasUnrecordedLateWrite = e.HasUnrecordedLateWrite || a.run.Outcome == state.LostLease && s.jobRunner.Cache.IsCluster()
		e.retryAt = time.Now().Add(unrecordedRetryDelay)
	case a.run.Outcome == state.OK && a.purpose == state.Load:
		e.HasUnrecordedLateWrite = false
		if e.hasOtherTargets && a.run.GetDuration() > pollInterval {
			e.retryAt = time.Now().Add(2 * pollInterval) // so that consecutive runs do not starve another target of the lease
		}
	case a.run.Outcome == "" && !errors.Is(a.err, context.Canceled):
		s.log.Error("run could not start", "job", name, "error", a.err)
		e.blockedReason, e.retryAt = a.err.Error(), time.Now().Add(unrecordedRetryDelay)
	}
}
