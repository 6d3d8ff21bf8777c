package load

import (
	"context"
	"time"

	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/internal/sqltext"
)

// A top N that no index orders sorts its whole table for each read. Settling only has to confirm the values of the
// written keys, and not their rank, so it looks them up in the query without its LIMIT. That query keeps its ORDER BY, so
// a key's first row confirms its value. Another value is never written from there, since its row may be outside the top N.

// minSlowRankingDelay is the time to a query's first row from which a look-up saves more than planning for it costs.
const minSlowRankingDelay = 100 * time.Millisecond

// isSlowRanking follows the scope's first read. A LIMIT decides the contents of a collection, and an OFFSET skips first rows.
func (r *scopeReader) isSlowRanking() bool {
	l := r.loader
	if !r.hasSlowFirstRow.Load() || l.encoder.IsGrouped() || sqltext.HasOffset(l.Job.Query) {
		return false
	}
	_, hasLimit := sqltext.RemoveLimit(l.Job.Query)
	return hasLimit
}

// chooseSettlingLookup returns lookup, or its equivalent without the LIMIT if the planner expects that to be cheaper.
func (r *sharedRead) chooseSettlingLookup(ctx context.Context, db *source.DB, lookup source.Query) (source.Query, error) {
	r.reader.isReadUnlimited.Store(false)
	if r.request.needsLimit || r.request.needsAllRows || !r.reader.isSlowRanking() {
		return lookup, nil
	}
	unlimited, err := r.reader.loader.removeLimit(ctx)
	if err != nil || unlimited == nil {
		return lookup, err
	}
	query, err := db.ChooseCheaperQuery(ctx, lookup, r.buildQuery(unlimited))
	r.reader.isReadUnlimited.Store(query.SQL != lookup.SQL)
	return query, err
}
