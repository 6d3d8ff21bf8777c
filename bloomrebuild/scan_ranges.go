package bloomrebuild

import (
	"context"
	"sync"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/source"
)

// rowsPerRange is the number of rows that one transaction of a full scan reads. A quarter of it takes a tenth
// longer. Tests lower it.
var rowsPerRange = 200_000

// segment is a range that one connection reads, in as many transactions as its size needs.
type segment struct {
	source.Range
	// isScanned is set if an earlier scan read it in one transaction.
	isScanned bool
	// digest identifies the items of that scan. It is zero if they were read row by row.
	digest xxh3.Uint128
}

// planSegments returns nil if the query is small or cannot be narrowed. Ranges are of an item column, so an item
// never moves between them, and one that exists during the whole scan is read although each range has its own snapshot.
// Ranges of ctid would cost PostgreSQL less for a narrow table, but an UPDATE moves a row between those.
func (s *session) planSegments(ctx context.Context) ([]segment, error) {
	lastRowCount := s.env.LastRowCount
	if s.isPlanned || lastRowCount > 0 && lastRowCount <= int64(rowsPerRange) {
		return s.segments, nil
	}
	plan, err := s.db.ExplainQuery(ctx, s.query)
	if rowCount := max(plan.GetRowCount(), lastRowCount); err == nil && rowCount > int64(rowsPerRange) {
		s.segments, err = s.splitQuery(ctx, plan, rowCount)
	}
	s.isPlanned = err == nil
	return s.segments, err
}

func (s *session) splitQuery(ctx context.Context, plan source.Plan, rowCount int64) ([]segment, error) {
	narrowing, err := s.db.FindNarrowing(ctx, plan, s.columns, s.itemTemplate.columns, rowCount, rowsPerRange)
	if err != nil {
		return nil, err
	}
	if narrowing.Obstacle != "" {
		s.env.Log.Debug("reading the query in one transaction", "reason", narrowing.Obstacle)
		return nil, nil
	}
	ranges, err := s.db.SplitByHistogram(ctx, plan, s.columns, narrowing.First.Column, int(rowCount/int64(rowsPerRange))+1)
	segments := []segment{{Range: narrowing.First}}
	for _, keyRange := range ranges {
		segments = append(segments, segment{Range: keyRange})
	}
	return segments, err
}

// segmentScan reads segments on two connections.
type segmentScan struct {
	*session
	pending chan segment
	// senderMu is held while the items of one range are sent.
	senderMu sync.Mutex
	sender   *batchSender
}

func (s *session) readSegments(ctx context.Context, segments []segment, sender *batchSender) error {
	scan := &segmentScan{session: s, sender: sender, pending: make(chan segment, len(segments))}
	for _, next := range segments {
		scan.pending <- next
	}
	close(scan.pending)
	second := s.db.Clone()
	defer second.Close()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return scan.readPendingSegments(ctx, s.db) })
	group.Go(func() error {
		if err := second.Ping(ctx); err != nil {
			s.env.Log.Debug("scanning on one connection", "error", err)
			return nil
		}
		return scan.readPendingSegments(ctx, second)
	})
	return group.Wait()
}

func (s *segmentScan) readPendingSegments(ctx context.Context, db *source.DB) error {
	for remaining := range s.pending {
		for {
			covered, err := s.readFirstRange(ctx, db, remaining)
			if err != nil {
				return err
			}
			if covered == remaining.Range {
				break
			}
			remaining = segment{Range: source.Range{Column: covered.Column, Lower: covered.Upper, Upper: remaining.Upper}}
		}
	}
	return nil
}

// readFirstRange sends the items of about rowsPerRange rows at the start of remaining, and returns their range.
// If remaining's digest is unchanged, it only counts them.
func (s *segmentScan) readFirstRange(ctx context.Context, db *source.DB, remaining segment) (covered source.Range, err error) {
	var ids source.PackedIDs
	var isPacked bool
	err = s.retry(ctx, func() (err error) {
		covered = remaining.Range
		if len(s.itemTemplate.columns) == 1 {
			ids, covered, isPacked, err = db.ReadPackedIDs(ctx, s.query, remaining.Range, rowsPerRange)
		}
		if err != nil || isPacked || remaining.IsNull || remaining.isScanned {
			return err
		}
		next, err := db.ReadNextRange(ctx, s.query.Narrow(remaining.Range), source.Range{Column: remaining.Column}, rowsPerRange)
		if !next.IsLast() {
			covered.Upper = next.Upper
		}
		return err
	})
	if err != nil {
		return covered, err
	}
	scanned := segment{Range: covered, isScanned: true}
	if isPacked {
		scanned.digest = xxh3.Hash128Seed(ids.Data, uint64(ids.Count))
	}
	s.senderMu.Lock()
	defer s.senderMu.Unlock()
	s.sender.counts.ranges = append(s.sender.counts.ranges, scanned)
	switch {
	case !isPacked:
		return covered, s.sender.sendRows(ctx, db, s.query.Narrow(covered).Select(s.itemTemplate.buildSelectList(), ""))
	case scanned.digest == remaining.digest:
		return covered, s.sender.skipItems(ctx, ids.Count)
	}
	return covered, s.sender.sendPackedIDs(ctx, ids)
}
