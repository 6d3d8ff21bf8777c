package cache

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/jobs"
)

const (
	// maxWeight limits the keys plus elements of a batch to about a millisecond of server time.
	maxWeight = 1000
	// In-flight batches count against maxmemory, so a batch is limited to bytesPerKey times its key limit.
	bytesPerKey = 384
	// A transaction has fewer keys: just after Redis doubles its hash tables, each key costs a few page faults.
	maxTransactionKeys = 400

	// minBatchesInFlight saturate a low-latency link. More would only delay the application's commands.
	minBatchesInFlight = 2
	// minWriters keep that many batches encoded. Each batchTime of round-trip time needs one more of both.
	minWriters = 5
	maxWriters = 48
	batchTime  = 400 * time.Microsecond
	// Where the connection budget allows fewer batch writers than the link needs, batches grow by up to this factor.
	maxBatchScale = 3
	// Each batch that completes within fastBatchTime allows writersPerFastBatch more writers. On a low-bandwidth link, more
	// writers would only queue until they time out.
	writersPerFastBatch = 3
	fastBatchTime       = 200 * time.Millisecond
)

// Handler processes a batch. It may reorder and modify the entries, but must not retain them.
type Handler func(ctx context.Context, writer *BatchWriter, entries []Entry) error

// Stream groups entries into batches, and passes them to concurrent batch writers.
type Stream struct {
	target *Target
	handle Handler
	ctx    context.Context
	cancel context.CancelCauseFunc

	// pendingBatch is nil while it would be empty, so that an idle stream holds no buffer.
	pendingBatch *batch
	fullBatches  chan *batch
	writerCount  int
	maxWriters   int
	// batchScale multiplies the limits of a batch, and rises to maxBatchScale.
	batchScale, maxBatchScale int
	fastBatchCount            atomic.Int64
	writers                   sync.WaitGroup
	stagingKeys               []*StagingKey
}

type batch struct {
	entries []Entry
	// buffer holds the entries' keys and values.
	buffer []byte
	weight int
}

// NewStream starts a stream, which must be closed. Batches are handled in no particular order.
func (t *Target) NewStream(ctx context.Context, handle Handler) *Stream {
	s := &Stream{target: t, handle: handle, fullBatches: make(chan *batch)}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	neededWriters := min(minWriters+t.countLatencyBatches()+len(t.Info), maxWriters)
	connectionCount := t.CountBulkConnections()
	// Two more batch writers encode their batches while the others wait for replies.
	s.maxWriters = min(neededWriters, connectionCount+2)
	s.batchScale, s.maxBatchScale = 1, min(1+int(t.roundTrip/batchTime)/connectionCount, maxBatchScale)
	return s
}

// countLatencyBatches returns how many batches the link itself holds. Each shard of a Cluster needs its own.
func (t *Target) countLatencyBatches() int { return len(t.Info) * int(t.roundTrip/batchTime) }

// Context is cancelled when a batch writer fails, so that the producer can stop.
func (s *Stream) Context() context.Context { return s.ctx }

// NewStagingKey starts a staging key for an entry that will be added. Close discards it.
func (s *Stream) NewStagingKey(key []byte, valueType jobs.Type) *StagingKey {
	stagingKey := s.target.NewStagingKey(s.ctx, key, valueType)
	s.stagingKeys = append(s.stagingKeys, stagingKey)
	return stagingKey
}

// Add queues a copy of entry. The data of a large collection is not copied, and must not change.
func (s *Stream) Add(entry Entry) error {
	weight, size := 1+entry.Value.Count, len(entry.Key)+len(entry.Value.Data)
	maxKeys := s.target.maxBatchKeys * s.batchScale
	if b := s.pendingBatch; b != nil && (len(b.entries) >= maxKeys || b.weight+weight > maxWeight*s.batchScale || len(b.buffer)+size > maxKeys*bytesPerKey) {
		if err := s.Flush(); err != nil {
			return err
		}
	}
	if s.pendingBatch == nil {
		s.pendingBatch = batchPool.Get().(*batch)
	}
	b := s.pendingBatch
	entry.Key = b.copyBytes(entry.Key)
	if !entry.Value.IsLarge() {
		entry.Value.Data = b.copyBytes(entry.Value.Data)
	}
	b.entries, b.weight = append(b.entries, entry), b.weight+weight
	return nil
}

// batchPool outlives a stream, since a run has one for each range.
var batchPool = sync.Pool{New: func() any { return &batch{} }}

func (b *batch) release() {
	clear(b.entries) // they may refer to large collections
	*b = batch{entries: b.entries[:0], buffer: b.buffer[:0]}
	batchPool.Put(b)
}

func (b *batch) copyBytes(data []byte) []byte {
	b.buffer = append(b.buffer, data...)
	return b.buffer[len(b.buffer)-len(data) : len(b.buffer) : len(b.buffer)]
}

// Flush submits the pending batch, without waiting for its handler.
func (s *Stream) Flush() error {
	if err := context.Cause(s.ctx); err != nil || s.pendingBatch == nil {
		return err
	}
	select {
	case s.fullBatches <- s.pendingBatch:
	default:
		if s.writerCount < min(s.maxWriters, minWriters+writersPerFastBatch*int(s.fastBatchCount.Load())) {
			s.writerCount++
			s.writers.Go(s.runWriter)
		}
		select {
		case s.fullBatches <- s.pendingBatch:
		case <-s.ctx.Done():
			return context.Cause(s.ctx)
		}
	}
	s.batchScale = min(s.maxBatchScale, 1+int(s.fastBatchCount.Load())/minWriters)
	s.pendingBatch = nil
	return nil
}

// handleBatch converts a panic of the handler to an error, since no caller can recover one in a worker goroutine.
func (s *Stream) handleBatch(writer *BatchWriter, entries []Entry) (err error) {
	defer recovery.CapturePanic(&err)
	return s.handle(s.ctx, writer, entries)
}

func (s *Stream) runWriter() {
	writer := &BatchWriter{target: s.target}
	for b := range s.fullBatches {
		start := time.Now()
		if err := s.handleBatch(writer, b.entries); err != nil {
			s.cancel(err)
			return
		}
		// A batch writer's first batch also connects, which takes a few round trips.
		if time.Since(start) < fastBatchTime+6*s.target.roundTrip {
			s.fastBatchCount.Add(1)
		}
		b.release()
	}
}

// Close waits for the submitted batches, and discards the pending one.
func (s *Stream) Close() error {
	close(s.fullBatches)
	s.writers.Wait()
	err := context.Cause(s.ctx)
	s.cancel(nil)
	for _, stagingKey := range s.stagingKeys {
		stagingKey.Discard(s.ctx)
	}
	return err
}

// FlushAndClose submits the pending batch, and closes the stream.
func (s *Stream) FlushAndClose() error {
	err := s.Flush()
	return cmp.Or(err, s.Close())
}
