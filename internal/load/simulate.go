package load

import (
	"cmp"
	"context"
	"sync"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/jobs"
)

// SimulateRun calls visit sequentially with each entry that a run would write, and writes nothing. With
// findsOrphans it also applies the type guard and the shrink guard, and counts the keys that the run would prune.
func (l *Loader) SimulateRun(ctx context.Context, findsOrphans bool, visit func(*cache.Entry)) (jobs.Result, error) {
	r := l.newRun(nil)
	defer r.log.close()
	if err := l.chooseStrategy(ctx); err != nil {
		return r.Result, err
	}
	if r.needsTypeCheck = findsOrphans; findsOrphans {
		r.Registry.listedKeys = &listedKeys{}
		if err := r.Registry.readKeys(ctx, r.log, nil); err != nil {
			return r.Result, err
		}
	}
	l.RateLimiter.BeginPhase("reading", l.strategy.expectedRowCount)
	counts, err := l.applyWholeJob(ctx, r.newPartSimulator(visit))
	if r.Result.RowCount, r.Result.NullRowCount = counts.Rows, counts.NullRows; err != nil {
		return r.Result, err
	}
	if findsOrphans = findsOrphans && (r.HandlesOrphans || r.IsAfterSwitch) && r.IsWhole(); findsOrphans {
		if err := r.openShrinkGuard(ctx); err != nil {
			return r.Result, err
		}
	}
	c, err := r.buildKeyClasses(ctx)
	if r.Result.KeyCount = c.keyCount; err != nil || !findsOrphans {
		return r.Result, cmp.Or(err, c.getConflictError())
	}
	if err := c.getConflictError(); err != nil {
		return r.Result, err
	}
	if r.guard != nil {
		if err := r.guard.Check(counts, c.keyCount); err != nil {
			return r.Result, err
		}
	} else if counts.Rows == 0 && !r.IsAfterSwitch {
		return r.Result, nil
	}
	err = r.countDeletions(ctx, c)
	return r.Result, err
}

// SimulateReload is SimulateRun for the keys of SelectNamedKeys.
func (l *Loader) SimulateReload(ctx context.Context, only *Selection, visit func(*cache.Entry)) (jobs.Result, error) {
	r := l.newRun(only)
	defer r.log.close()
	if err := l.checkNamedKeys(only); err != nil {
		return r.Result, err
	}
	counts, err := l.applyScope(ctx, Scope{Keys: only}, r.newPartSimulator(visit))
	if r.Result.RowCount, r.Result.NullRowCount = counts.Rows, counts.NullRows; err != nil {
		return r.Result, err
	}
	if err := r.listKeysWithoutRow(ctx); err != nil {
		return r.Result, err
	}
	c, err := r.buildKeyClasses(ctx)
	if r.Result.KeyCount = c.keyCount; err == nil {
		err = r.countDeletions(ctx, c)
	}
	return r.Result, cmp.Or(err, c.getConflictError())
}

// newPartSimulator returns a partFunc that passes the entries of all parts to visit, sequentially.
func (r *Run) newPartSimulator(visit func(*cache.Entry)) partFunc {
	var mu sync.Mutex
	return func(ctx context.Context, part *Part) error {
		err := part.loadRows(ctx, Scan{Only: r.Only}, acceptNewOrChanged, func(ctx context.Context, _ *cache.BatchWriter, entries []cache.Entry) error {
			if err := r.checkKeyTypes(ctx, entries); err != nil {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			err := r.Expiry.AssignExpiry(entries)
			for i := range entries {
				visit(&entries[i])
			}
			return err
		})
		if err != nil {
			return err
		}
		return r.logScannedKeys(part)
	}
}

// countDeletions adds the keys that a run would prune to the result.
func (r *Run) countDeletions(ctx context.Context, c *keyClasses) error {
	_, err := r.forEachOrphan(ctx, c.prunableKeys, func(key string) {
		r.Result.PrunedCount++
		r.Result.AddDeletionSample(key)
	})
	return err
}

// logScannedKeys follows the last scan of a part that writes nothing.
func (r *Run) logScannedKeys(part *Part) error {
	for id, record := range part.records {
		if err := r.log.addOutcome(part.GetKey(id), outcomeLoaded, record.role, record.digest); err != nil {
			return err
		}
	}
	return nil
}

// forEachOrphan passes those of candidates that a run would prune to visit, and counts those for which it cannot tell.
func (r *Run) forEachOrphan(ctx context.Context, candidates *keyQueue, visit func(key string)) (undecidedCount int, err error) {
	err = candidates.forEachChunk(r.getChunkSize(), func(chunk *KeyIndex) error {
		search, err := r.findOrphans(ctx, chunk, true)
		for key := range chunk.selectKeys(newIDPredicate(search.orphanedIDs)).iterateKeys() {
			visit(string(key))
		}
		undecidedCount += len(search.undecidedIDs)
		return err
	})
	return undecidedCount, err
}

// IsGrouped reports whether a key is made of many rows, so that none is written before the last row is read.
func (l *Loader) IsGrouped() bool { return l.encoder.IsGrouped() }
