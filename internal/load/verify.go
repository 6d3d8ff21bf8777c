package load

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/jobs"
)

// windowHorizon bounds how far ahead a window may start for keys to be checked against it.
const windowHorizon = 24 * time.Hour

// RepairFunc writes some keys of a job, or with nil all of them, as a run of it would.
type RepairFunc func(ctx context.Context, env *runner.Env, only *Selection) (jobs.Result, error)

// Verifier compares Redis with the query.
type Verifier struct {
	*Run
	// Window is the window that the keys must outlive; its End is zero if there is none.
	Window schedule.Window
	// Compare finds the faults of a batch. It is CompareEntries unless the caller replaces it.
	Compare func(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) ([]Finding, error)

	options   runner.VerifyOptions
	startedAt time.Time
	// faultyKeys is filled only for a repair, and up to one key beyond maxChunkKeys.
	faultyKeys Selection
	// missingCount counts the absent keys, excluding backup copies.
	missingCount int64
}

// Verify checks the job's keys, and with options.Repair passes the faulty ones to repair.
func Verify(ctx context.Context, env *runner.Env, options runner.VerifyOptions, repair RepairFunc) (jobs.Result, error) {
	v, err := OpenVerifier(ctx, env, options)
	if err != nil {
		return jobs.Result{}, err
	}
	defer v.Close()
	check := v.Result.Check
	if err := v.CheckKeys(ctx); err != nil || v.faultyKeys.Len() == 0 || check.NotReadyReason != "" {
		return v.Result, err
	}
	result, err := v.Repair(ctx, repair)
	if result.KeyCount = v.Result.KeyCount + v.missingCount; err == nil {
		check.Repaired = check.Missing + check.Wrong
	}
	return result, err
}

// OpenVerifier connects to both servers. The verifier must be closed.
func OpenVerifier(ctx context.Context, env *runner.Env, options runner.VerifyOptions) (*Verifier, error) {
	loader, err := Open(ctx, env)
	if err != nil {
		return nil, err
	}
	v := &Verifier{Run: loader.newRun(nil), options: options, startedAt: loader.Target.Now()}
	v.Result.Check, v.HandlesOrphans = &jobs.Check{}, true
	v.Compare = func(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) ([]Finding, error) {
		findings, _, err := v.CompareEntries(ctx, writer, entries, v.GetAliveUntil())
		return findings, err
	}
	window, hasWindow := v.Windows.NextWindow(v.startedAt)
	switch {
	case !hasWindow:
	case window.Start.Sub(v.startedAt) <= max(windowHorizon, 2*v.Job.VerifyBefore):
		v.Window = window
	case v.Job.Warmup != nil:
		v.Result.Warnings = append(v.Result.Warnings, fmt.Sprintf(
			"the next window starts at %s, over a day from now, so expiry was not checked against it", window.Start.Format(time.RFC3339)))
	}
	return v, nil
}

// Close frees the verifier's connections and its log.
func (v *Verifier) Close() {
	v.Loader.Close()
	v.log.close()
}

// GetAliveUntil returns the end of Window in Unix milliseconds, or 0.
func (v *Verifier) GetAliveUntil() int64 { return max(v.Window.End.UnixMilli(), 0) }

// Repair follows CheckKeys, and passes the faulty keys to repair. If they are too many for one scope, it repairs all keys.
func (v *Verifier) Repair(ctx context.Context, repair RepairFunc) (jobs.Result, error) {
	env, only := *v.Env, &v.faultyKeys
	if !v.Window.End.IsZero() {
		// The keys must live from now on, not only through the window.
		untilEnd := schedule.Window{From: v.startedAt, Start: v.startedAt, End: v.Window.End}
		env.Windows = append(slices.Clip(env.Windows), untilEnd)
	}
	if env.ResumeToken = ""; only.Len() > v.getChunkSize() {
		only = nil
	}
	result, err := repair(ctx, &env, only)
	result.RowCount, result.Check = v.Result.RowCount, v.Result.Check
	result.Warnings = append(slices.DeleteFunc(v.Result.Warnings, isPreloadWarning), result.Warnings...)
	return result, err
}

const preloadWarning = "the window's preload has not run yet; a daemon writes the keys again at "

func isPreloadWarning(warning string) bool { return strings.HasPrefix(warning, preloadWarning) }

