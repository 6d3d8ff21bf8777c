package load

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/load/keyset"
	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/spool"
)

// A scope that does not fit in memory is split during its first read:
//
//  1. The first keys form the head part, which is loaded while they are read.
//  2. The rows of all other keys go to the spool, in buckets by the hash of the key.
//  3. At the end of the read, the buckets are combined into further parts, which take turns in memory.
//
// Each part then works as if it were alone. A later read starts once every unfinished part has asked
// for one, so the query runs once for all of them, in a snapshot that is newer than all their writes.

const (
	bucketCount = 256
	maxHeadKeys = 100_000
	// A part that is combined from buckets ends at either limit.
	maxPartBytes = 8 << 20
	maxPartRows  = 40_000
)

// indexPool passes the memory of one range's index to the next.
var indexPool = sync.Pool{New: func() any { return &KeyIndex{} }}

// errRangeTooLarge restarts the read of a range in which many rows have the same value, with routing.
var errRangeTooLarge = retry.MarkTransient(errors.New("a range does not fit in memory, and is read again through the spool"))

// scopeReader reads one scope for all of its parts.
type scopeReader struct {
	loader *Loader
	scope  Scope
	// waitingParts holds the index of each part that waits for a read.
	waitingParts *spool.Store
	// permits has an element for each part in memory, apart from the head.
	permits   chan struct{}
	startPart func(*Part)
	producers sync.WaitGroup
	// abort cancels all parts, also those that have not started.
	abort context.CancelCauseFunc

	// Only one read runs at a time, and it alone uses these fields.
	head     *Part
	headKeys keyset.HashMap
	// isRouting is true while rows may belong to another part than the head. A range starts without, since it seldom needs it.
	isRouting, maySplit bool
	// partByBucket is nil until the scope is split.
	partByBucket []*Part
	// firstCounts is nil until a read has completed.
	firstCounts *RowCounts

	// hasSlowFirstRow is true if the first read waited minSlowRankingDelay for its first row.
	hasSlowFirstRow atomic.Bool
	// isReadUnlimited is true if the current read omits the query's LIMIT.
	isReadUnlimited atomic.Bool

	mu sync.Mutex
	// partCount counts the unfinished parts.
	partCount int
	// hasOverflowed is true from errRangeTooLarge until the next read.
	hasOverflowed bool
	// nextRead is nil unless a part waits for the others to join it. lastRead was started before it.
	nextRead, lastRead *sharedRead
}

func (l *Loader) newScopeReader(scope Scope, maySplit bool) *scopeReader {
	return &scopeReader{loader: l, scope: scope, maySplit: maySplit, isRouting: maySplit && !scope.isRange(), permits: make(chan struct{}, maxConcurrentParts-1)}
}

// forEachPart calls apply concurrently for each part, and returns the size of the first complete read.
func (r *scopeReader) forEachPart(ctx context.Context, apply partFunc) (RowCounts, error) {
	r.waitingParts = spool.NewStore(0)
	defer r.waitingParts.Close()
	ctx, r.abort = context.WithCancelCause(ctx)
	defer r.abort(nil)
	group, ctx := errgroup.WithContext(ctx)
	r.startPart = func(part *Part) {
		group.Go(func() (err error) {
			defer r.finishPart(part)
			defer recovery.CapturePanic(&err)
			if !part.isHead {
				r.permits <- struct{}{}
				defer func() { <-r.permits }()
			}
			if err := context.Cause(ctx); err != nil {
				return err
			}
			return apply(ctx, part)
		})
	}
	r.head, r.partCount = &Part{reader: r, isHead: true}, 1
	if r.scope.isRange() {
		r.head.KeyIndex = *indexPool.Get().(*KeyIndex)
	}
	r.startPart(r.head)
	err := group.Wait()
	if r.producers.Wait(); r.firstCounts == nil {
		return RowCounts{}, err
	}
	return *r.firstCounts, err
}

func (r *scopeReader) finishPart(part *Part) {
	if part.firstRead != nil {
		r.leaveRead(part.firstRead, part)
	}
	if r.scope.isRange() && part.Len() <= maxPartRows {
		index := part.KeyIndex
		index.reset()
		indexPool.Put(&index)
	}
	part.KeyIndex, part.states, part.survivesFailure = KeyIndex{}, nil, nil
	r.mu.Lock()
	defer r.mu.Unlock()
	r.partCount--
	r.startReadIfJoined()
}

// joinRead adds part to the next read. It must call leaveRead.
func (r *scopeReader) joinRead(ctx context.Context, part *Part, scan Scan) *sharedRead {
	values, canLookUp := r.loader.listLookupValues(scan)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.hasOverflowed {
		// The keys that the head has loaded remain its own.
		for id := range part.Len() {
			r.headKeys.Set(xxh3.Hash(part.GetKey(id)), 1)
		}
		r.hasOverflowed, r.isRouting = false, true
	}
	if r.nextRead == nil {
		r.nextRead = newSharedRead(r)
	}
	read := r.nextRead
	read.addPart(ctx, part, scan, values, canLookUp)
	r.startReadIfJoined()
	return read
}

func (r *scopeReader) startReadIfJoined() {
	read, previous := r.nextRead, r.lastRead
	if read == nil || len(read.parts) < r.partCount {
		return
	}
	r.nextRead, r.lastRead = nil, read
	ctx := read.newContext()
	r.producers.Go(func() {
		if previous != nil {
			<-previous.done // it has no parts left, and so is cancelled
		}
		read.produceRows(ctx)
		<-read.released
		read.store.Close()
	})
}

// leaveRead cancels a read, and frees it, when its last part leaves.
func (r *scopeReader) leaveRead(read *sharedRead, part *Part) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if delete(read.parts, part); len(read.parts) > 0 {
		return
	}
	if read == r.nextRead {
		r.nextRead = nil
		return
	}
	read.cancel()
	close(read.released)
}

// splitScope follows the first complete read, and makes parts of its buckets.
func (r *scopeReader) splitScope(read *sharedRead) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(read.parts) == 0 {
		return // the head has failed
	}
	if r.firstCounts = new(read.counts); !r.isRouting {
		return
	}
	parts := []*Part{{reader: r, firstRead: read}}
	var byteCount, rowCount int64
	for bucket, queue := range read.buckets {
		if queue != nil {
			byteCount, rowCount = byteCount+queue.GetByteCount(), rowCount+read.bucketRowCounts[bucket]
			if last := parts[len(parts)-1]; len(last.buckets) > 0 && (byteCount > maxPartBytes || rowCount > maxPartRows) {
				parts, byteCount, rowCount = append(parts, &Part{reader: r, firstRead: read}), queue.GetByteCount(), read.bucketRowCounts[bucket]
			}
		}
		parts[len(parts)-1].buckets = append(parts[len(parts)-1].buckets, bucket)
	}
	if len(parts) == 1 {
		r.head.buckets, r.isRouting, r.headKeys = parts[0].buckets, false, keyset.HashMap{}
		return
	}
	r.partByBucket = make([]*Part, bucketCount)
	for _, part := range parts {
		for _, bucket := range part.buckets {
			r.partByBucket[bucket] = part
		}
		read.parts[part] = true
		r.partCount++
		r.startPart(part)
	}
}
