package load

import (
	"context"
	"database/sql/driver"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/encode"
	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/internal/spool"
)

// maxSpoolMemory is how much of one read is kept out of the temporary file.
const maxSpoolMemory = 4 << 20

// sharedRead is one run of a scope's query, whose rows go through the spool to the parts that have joined it.
// So no rate limit and no slow writer keeps a transaction open.
type sharedRead struct {
	reader *scopeReader
	// parts is guarded by reader.mu. The request is fixed once the read has started.
	parts   map[*Part]bool
	request readRequest
	cancel  context.CancelFunc
	// released is closed when the last part has left.
	released chan struct{}

	store           *spool.Store
	head            *spool.Queue
	buckets         [bucketCount]*spool.Queue
	bucketRowCounts [bucketCount]int64
	// done is closed when counts and err are set, and the buckets are complete.
	done   chan struct{}
	counts RowCounts
	err    error
}

// readRequest is the union of what the parts need.
type readRequest struct {
	// scan and ctx are those of the last part to join.
	scan Scan
	ctx  context.Context
	// deadline is the latest of the parts'; zero if one has none.
	deadline     time.Time
	needsAllRows bool
	needsLimit   bool
	lookupValues []string
	// receivers are the parts at the start of the read.
	receivers map[*Part]bool
}

func newSharedRead(reader *scopeReader) *sharedRead {
	store := spool.NewStore(maxSpoolMemory)
	return &sharedRead{
		reader: reader, parts: map[*Part]bool{}, store: store, head: store.NewQueue(),
		released: make(chan struct{}), done: make(chan struct{}),
	}
}

func (r *sharedRead) addPart(ctx context.Context, part *Part, scan Scan, lookupValues []string, canLookUp bool) {
	request := &r.request
	if deadline, _ := ctx.Deadline(); request.ctx == nil || deadline.IsZero() || !request.deadline.IsZero() && deadline.After(request.deadline) {
		request.deadline = deadline
	}
	r.parts[part], request.scan, request.ctx = true, scan, ctx
	request.needsLimit = request.needsLimit || !scan.mayOmitLimit
	if request.needsAllRows = request.needsAllRows || !canLookUp || len(request.lookupValues) > maxLookups; !request.needsAllRows {
		request.lookupValues = append(request.lookupValues, lookupValues...)
	}
}

// newContext returns the read's context, which outlives that of any one part.
func (r *sharedRead) newContext() (ctx context.Context) {
	r.request.receivers, ctx = maps.Clone(r.parts), context.WithoutCancel(r.request.ctx)
	if r.request.deadline.IsZero() {
		ctx, r.cancel = context.WithCancel(ctx)
	} else {
		ctx, r.cancel = context.WithDeadlineCause(ctx, r.request.deadline.Add(time.Second), context.DeadlineExceeded)
	}
	return ctx
}

func (r *sharedRead) buildQuery(l *Loader) source.Query {
	keyRange := r.reader.scope.Range
	query, list := source.NewJobQuery(l.Job).Narrow(keyRange), l.encoder.BuildSelectList()
	if r.request.scan.keysOnly {
		list = l.encoder.BuildKeySelectList()
	}
	switch {
	case r.hasVersions():
		return l.strategy.versioned.SelectRows(keyRange, list)
	case r.request.needsAllRows && l.Job.FindHotKeysParam() >= 0:
		column, _ := l.columns.Find(l.shape.Key.Columns[0]) // the encoder has checked it
		return query.SelectInArrayOrder(list, column, l.Job.FindHotKeysParam())
	case r.request.needsAllRows:
		return query.Select(list, "")
	}
	column, _ := l.findLookupColumn()
	return query.SelectWhereIn(list, column, slices.Compact(slices.Sorted(slices.Values(r.request.lookupValues))))
}

func (r *sharedRead) hasVersions() bool {
	return r.request.scan.withVersions && r.reader.loader.strategy.versioned != nil
}

