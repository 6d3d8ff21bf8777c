package bloomrebuild

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/preheat/preheat/internal/filter"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// cursor finds the newest rows by an increasing column. It is fast but can miss rows: a transaction can commit long after it
// was assigned its value.
type cursor struct {
	source.Cursor
	// isInferred is set if the job has no `since` and the column is its integer ID, which is not known to increase.
	isInferred bool
	overlap    int64
	// isSlow is set if the last read exceeded slowReadThreshold: the overlap has many rows, or the column has no index.
	isSlow bool
}

// newCursor returns nil if the job has neither `since` nor an integer ID.
func newCursor(job *jobs.Bloom, query source.Query, columns source.Columns, it itemTemplate) (_ *cursor, err error) {
	c := &cursor{overlap: job.OverlapCount}
	var column source.Column
	switch {
	case job.Since != "":
		if column, err = columns.Find(job.Since); err != nil {
			return nil, fmt.Errorf("since: %w", err)
		}
	case len(it.columns) == 1 && it.columns[0].IsInteger():
		column, c.isInferred = it.columns[0], true
	default:
		return nil, nil
	}
	var isSupported bool
	if c.Cursor, isSupported = source.NewCursor(query, column); !isSupported {
		return nil, fmt.Errorf("since: column %q must hold numbers, timestamps or dates", column.Name)
	}
	if c.IsTemporal() {
		c.overlap = job.Overlap.Milliseconds()
	}
	return c, nil
}

func (s *session) readMark(ctx context.Context) (string, error) {
	return retryQuery(ctx, s, func() (string, error) { return s.db.ReadMark(ctx, s.cursor.Cursor) })
}

// updateSinceMark sets the mark of a `since` column, which a full scan does not read.
func (s *session) updateSinceMark(ctx context.Context) (err error) {
	if s.cursor != nil && !s.cursor.isInferred {
		s.cursor.Mark, err = s.readMark(ctx)
	}
	return err
}

// updateInferredMark sets the mark of an integer ID.
func (s *session) updateInferredMark(counts scanCounts) {
	if s.cursor != nil && s.cursor.isInferred && counts.itemCount > 0 {
		s.cursor.Mark = strconv.FormatInt(counts.maxInteger, 10)
	}
}

const (
	// maxNewestRows limits a cursor read. The full scan that follows finds any further rows.
	maxNewestRows = 100_000
	// unthrottledNewestRows are exempt from the rate limit, since after a swap the filter reports existing IDs as absent
	// until they are added.
	unthrottledNewestRows = 10_000
	// After a read slower than slowReadThreshold, the next one first reads 1/shortOverlapDivisor of the overlap.
	slowReadThreshold   = 20 * time.Millisecond
	shortOverlapDivisor = 100
)

// roundTripsPerRead includes the wait for the previous transaction's rollback.
const roundTripsPerRead = 4

// getReadLatency returns the time of a read that the network takes, which a narrower read would not save.
func (s *session) getReadLatency() time.Duration { return roundTripsPerRead * s.minQueryTime }

// addNewestRows inserts the newest rows into target, and advances the mark. It reports whether it sent any item.
func (s *session) addNewestRows(ctx context.Context, target *filter.Filter) (hasSent bool, err error) {
	c := s.cursor
	if c == nil {
		return false, nil
	}
	overlaps := []int64{c.overlap}
	if c.isSlow {
		overlaps = []int64{c.overlap / shortOverlapDivisor, c.overlap}
	}
	var counts scanCounts
	for _, overlap := range overlaps {
		start, query := time.Now(), c.SelectNewest(s.itemTemplate.buildSelectList(), overlap, maxNewestRows)
		var hasSentInScan bool
		if counts, hasSentInScan, err = s.insertRows(ctx, scanRequest{query: query, unthrottledRows: unthrottledNewestRows}, target); err != nil {
			return hasSent, err
		}
		hasSent, c.isSlow = hasSent || hasSentInScan, time.Since(start) > slowReadThreshold+s.getReadLatency()
	}
	s.updateInferredMark(counts)
	return hasSent, s.updateSinceMark(ctx)
}

// addNewestRowsFromRecord is addNewestRows on the live filter, from the stored mark of a `since` column.
func (s *session) addNewestRowsFromRecord(ctx context.Context, stored record) error {
	if s.job.Since == "" || stored.Since != s.job.Since {
		return nil
	}
	s.cursor.Mark = stored.Mark
	_, err := s.addNewestRows(ctx, s.live)
	return err
}
