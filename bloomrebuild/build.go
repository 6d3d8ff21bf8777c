package bloomrebuild

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/filter"
)

// minBufferedHashes is the number of hashes that are buffered before the image is allocated, so that a small filter is sized
// from its exact row count. Tests lower it.
var minBufferedHashes int64 = 1 << 20

const (
	// The planner's estimate is used once 1/estimateTrustDivisor of the estimated rows have been read, which bounds the
	// memory that an overestimate can allocate.
	estimateTrustDivisor = 8
	// maxScanCount bounds the scans of a query that keeps outgrowing its filter.
	maxScanCount = 3
)

// buildStagingFilter fills the staging key from a complete scan.
func (r *rebuild) buildStagingFilter(ctx context.Context, memory memoryLimit) error {
	if err := memory.checkFits(r.computeParameters(0)); err != nil {
		return err
	}
	canUpload, err := r.staging.supportsUpload(ctx)
	if err != nil {
		return err
	}
	rowCount, err := r.estimateRowCount(ctx, memory, !canUpload)
	if err != nil {
		return err
	}
	if err := r.updateSinceMark(ctx); err != nil {
		return err
	}
	fill := r.fillByInserts
	if canUpload {
		fill = r.fillImage
	}
	for scanCount := 1; ; scanCount++ {
		var counts scanCounts
		err := r.retry(ctx, func() (err error) {
			r.env.RateLimiter.BeginPhase("scanning", rowCount)
			r.sample = itemSample{}
			counts, err = fill(ctx, memory, rowCount)
			r.result.RowCount, r.result.NullRowCount = counts.itemCount, counts.nullCount
			return err
		})
		if err == nil {
			err = r.checkShrink(counts.itemCount, r.initial)
		}
		if err != nil {
			return err
		}
		rowCount = counts.itemCount
		r.updateInferredMark(counts)
		if r.isSizeAcceptable(r.staging.parameters, rowCount) || (scanCount > 1 && rowCount <= r.staging.parameters.Capacity) {
			break
		}
		if err := memory.checkFits(r.computeParameters(rowCount)); err != nil {
			return err
		}
		if scanCount == maxScanCount {
			return fmt.Errorf("size filter %q: each of %d scans exceeded the capacity, the last with %d rows; set capacity",
				r.job.Key, maxScanCount, rowCount)
		}
		r.env.Log.Info("scanning again for a filter of the right size", "rows", rowCount, "capacity", r.staging.parameters.Capacity)
	}
	r.recordScanWarnings()
	if !canUpload {
		return nil
	}
	return r.uploadImage(ctx)
}

// estimateRowCount returns the expected row count. It runs a count if the estimate exceeds memory, so that an oversized
// filter is refused before the scan, or if mustCount is set, for a server on which a second fill costs far more than a
// count.
func (r *rebuild) estimateRowCount(ctx context.Context, memory memoryLimit, mustCount bool) (rowCount int64, err error) {
	if rowCount = r.getLastRowCount(r.initial); rowCount == 0 && !mustCount {
		rowCount, err = retryQuery(ctx, r.session, func() (int64, error) { return r.db.EstimateRowCount(ctx, r.query) })
	}
	if err != nil || (!mustCount && memory.checkFits(r.computeParameters(rowCount)) == nil) {
		return rowCount, err
	}
	if rowCount, err = r.countRows(ctx); err != nil {
		return 0, err
	}
	return rowCount, memory.checkFits(r.computeParameters(rowCount))
}

