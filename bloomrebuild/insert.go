package bloomrebuild

import (
	"context"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/filter"
)

// scanUnsentItems runs a scan, and calls send with the items that the server may be missing: those in neither the image nor
// sentChunks. onBatch, if not nil, receives every batch.
//
// The first items are sent immediately. Later ones are buffered for the duration of the previous round trip, so that a
// high-latency connection gets fewer and larger pipelines.
func (s *session) scanUnsentItems(ctx context.Context, request scanRequest, onBatch func(*itemBatch), send func(context.Context, []string) error) (scanCounts, error) {
	var pendingItems []string
	var nextFlushTime time.Time
	var chunker itemChunker
	flush := func(ctx context.Context, keepCount int) error {
		readyCount := len(pendingItems) - keepCount
		if readyCount == 0 {
			return nil
		}
		start := time.Now()
		err := send(ctx, pendingItems[:readyCount])
		pendingItems, nextFlushTime = slices.Delete(pendingItems, 0, readyCount), time.Now().Add(time.Since(start))
		return err
	}
	request.knownRanges = s.imageRanges
	counts, err := s.scanItems(ctx, request, func(ctx context.Context, b *itemBatch) error {
		if onBatch != nil {
			onBatch(b)
		}
		switch {
		case s.image != nil:
			for _, i := range s.image.FindAbsent(b.computeHashes(s.format)) {
				pendingItems = append(pendingItems, string(b.getItem(i)))
			}
		case s.sentChunks != nil:
			pendingItems = s.sentChunks.appendUnsent(pendingItems, &chunker, b)
		default:
			pendingItems = b.appendTo(pendingItems)
		}
		if len(pendingItems) < s.itemsPerPipeline && time.Now().Before(nextFlushTime) {
			return nil
		}
		return flush(ctx, chunker.length)
	})
	if err != nil {
		return counts, err
	}
	return counts, flush(ctx, 0)
}

// insertRows runs a scan and inserts its items into target. It reports whether it sent any. Inserts need no fence, since a
// delayed insert only sets bits.
func (s *session) insertRows(ctx context.Context, request scanRequest, target *filter.Filter) (counts scanCounts, hasSent bool, err error) {
	err = s.retry(ctx, func() error {
		counts, err = s.scanUnsentItems(ctx, request, nil, func(ctx context.Context, items []string) error {
			hasSent = true
			_, err := s.insertTokens(ctx, target, target.EncodeTokens(items))
			return err
		})
		return err
	})
	return counts, hasSent, err
}

// addAllRows puts every item of the query in the live filter.
func (s *session) addAllRows(ctx context.Context) (scanCounts, error) {
	counts, _, err := s.insertRows(ctx, s.buildFullScan(), s.live)
	return counts, err
}

// downloadBitmap copies a live bitmap into the image, where a lookup is about 100 times faster than on the server. Without
// the lease, a concurrent swap can make the copy a mix of two filters.
func (s *session) downloadBitmap(ctx context.Context, parameters filter.Parameters) error {
	if s.format != filter.Bitmap {
		return nil
	}
	if err := s.allocateImage(parameters); err != nil {
		return err
	}
	for offset := int64(0); offset < parameters.GetByteCount(); offset += chunkBytes {
		chunk, err := s.readRange(ctx, filter.HeaderBytes+offset, chunkBytes)
		if err != nil {
			return err
		}
		copy(s.image.Data[offset:], chunk)
	}
	return nil
}