// CheckKeys fills in Result.Check.
func (v *Verifier) CheckKeys(ctx context.Context) error {
	if err := v.chooseStrategy(ctx); err != nil {
		return err
	}
	v.RateLimiter.BeginPhase("verifying", v.strategy.expectedRowCount)
	compare := v.compareAllKeys
	if v.options.Sample > 0 {
		compare = v.compareSample
	}
	if err := compare(ctx); err != nil {
		return err
	}
	if err := v.verifyUnlistedKeys(ctx); err != nil {
		return err
	}
	if v.Result.Check.Faults[jobs.ExpiresEarly] > 0 && v.Window.From.After(v.startedAt) {
		v.Result.Warnings = append(v.Result.Warnings, preloadWarning+v.Window.From.In(v.Job.Location).Format(time.RFC3339))
	}
	v.Result.KeyCount -= v.missingCount
	return nil
}

func (v *Verifier) compareAllKeys(ctx context.Context) error {
	var counts RowCounts
	err := runConcurrently(ctx, func(ctx context.Context) error { return v.Registry.readKeys(ctx, v.log, nil) }, func(ctx context.Context) (err error) {
		counts, err = v.applyWholeJob(ctx, v.verifyPart)
		return err
	})
	if v.Result.RowCount, v.Result.NullRowCount = counts.Rows, counts.NullRows; err != nil {
		return err
	}
	if err := v.scanUnlistedKeys(ctx); err != nil {
		return err
	}
	c, err := v.buildKeyClasses(ctx)
	if err != nil {
		return err
	}
	v.Result.KeyCount = c.keyCount
	if err := v.checkWholeJob(ctx, c); err != nil {
		return err
	}
	return v.reportUnlistedKeys(ctx, c.unlistedKeys)
}

// checkWholeJob finds conflicting rows, the job's keys that have no row, and a result so small that a run would keep them.
func (v *Verifier) checkWholeJob(ctx context.Context, c *keyClasses) error {
	check := v.Result.Check
	if v.IsPartial && v.IsAfterSwitch && c.prunableKeys.keyCount > 0 {
		check.UncheckedReason = "no run has followed the last switch, so the keys that the event's params do not select may be outdated"
	}
	if err := c.getConflictError(); err != nil || v.IsPartial {
		return err
	}
	if err := v.openShrinkGuard(ctx); err != nil {
		return err
	}
	if v.guard != nil {
		if err := v.guard.Check(RowCounts{Rows: v.Result.RowCount, NullRows: v.Result.NullRowCount}, v.Result.KeyCount); err != nil {
			check.NotReadyReason = err.Error()
		}
	}
	if !v.HandlesOrphans {
		return nil
	}
	isEmptyWarmup := v.Result.RowCount == 0 && v.Job.Warmup != nil && v.Job.Follow == nil && !v.IsAfterSwitch
	// `run --keys-file` deletes the listed keys that have no row, which would bypass these two guards.
	omitsOrphans := v.options.OnFault != nil && (check.NotReadyReason != "" || isEmptyWarmup)
	if omitsOrphans {
		v.options.OnFault = nil
	}
	undecidedCount, err := v.forEachOrphan(ctx, c.prunableKeys, func(key string) {
		check.Checked++
		v.addFault([]byte(key), cache.Main, jobs.Orphaned)
	})
	if orphanCount := check.Faults[jobs.Orphaned]; omitsOrphans && orphanCount > 0 {
		v.Result.Warnings = append(v.Result.Warnings, fmt.Sprintf("%d keys with no row are not listed, since a run would refuse to delete them", orphanCount))
	}
	if undecidedCount > 0 {
		v.Result.Warnings = append(v.Result.Warnings, fmt.Sprintf("%d keys of earlier runs are outside the query's top rows and were not checked; "+
			"with the LIMIT in the outermost SELECT, preheat can tell whether their rows exist", undecidedCount))
	}
	if isEmptyWarmup && check.Faults[jobs.Orphaned] > 0 {
		check.NotReadyReason = "the query returns no rows, and a run deletes no keys after an empty result"
	}
	return err
}

func (v *Verifier) addFault(key []byte, role cache.Role, fault jobs.Fault) {
	v.updateResult(func(result *jobs.Result) {
		result.Check.AddFault(fault, string(key))
		if v.options.Repair && v.faultyKeys.Len() <= maxChunkKeys {
			v.faultyKeys.Add(key)
		}
		if v.options.OnFault != nil {
			v.options.OnFault(string(key))
		}
		if fault == jobs.Missing && role != cache.Backup {
			v.missingCount++
		}
	})
}
