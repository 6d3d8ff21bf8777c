package load

import (
	"context"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// maxConcurrentParts bounds the parts that are in memory, and the connections to PostgreSQL.
const maxConcurrentParts = 3

// Scope is the engine's unit of work: a range of a job's rows, or some of its keys. The zero value is all of the job.
type Scope struct {
	Range source.Range
	Keys  *Selection
}

func (s Scope) isRange() bool { return s.Range.Column.Name != "" }

// partFunc does the work of a scope on one of its parts.
type partFunc func(ctx context.Context, part *Part) error

// applyScope calls apply for each part of scope, and returns the size of the scope's first complete read.
func (l *Loader) applyScope(ctx context.Context, scope Scope, apply partFunc) (RowCounts, error) {
	// A hot set is bounded by its limit, and parts would not keep its order.
	maySplit := scope.Keys == nil && !l.Job.HasParamFrom(jobs.HotKeys)
	return l.newScopeReader(scope, maySplit).forEachPart(ctx, apply)
}

// applyWholeJob calls apply for each part of the job, and returns the size of the query's result.
func (l *Loader) applyWholeJob(ctx context.Context, apply partFunc) (total RowCounts, err error) {
	if l.strategy.firstRange == nil {
		return l.applyScope(ctx, Scope{}, apply)
	}
	var mu sync.Mutex
	err = l.forEachRange(ctx, *l.strategy.firstRange, source.Range{}, func(ctx context.Context, _ int, r source.Range) error {
		counts, err := l.applyScope(ctx, Scope{Range: r}, apply)
		mu.Lock()
		defer mu.Unlock()
		total.addCounts(counts)
		return err
	})
	return total, err
}

// forEachRange calls apply concurrently for first and the ranges that follow it within limit, which may be all rows.
func (l *Loader) forEachRange(ctx context.Context, first, limit source.Range, apply func(ctx context.Context, index int, r source.Range) error) error {
	l.connections.openConnections(ctx)
	group, ctx := errgroup.WithContext(ctx)
	query := l.strategy.boundsQuery.Narrow(limit)
	finished := make(chan struct{}, maxConcurrentParts)
	group.Go(func() error {
		for index, runningCount, current := 0, 0, first; ; index++ {
			// More ranges would share a limited rate, and each would stay unsettled for longer.
			for ; runningCount == maxConcurrentParts || runningCount > 0 && l.RateLimiter.IsLimited(); runningCount-- {
				select {
				case <-finished:
				case <-ctx.Done():
					return context.Cause(ctx)
				}
			}
			bounded := current
			if current.IsLast() {
				bounded.Upper = limit.Upper
			}
			runningCount++
			group.Go(func() (err error) {
				defer recovery.CapturePanic(&err)
				if err = apply(ctx, index, bounded); err == nil {
					finished <- struct{}{}
				}
				return err
			})
			if current.IsLast() {
				return nil
			}
			previous := current
			err := l.queryWithRetry(ctx, func(db *source.DB) (err error) {
				current, err = db.ReadNextRange(ctx, query, previous, l.getRowsPerRange())
				return err
			})
			if err != nil {
				return err
			}
		}
	})
	return group.Wait()
}
