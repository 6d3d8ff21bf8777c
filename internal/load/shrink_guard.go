package load

import (
	"cmp"
	"context"
	"sync/atomic"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/internal/runner"
)

// ShrinkGuard compares a refresh job's result with that of its last whole run. The
// key list holds that run's size, so the guard lasts as long as the keys do.
type ShrinkGuard struct {
	env  *runner.Env
	last keylist.Label
	// lastRowCount includes the rows that have no value; 0 if none is on record.
	lastRowCount int64
}

// openShrinkGuard follows the read of the key list, and sets r.guard for a whole run of a refresh.
func (r *Run) openShrinkGuard(ctx context.Context) (err error) {
	if r.Job.Refresh == nil || !r.IsWhole() {
		return nil
	}
	last, _ := r.Registry.GetSeal()
	lastRowCount := r.LastRowCount
	switch {
	case last.Operation == keylist.SealUntemplated: // a list of version 1 has no counts, but its keys give a lower bound
		last.KeyCount, err = r.countListedKeys(ctx)
		last.KeyCount = min(last.KeyCount, cmp.Or(lastRowCount, last.KeyCount))
	case r.Job.Follow != nil && last.Operation == keylist.Seal:
		lastRowCount = 0 // the record omits a follower's brief reloads
		last, err = r.discountFollowedChanges(ctx, last)
	}
	if r.guard = (&ShrinkGuard{r.Env, last, lastRowCount}); err != nil || r.UnswitchedTime.IsZero() {
		return err
	}
	return r.discountSwitchedRows(ctx)
}

// discountSwitchedRows makes the current result the guard's baseline, if the result for UnswitchedTime passes the guard. Rows that
// are missing only now have then ended at a switch. That result is read second, so a table that is emptied in between does not pass.
func (r *Run) discountSwitchedRows(ctx context.Context) error {
	current, err := r.withJob(r.Job).SimulateRun(ctx, false, func(*cache.Entry) {})
	if err != nil || r.guard.Check(RowCounts{Rows: current.RowCount, NullRows: current.NullRowCount}, current.KeyCount) == nil {
		return err
	}
	previousLoader := r.withJob(r.WithEffectiveTime(r.UnswitchedTime).Job)
	previousCounts, err := previousLoader.Scan(ctx, Scan{SkipsInvalidRows: true}, func(*Item) error { return nil })
	if err == nil && r.guard.CheckRows(previousCounts) == nil {
		r.guard.env = r.WithShrinkBaseline(min(current.KeyCount, current.RowCount-current.NullRowCount))
	}
	return err
}

// CheckShrink applies a refresh's shrink guard to the result of a Scan.
func (l *Loader) CheckShrink(ctx context.Context, counts RowCounts) error {
	err := l.GuardShrink(counts.Rows, l.LastRowCount, l.Job.Refresh.MaxShrink)
	if err == nil || l.Job.Follow == nil {
		return err
	}
	// LastRowCount includes the rows that the follower has removed since.
	r := l.newRun(nil)
	defer r.log.close()
	if err := cmp.Or(r.Registry.readKeys(ctx, r.log, nil), r.openShrinkGuard(ctx)); err != nil {
		return err
	}
	return r.guard.CheckRows(counts)
}

// discountFollowedChanges lowers a seal's counts to what Redis still holds. What the follower has removed needs no protection.
func (r *Run) discountFollowedChanges(ctx context.Context, seal keylist.Label) (keylist.Label, error) {
	rowCount := seal.RowCount
	if r.Registry.hasRemovals {
		keyCount, err := r.countListedKeys(ctx)
		if err != nil {
			return seal, err
		}
		if keyCount < seal.KeyCount {
			seal.RowCount, seal.KeyCount = rowCount*keyCount/seal.KeyCount, keyCount
		}
	}
	if !r.encoder.IsGrouped() {
		return seal, nil
	}
	var elementCount atomic.Int64
	err := r.log.forEachBatch(ctx, r.Target, r.isPrunable, func(ctx context.Context, _ *cache.BatchWriter, entries []cache.Entry) error {
		count, err := r.Target.CountElements(ctx, entries, r.shape.Type)
		elementCount.Add(count)
		return err
	})
	seal.RowCount = min(rowCount, elementCount.Load()/int64(len(r.Job.Templates())))
	return seal, err
}

// countListedKeys returns the number of the job's listed keys, without backup copies.
func (r *Run) countListedKeys(ctx context.Context) (keyCount int64, err error) {
	err = r.log.forEachKey(ctx, func(facts *keyFacts) error {
		if r.isPrunable(facts) {
			keyCount++
		}
		return nil
	})
	return keyCount / int64(len(r.Job.Templates())), err
}

// CheckRows refuses a result with too few rows, or too few that have a value.
func (g *ShrinkGuard) CheckRows(counts RowCounts) error {
	maxShrink := g.env.Job.Refresh.MaxShrink
	return cmp.Or(
		g.env.GuardShrink(counts.Rows, cmp.Or(g.lastRowCount, g.last.RowCount, g.last.KeyCount), maxShrink),
		g.env.GuardCount("rows with a value", counts.Rows-counts.NullRows, g.last.RowCount, maxShrink))
}

// CheckKeys refuses a result with too few keys.
func (g *ShrinkGuard) CheckKeys(keyCount int64) error {
	return g.env.GuardCount("keys", keyCount, g.last.KeyCount, g.env.Job.Refresh.MaxShrink)
}

// Check is CheckRows and CheckKeys.
func (g *ShrinkGuard) Check(counts RowCounts, keyCount int64) error {
	return cmp.Or(g.CheckRows(counts), g.CheckKeys(keyCount))
}
