package follow

import (
	"context"
	"maps"
	"math"
	"sync"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
)

// reloadReason is why the whole job is reloaded. It is a label of a metric.
type reloadReason string

const (
	reasonStart    reloadReason = "start"
	reasonGap      reloadReason = "gap"
	reasonSchema   reloadReason = "schema"
	reasonTruncate reloadReason = "truncate"
	reasonBulk     reloadReason = "bulk"
	// reasonUnmapped is a change on a mapping.Reload path.
	reasonUnmapped reloadReason = "unmapped"
	// reasonIdentity is a change whose old values are not in the stream.
	reasonIdentity reloadReason = "identity"
	// reasonCompaction is a key list that created and deleted keys have made long.
	reasonCompaction reloadReason = "compaction"
	// reasonRecheck is a reload of reloadSchedule. Like the recheck of a key, it is not counted.
	reasonRecheck reloadReason = "recheck"
)

// isRoutine is true for the reloads that are the job's normal way to follow a change. They count as lag, and not as a fault.
func (r reloadReason) isRoutine() bool {
	return r == reasonUnmapped || r == reasonIdentity || r == reasonCompaction || r == reasonRecheck
}

// chooseReason returns the reason for one reload that serves both. current may be empty.
func chooseReason(current, added reloadReason) reloadReason {
	if current == "" || current == reasonCompaction || current.isRoutine() && !added.isRoutine() {
		return added
	}
	return current
}

const (
	// maxBriefLoad is the longest load that a follower repeats by itself, outside the daemon's queue and the job's history.
	maxBriefLoad = time.Second
	// After a routine reload, the next waits for as long as that one took, and at least this long.
	minReloadInterval  = 50 * time.Millisecond
	recordPollInterval = 50 * time.Millisecond
	// startRecheckStage is the first recheck after a start, which needs fewer since it follows no known change.
	startRecheckStage = 3
)

// reloadRequest is the coalesced requests for one reload. The zero value means none.
type reloadRequest struct {
	reason reloadReason
	// changedAt is when the oldest change that it serves arrived.
	changedAt time.Time
}

// reloader reloads a job, one run at a time, while its session goes on updating single keys.
type reloader struct {
	*follower
	signal chan struct{}
	// onChange is called when a fault begins or ends.
	onChange func()

	mu              sync.Mutex
	pending, active reloadRequest
	counts          map[string]int64
	lastReason      reloadReason
	// lastLoadDuration is how long a reload is expected to take.
	lastLoadDuration time.Duration
	schedule         reloadSchedule
	// uncheckedKeys is the result of the last scan for the application's keys.
	uncheckedKeys runner.UncheckedKeys
	// nextScan covers the changes that were missed since then, and the keys that are still unchecked.
	nextScan runner.FillScan
	// scanAllowedAt is the time from which a recheck scans again. rescanDueAt is zero unless there are uncheckedKeys.
	scanAllowedAt, rescanDueAt time.Time
	// A fullScan is due while valuesChangedAt is after scanEffectiveTime, the effective time of the last one.
	valuesChangedAt, scanEffectiveTime time.Time
	// switchRechecksEndAt is when the last recheck of a switch is due. The scans up to that one compare values.
	switchRechecksEndAt time.Time
}

// requestReload has a run start after the call.
func (r *reloader) requestReload(reason reloadReason, changedAt time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pending = reloadRequest{chooseReason(r.pending.reason, reason), schedule.MinTime(r.pending.changedAt, changedAt)}
	if retry.SendSignal(r.signal); !reason.isRoutine() {
		r.onChange()
	}
}

// scheduleRechecks has reloads serve the rechecks from firstStage on.
func (r *reloader) scheduleRechecks(firstStage int) {
	r.updateSchedule(func() { r.schedule.addRechecks(firstStage, r.lastLoadDuration, time.Now()) })
}

// scheduleClockReload has a reload follow the passing of time, unless one is scheduled.
func (r *reloader) scheduleClockReload() {
	r.updateSchedule(func() { r.schedule.addClockReload(r.lastLoadDuration, time.Now()) })
}

func (r *reloader) updateSchedule(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	previousDueAt := r.schedule.getNextDueTime()
	if change(); !r.schedule.getNextDueTime().Equal(previousDueAt) {
		retry.SendSignal(r.signal)
	}
}

func (r *reloader) runReloads(ctx context.Context) {
	for r.waitForRequest(ctx); ctx.Err() == nil; r.waitForRequest(ctx) {
		r.scanAfterSwitch(ctx)
		reason, isRecheckDue := r.beginReload()
		if reason == "" {
			if !r.rescanDueAt.IsZero() && !time.Now().Before(r.rescanDueAt) {
				r.pruneUnlistedKeys(ctx)
			}
			continue
		}
		startedAt := time.Now()
		r.reloadJob(ctx, reason)
		if reason != reasonRecheck && reason != reasonCompaction {
			r.nextScan.MaxPreloadExpireAt = math.MaxInt64
		}
		r.nextScan.ComparesValues = r.nextScan.ComparesValues || !reason.isRoutine()
		if !reason.isRoutine() || isRecheckDue && time.Now().After(r.scanAllowedAt) {
			r.pruneUnlistedKeys(ctx)
		}
		r.endReload()
		switch {
		case r.job.Shape() == nil, reason == reasonRecheck, reason == reasonCompaction:
		case reason == reasonStart:
			r.scheduleRechecks(startRecheckStage)
		default:
			r.scheduleRechecks(0)
		}
		if reason.isRoutine() && reason != reasonRecheck {
			_ = retry.Sleep(ctx, max(time.Since(startedAt), minReloadInterval)) // the loop checks ctx
		}
	}
}

