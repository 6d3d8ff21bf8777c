package bloomrebuild

import (
	"context"
	"database/sql/driver"
	"math"

	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/source"
)

const (
	// batchesInFlight lets reading continue while earlier batches are hashed or sent.
	batchesInFlight = 16
	// maxBatchBytes ends a batch of unusually long items early.
	maxBatchBytes = 256 << 10
)

// scanRequest is one read of the query, or of a part of it.
type scanRequest struct {
	// query selects the items' columns.
	query source.Query
	// unthrottledRows is the number of initial rows that are exempt from the rate limits.
	unthrottledRows int64
	// isFullScan is set if query has all rows of the job's query, so that it may be read in ranges.
	isFullScan bool
	// knownRanges are those of an earlier full scan, whose items the consumer does not need again.
	knownRanges []segment
}

// scanCounts is the result of a scan.
type scanCounts struct {
	// nullCount is the number of rows that gave no item because of a NULL.
	itemCount, nullCount int64
	// maxInteger is the highest value in the first column, if that holds integers.
	maxInteger int64
	// ranges is empty if the query was read in one transaction.
	ranges []segment
}

func (s *session) buildFullScan() scanRequest {
	return scanRequest{query: s.query.Select(s.itemTemplate.buildSelectList(), ""), isFullScan: true}
}

// scanItems runs request in snapshots that include every commit of the primary. It calls consume on another goroutine, with one
// batch at a time.
func (s *session) scanItems(ctx context.Context, request scanRequest, consume func(context.Context, *itemBatch) error) (scanCounts, error) {
	err := s.db.WaitForReplay(ctx)
	segments := request.knownRanges
	if err == nil && request.isFullScan && len(segments) == 0 {
		segments, err = s.planSegments(ctx)
	}
	if err != nil {
		return scanCounts{}, err
	}
	full, free := make(chan *itemBatch, batchesInFlight), make(chan *itemBatch, batchesInFlight)
	for range batchesInFlight - 1 {
		free <- &itemBatch{}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		for b := range full {
			if err := consume(ctx, b); err != nil {
				return err
			}
			free <- b
		}
		return nil
	})
	sender := &batchSender{
		session: s, unthrottledRows: request.unthrottledRows, full: full, free: free,
		batch: &itemBatch{}, batchSize: s.env.RateLimiter.GetStepSize(), counts: scanCounts{maxInteger: math.MinInt64},
	}
	group.Go(func() (err error) {
		defer close(full)
		if !request.isFullScan || len(segments) == 0 {
			err = sender.sendRows(ctx, s.db, request.query)
		} else {
			err = s.readSegments(ctx, segments, sender)
		}
		if err != nil || sender.batchRowCount == 0 {
			return err
		}
		return sender.sendBatch(ctx)
	})
	err = group.Wait()
	return sender.counts, err
}

// batchSender takes batches from free, fills them and sends them to full, within the rate limits. A send on either channel
// never blocks.
type batchSender struct {
	*session
	unthrottledRows int64
	full            chan<- *itemBatch
	free            <-chan *itemBatch
	batch           *itemBatch
	// batchRowCount includes the rows that gave no item.
	batchSize, batchRowCount int
	counts                   scanCounts
}

func (b *batchSender) sendRows(ctx context.Context, db *source.DB, query source.Query) error {
	return db.Read(ctx, query, func(row []driver.Value) error {
		if id, isInteger := row[0].(int64); isInteger {
			b.counts.maxInteger = max(b.counts.maxInteger, id)
		}
		if err := b.itemTemplate.checkNumericScale(row); err != nil {
			return err
		}
		b.batch.addRow(&b.itemTemplate, row)
		return b.endRow(ctx)
	})
}

func (b *batchSender) sendPackedIDs(ctx context.Context, ids source.PackedIDs) error {
	for ids.Count > 0 {
		b.counts.maxInteger = max(b.counts.maxInteger, b.batch.addPackedID(&b.itemTemplate, &ids))
		if err := b.endRow(ctx); err != nil {
			return err
		}
	}
	return nil
}

// skipItems counts items that were read and need not be sent.
func (b *batchSender) skipItems(ctx context.Context, itemCount int) error {
	b.counts.itemCount += int64(itemCount)
	return b.env.RateLimiter.Wait(ctx, itemCount)
}

func (b *batchSender) endRow(ctx context.Context) error {
	if b.batchRowCount++; b.batchRowCount < b.batchSize && len(b.batch.text) < maxBatchBytes {
		return nil
	}
	return b.sendBatch(ctx)
}

func (b *batchSender) sendBatch(ctx context.Context) error {
	b.counts.itemCount += int64(b.batch.len())
	b.counts.nullCount += int64(b.batchRowCount - b.batch.len())
	b.full <- b.batch
	if b.counts.itemCount+b.counts.nullCount > b.unthrottledRows {
		if err := b.env.RateLimiter.Wait(ctx, b.batchRowCount); err != nil {
			return err
		}
	}
	select {
	case b.batch = <-b.free:
		b.batch.reset()
		b.batchSize, b.batchRowCount = b.env.RateLimiter.GetStepSize(), 0 // the limits can change during a run
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (s *session) countRows(ctx context.Context) (int64, error) {
	return retryQuery(ctx, s, func() (int64, error) { return s.db.CountRows(ctx, s.query) })
}
