package load

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/preheat/preheat/internal/source"
)

// loadedRange is a range that was loaded and settled.
type loadedRange struct {
	source.Range
	counts RowCounts
}

// loadRanges loads the job one range after another, from where an interrupted run has left it.
func (r *Run) loadRanges(ctx context.Context, phase string) (total RowCounts, err error) {
	first := *r.strategy.firstRange
	if r.resumed = r.findResumableCheckpoint(); r.resumed != nil {
		r.Log.Info("resuming an interrupted run after its last settled range", "settled_rows", r.resumed.RowCount)
		r.RateLimiter.BeginPhase(phase, max(r.strategy.expectedRowCount-r.resumed.RowCount, 0))
		err = r.queryWithRetry(ctx, func(db *source.DB) (err error) {
			first, err = db.ReadNextRange(ctx, r.strategy.boundsQuery, r.getResumedRange(), r.getRowsPerRange())
			return err
		})
	}
	if err != nil {
		return total, err
	}
	var mu sync.Mutex
	// settledCount counts the ranges before the first one that is unfinished, and settledRowCount their rows.
	ranges, settledCount, settledRowCount := map[int]*loadedRange{}, 0, int64(0)
	err = r.forEachRange(ctx, first, source.Range{}, func(ctx context.Context, index int, keyRange source.Range) error {
		counts, err := r.applyScope(ctx, Scope{Range: keyRange}, r.loadPart)
		mu.Lock()
		defer mu.Unlock()
		if total.addCounts(counts); err != nil {
			return err
		}
		if ranges[index] = (&loadedRange{keyRange, counts}); index > settledCount {
			return nil
		}
		for ; ranges[settledCount] != nil; settledCount++ {
			settledRowCount += ranges[settledCount].counts.Rows
		}
		return r.saveCheckpoint(ctx, ranges[settledCount-1].Range, settledRowCount)
	})
	if err != nil {
		return total, err
	}
	if total = (RowCounts{}); r.resumed != nil {
		total, err = r.logResumedKeys(ctx)
	}
	if err == nil {
		err = r.findMovedRows(ctx, ranges)
	}
	for _, loaded := range ranges {
		total.addCounts(loaded.counts)
	}
	return total, err
}

// findMovedRows logs the keys of each range that a row has entered or left since it was read. Otherwise a row whose key
// changes to one in an earlier range would be in no read at all.
func (r *Run) findMovedRows(ctx context.Context, ranges map[int]*loadedRange) error {
	var nextIndex atomic.Int64
	checkRanges := func(ctx context.Context) error {
		for loaded := ranges[int(nextIndex.Add(1)-1)]; loaded != nil; loaded = ranges[int(nextIndex.Add(1)-1)] {
			checksum := loaded.counts.checksum
			err := r.queryWithRetry(ctx, func(db *source.DB) (err error) {
				checksum, err = db.ReadChecksum(ctx, source.NewJobQuery(r.Job), loaded.Range)
				return err
			})
			if err == nil && checksum != loaded.counts.checksum {
				loaded.counts, err = r.logKeys(ctx, Scope{Range: loaded.Range}, outcomeSeen)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	return runConcurrently(ctx, checkRanges, checkRanges, checkRanges)
}

// logKeys logs the keys of a scope without reading their values.
func (r *Run) logKeys(ctx context.Context, scope Scope, outcome keyOutcome) (counts RowCounts, err error) {
	err = source.Retry(ctx, r.Log, func() (err error) {
		counts, err = r.newScopeReader(scope, false).forEachPart(ctx, func(ctx context.Context, part *Part) error {
			return part.scanRows(ctx, Scan{Only: scope.Keys, keysOnly: true, SkipsInvalidRows: true, IgnoresRateLimit: true}, func(item *Item) error {
				return r.log.addOutcome(item.Key, outcome, item.Role, 0)
			})
		})
		return err
	})
	return counts, err
}