// waitForRequest returns when a reload may be requested or due, or ctx has ended.
func (r *reloader) waitForRequest(ctx context.Context) {
	var dueSignal <-chan time.Time
	r.mu.Lock()
	if dueAt := schedule.MinTime(r.schedule.getNextDueTime(), r.rescanDueAt); !dueAt.IsZero() {
		dueSignal = time.After(time.Until(dueAt))
	}
	r.mu.Unlock()
	select {
	case <-ctx.Done():
	case <-r.signal:
	case <-dueSignal:
	}
}

// beginReload returns the empty reason if there is nothing to do.
func (r *reloader) beginReload() (reason reloadReason, isRecheckDue bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	isRecheckDue = r.schedule.takeDueReloads(time.Now())
	if r.active, r.pending = r.pending, (reloadRequest{}); r.active.reason != "" {
		r.counts[string(r.active.reason)]++
		r.lastReason = r.active.reason
	} else if isRecheckDue {
		return reasonRecheck, true
	}
	return r.active.reason, isRecheckDue
}

func (r *reloader) endReload() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.active.reason != "" && !r.active.reason.isRoutine() {
		r.onChange()
	}
	r.active = reloadRequest{}
}

// reloadJob returns once a run that started after the call has succeeded, or ctx has ended.
func (r *reloader) reloadJob(ctx context.Context, reason reloadReason) {
	if reason.isRoutine() && r.runBriefReload(ctx) {
		return
	}
	if !reason.isRoutine() {
		r.log.Info("requesting a reload", "reason", reason)
	}
	requestCount, err := r.requestRun(ctx)
	for ; err != nil && retry.Sleep(ctx, pollInterval) == nil; requestCount, err = r.requestRun(ctx) {
		r.log.Debug("cannot request a reload", "error", err)
	}
	for startedAt := time.Now(); retry.Sleep(ctx, min(max(time.Since(startedAt)/100, recordPollInterval), time.Second)) == nil; {
		record, err := r.runner.Store.ReadJobRecord(ctx, r.job.Name)
		switch {
		case err != nil: // the daemon reports it
		case record.ReloadRequestCount < requestCount: // Redis has lost the request
			if count, err := r.requestRun(ctx); err == nil {
				requestCount = count
			}
		case record.ServedReloadCount >= requestCount && record.LastSuccess != nil:
			r.mu.Lock()
			defer r.mu.Unlock()
			r.lastLoadDuration = record.LastSuccess.GetDuration()
			return
		}
	}
}

// requestRun makes the job due, so that a daemon runs it within max_concurrent, with backoff and history.
func (r *reloader) requestRun(ctx context.Context) (requestCount int, err error) {
	record, err := r.runner.Store.UpdateJobRecord(ctx, r.job.Name, func(record *state.Record) error {
		record.ReloadRequestCount++
		return nil
	})
	return record.ReloadRequestCount, err
}

// runBriefReload reloads a small job at once, and reports whether that succeeded. A failure is left to a recorded run to repeat and report.
func (r *reloader) runBriefReload(ctx context.Context) bool {
	if r.job.Shape() == nil || r.lastLoadDuration > maxBriefLoad {
		return false
	}
	// Under an event's params, only a recorded run knows that the rows are a subset.
	env, err := r.runner.ReadEnv(ctx, r.getJob(), runner.Options{})
	return err == nil && !env.IsPartial && r.runUnrecordedWork(ctx, r.kind.Run) == nil
}

// runUnrecordedWork calls work under the job's lease, outside the daemon's queue and the job's history.
func (r *reloader) runUnrecordedWork(ctx context.Context, work runner.WorkFunc) error {
	_, err := r.runner.Run(ctx, r.getJob(), work, runner.Options{Purpose: state.Reload, Wait: true})
	return err
}

// describeReloads adds the reloads to status. tolerance is how long a routine reload may take to follow a change.
func (r *reloader) describeReloads(status *state.FollowStatus) (oldest reloadRequest, tolerance time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	oldest = reloadRequest{r.active.reason, schedule.MinTime(r.active.changedAt, r.pending.changedAt)}
	if r.pending.reason != "" {
		oldest.reason = chooseReason(oldest.reason, r.pending.reason)
	}
	status.ReloadCounts, status.LastReloadReason = maps.Clone(r.counts), string(r.lastReason)
	status.UncheckedKeyCount, status.UncheckedKeys = r.uncheckedKeys.KeyCount, r.uncheckedKeys.Examples
	status.ScanEffectiveTime = r.scanEffectiveTime
	if oldest.reason != "" {
		status.LastReloadReason = string(oldest.reason)
	}
	// A change may just miss one reload, and wait for the interval and the next.
	return oldest, 3 * r.lastLoadDuration
}
