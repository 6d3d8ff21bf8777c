package follow

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

// minRescanInterval is the least time between the scans that find out whether unchecked keys still exist.
const minRescanInterval = 3 * time.Second

// fullScan compares every key that the application has filled.
var fullScan = runner.FillScan{ComparesValues: true, MaxPreloadExpireAt: math.MaxInt64}

// requestScan has a fullScan follow a switch, which no commit announces. valuesChangedAt is that of the job's record.
func (r *reloader) requestScan(valuesChangedAt time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.valuesChangedAt = valuesChangedAt; valuesChangedAt.After(r.scanEffectiveTime) {
		retry.SendSignal(r.signal)
	}
}

// scanAfterSwitch serves requestScan. As after any change, rechecks correct the fills whose load began before it.
func (r *reloader) scanAfterSwitch(ctx context.Context) {
	r.mu.Lock()
	isRequested := r.valuesChangedAt.After(r.scanEffectiveTime)
	r.mu.Unlock()
	if isRequested {
		r.updateSchedule(func() { r.switchRechecksEndAt = r.schedule.addRechecks(0, r.lastLoadDuration, time.Now()) })
		r.nextScan = fullScan
		r.pruneUnlistedKeys(ctx)
	}
}

// pruneUnlistedKeys deletes the application's stale fills, which a run cannot find. It retries until ctx ends.
func (r *reloader) pruneUnlistedKeys(ctx context.Context) {
	pruner, canPrune := r.kind.(runner.UnlistedKeyPruner)
	for delay := pollInterval; canPrune; delay = min(2*delay, time.Minute) {
		var unchecked runner.UncheckedKeys
		var elapsed time.Duration
		var effectiveTime time.Time
		err := r.runUnrecordedWork(ctx, func(ctx context.Context, env *runner.Env) (_ jobs.Result, err error) {
			startedAt := time.Now()
			unchecked, err = pruner.PruneUnlistedKeys(ctx, env, r.nextScan)
			elapsed, effectiveTime = time.Since(startedAt), env.EffectiveTime
			return jobs.Result{}, err
		})
		if err == nil {
			r.recordScan(unchecked, elapsed, effectiveTime)
			return
		}
		if ctx.Err() == nil && !errors.Is(err, runner.ErrSuperseded) {
			r.log.Error("cannot look for the application's keys that have no row", "error", err)
		}
		if retry.Sleep(ctx, delay) != nil {
			return
		}
	}
}

func (r *reloader) recordScan(unchecked runner.UncheckedKeys, elapsed time.Duration, effectiveTime time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.nextScan == fullScan {
		r.scanEffectiveTime = effectiveTime
	}
	r.scanAllowedAt, r.rescanDueAt = time.Now().Add(recheckCostFactor*elapsed), time.Time{}
	r.nextScan = runner.FillScan{ComparesValues: time.Now().Before(r.switchRechecksEndAt)}
	if unchecked.KeyCount > 0 {
		r.rescanDueAt = time.Now().Add(max(recheckCostFactor*elapsed, minRescanInterval))
		r.nextScan = runner.FillScan{ComparesValues: true, MaxPreloadExpireAt: unchecked.MaxExpireAt}
	}
	if unchecked.KeyCount > 0 && r.uncheckedKeys.KeyCount == 0 {
		r.log.Warn("keys that fit the job's template may be stale, and were not deleted", "keys", unchecked.KeyCount, "examples", unchecked.Examples)
	}
	r.uncheckedKeys = unchecked
	r.onChange()
}