// fillImage sets the bits in this process. A large filter is sized from estimatedRows, so that it is filled during the scan
// and the hashes need not be buffered.
func (r *rebuild) fillImage(ctx context.Context, memory memoryLimit, estimatedRows int64) (scanCounts, error) {
	r.freeImage()
	var buffered [][]filter.Hash
	var bufferedCount int64
	allocate := func(rowCount int64) error {
		r.staging.parameters = r.computeParameters(rowCount)
		err := memory.checkFits(r.staging.parameters)
		if err == nil {
			err = r.allocateImage(r.staging.parameters)
		}
		if err != nil {
			return err
		}
		for _, hashes := range buffered {
			r.image.Add(hashes...)
		}
		buffered = nil
		return nil
	}
	limit := minBufferedHashes
	switch scanned := max(r.result.RowCount, r.getLastRowCount(r.initial)); {
	case r.job.Capacity > 0:
		// The job's capacity overrides the planner's estimate, but not the row count of a scan.
		estimatedRows = min(estimatedRows, max(r.job.Capacity, scanned))
	case estimatedRows > scanned:
		limit = max(limit, estimatedRows/estimateTrustDivisor)
	}
	counts, err := r.scanItems(ctx, r.buildFullScan(), func(_ context.Context, b *itemBatch) error {
		r.sample.addBatch(b)
		if r.image != nil {
			r.image.Add(b.computeHashes(r.format)...)
			return nil
		}
		buffered = append(buffered, slices.Clone(b.computeHashes(r.format)))
		if bufferedCount += int64(b.len()); bufferedCount < limit {
			return nil
		}
		return allocate(max(bufferedCount, estimatedRows))
	})
	if err == nil && r.image == nil {
		err = allocate(counts.itemCount)
	}
	if err == nil {
		r.imageRanges = counts.ranges
	}
	return counts, err
}

// fillByInserts has the server set the bits.
func (r *rebuild) fillByInserts(ctx context.Context, _ memoryLimit, rowCount int64) (scanCounts, error) {
	if err := r.staging.reserveKey(ctx, r.computeParameters(rowCount)); err != nil {
		return scanCounts{}, err
	}
	r.sentChunks = nil
	var chunker itemChunker
	var addedCount int64
	sentChunks := sentChunkSet{}
	recordBatch := func(b *itemBatch) {
		r.sample.addBatch(b)
		sentChunks.recordBatch(&chunker, b)
	}
	counts, err := r.scanUnsentItems(ctx, r.buildFullScan(), recordBatch, func(ctx context.Context, items []string) error {
		newCount, err := r.insertTokens(ctx, r.staging.Filter, items)
		addedCount += newCount
		return err
	})
	if err != nil {
		return counts, err
	}
	r.sentChunks = sentChunks
	return counts, r.staging.checkItemCount(ctx, addedCount+int64(len(filter.Markers)))
}

// uploadImage adds the journal's entries to the image, and writes it to the staging key.
func (r *rebuild) uploadImage(ctx context.Context) error {
	r.env.RateLimiter.BeginPhase("uploading", 0)
	tokens, _, err := r.journal.readNewTokens(ctx)
	if err != nil {
		return err
	}
	for _, token := range tokens {
		if hash, ok := r.format.HashToken(token); ok && r.image.FindAbsent([]filter.Hash{hash}) != nil {
			r.image.Add(hash)
		}
	}
	return r.cache.Retry(ctx, func() error { return r.staging.uploadImage(ctx, r.image) })
}

func (r *rebuild) recordScanWarnings() {
	if r.job.Capacity > 0 && r.result.RowCount > r.job.Capacity {
		r.result.Warnings = append(r.result.Warnings, fmt.Sprintf("the query returned %d rows, more than the capacity of %d, "+
			"so the filter was sized for %d; raise or remove capacity", r.result.RowCount, r.job.Capacity, r.staging.parameters.Capacity))
	}
	if r.result.NullRowCount > 0 {
		r.result.Warnings = append(r.result.Warnings, fmt.Sprintf("%d rows were left out because %s is NULL",
			r.result.NullRowCount, strings.Join(r.itemTemplate.columns.ListNames(), " or ")))
	}
}

// slowCursorThreshold is the duration of a cursor read above which its column is assumed to have no index.
const slowCursorThreshold = 100 * time.Millisecond

// catchUpStaging adds the IDs that were created during the scan, so that few remain for after the swap. It returns the ID of
// the last journal entry that it added.
func (r *rebuild) catchUpStaging(ctx context.Context) (lastTakenID string, err error) {
	r.env.RateLimiter.BeginPhase("catching up", 0)
	start := time.Now()
	if r.hasCursorFoundIDs, err = r.addNewestRows(ctx, r.staging.Filter); err != nil {
		return "", err
	}
	if elapsed := time.Since(start); r.cursor != nil && r.cursor.isInferred && elapsed > max(slowCursorThreshold+r.getReadLatency(), start.Sub(r.startTime)/2) {
		r.cursor = nil // a cursor read costs as much as a full scan
	}
	tokens, lastTakenID, err := r.journal.readNewTokens(ctx)
	if err != nil {
		return "", err
	}
	_, err = r.insertTokens(ctx, r.staging.Filter, tokens)
	return lastTakenID, err
}