// produceRows runs the query, and completes the read.
func (r *sharedRead) produceRows(ctx context.Context) {
	reader := r.reader
	if phase := r.request.scan.phase; phase != "" && !reader.scope.isRange() {
		expectedRowCount := int64(0)
		if r.request.needsAllRows && reader.firstCounts != nil {
			expectedRowCount = reader.firstCounts.Rows
		}
		reader.loader.RateLimiter.BeginPhase(phase, expectedRowCount)
	}
	r.err = r.spoolRows(ctx)
	for _, queue := range r.buckets {
		if queue != nil {
			queue.Close(nil)
		}
	}
	if r.err == nil && reader.firstCounts == nil {
		reader.splitScope(r)
	}
	if errors.Is(r.err, errRangeTooLarge) {
		reader.mu.Lock()
		reader.hasOverflowed = true
		reader.mu.Unlock()
	}
	close(r.done)
	r.head.Close(r.err)
}

func (r *sharedRead) spoolRows(ctx context.Context) (err error) {
	defer recovery.CapturePanic(&err)
	l := r.reader.loader
	encoder, err := l.newEncoder()
	if err != nil {
		return err
	}
	// Waiting for a writer at full speed is brief, and keeps wide rows out of the temporary file.
	// A read that will be split must not wait, since the other parts start only after it.
	mayWait := r.reader.scope.isRange() || r.reader.scope.Keys != nil || l.strategy.expectedRowCount <= maxHeadKeys
	shouldWait := func() bool { return mayWait && !l.RateLimiter.IsLimited() }
	hasVersions, key := r.hasVersions(), []byte(nil)
	return l.queryOnce(ctx, func(db *source.DB) error {
		query, err := r.chooseSettlingLookup(ctx, db, r.buildQuery(l))
		if err != nil {
			return err
		}
		startedAt := time.Now()
		return db.Read(ctx, query, func(values []driver.Value) error {
			if r.counts.Rows == 0 && r.reader.firstCounts == nil {
				r.reader.hasSlowFirstRow.Store(time.Since(startedAt) >= minSlowRankingDelay)
			}
			row := values[0].([]byte)
			encoder.SetRow(row)
			if r.counts.Rows++; encoder.IsNull() && l.shape.Null == nil {
				r.counts.NullRows++
			}
			if hasVersions {
				r.counts.checksum += source.GetRangeHash(row)
			}
			queue := r.head
			if r.reader.isRouting {
				queue, key = r.findQueue(encoder, key)
			} else if r.counts.Rows > maxHeadKeys && r.reader.maySplit && r.reader.firstCounts == nil {
				return errRangeTooLarge
			}
			if queue == r.head && (r.counts.Rows%64 == 0 || len(row) > 1024) {
				queue.WaitForConsumer(ctx, shouldWait)
			}
			if queue == nil {
				return nil
			}
			return queue.Append(row)
		})
	})
}

// findQueue returns the queue of the encoder's row, or nil if its part has not joined the read. It returns keyBuffer for reuse.
func (r *sharedRead) findQueue(encoder *encode.Encoder, keyBuffer []byte) (*spool.Queue, []byte) {
	reader := r.reader
	key, err := encoder.AppendKey(keyBuffer[:0], cache.Main)
	hash, maxKeys := xxh3.Hash(key), maxHeadKeys
	if encoder.IsGrouped() {
		maxKeys = 1 // a collection's size is not known before the last row
	}
	if reader.firstCounts == nil && reader.headKeys.Len() < maxKeys {
		reader.headKeys.Set(hash, 1)
		return r.head, key
	}
	// The head's scan reports a row that has no valid key.
	if err != nil || reader.headKeys.Get(hash) != 0 {
		if !r.request.receivers[reader.head] {
			return nil, key
		}
		return r.head, key
	}
	bucket := hash >> 56
	if reader.partByBucket != nil && !r.request.receivers[reader.partByBucket[bucket]] {
		return nil, key
	}
	if r.bucketRowCounts[bucket]++; r.buckets[bucket] == nil {
		r.buckets[bucket] = r.store.NewQueue()
	}
	return r.buckets[bucket], key
}
