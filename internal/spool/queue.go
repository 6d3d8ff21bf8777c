package spool

import (
	"context"
	"encoding/binary"
	"sync"

	"github.com/preheat/preheat/internal/retry"
)

// Queue is a sequence of records. One goroutine may append while another drains it.
type Queue struct {
	store *Store
	// pending holds the records that only the producer sees, each after its uvarint length.
	pending []byte
	// byteCount is the size of all records that were appended.
	byteCount int64
	// produced and consumed wake a waiting Drain and WaitForConsumer.
	produced, consumed chan struct{}

	mu       sync.Mutex
	blocks   []block
	isClosed bool
	// closeErr is the argument of Close.
	closeErr error
	// isAbandoned is true once Drain has returned.
	isAbandoned bool
}

// NewQueue returns an empty queue.
func (s *Store) NewQueue() *Queue {
	return &Queue{store: s, produced: make(chan struct{}, 1), consumed: make(chan struct{}, 1)}
}

// Append copies record to the end of the queue.
func (q *Queue) Append(record []byte) error {
	q.pending = append(binary.AppendUvarint(q.pending, uint64(len(record))), record...)
	if q.byteCount += int64(len(record)); len(q.pending) < blockBytes {
		return nil
	}
	err := q.flushPending()
	q.pending = getBuffer()
	return err
}

// GetByteCount returns the total size of the records. Only the producer may call it before Close.
func (q *Queue) GetByteCount() int64 { return q.byteCount }

func (q *Queue) flushPending() error {
	if len(q.pending) == 0 {
		return nil
	}
	saved, err := q.store.saveBlock(q.pending)
	if q.pending = nil; err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.blocks = append(q.blocks, saved)
	retry.SendSignal(q.produced)
	return nil
}

// Close ends the queue. Drain returns err, which may be nil, after the last record.
func (q *Queue) Close(err error) {
	if flushErr := q.flushPending(); err == nil {
		err = flushErr
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.isClosed, q.closeErr = true, err
	retry.SendSignal(q.produced)
}

// Drain removes each record and passes it to visit, until the queue is closed and empty. A record is valid only during the call.
func (q *Queue) Drain(ctx context.Context, visit func(record []byte) error) error {
	defer func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.isAbandoned = true
		retry.SendSignal(q.consumed)
	}()
	for ctx.Err() == nil {
		q.mu.Lock()
		blocks, isClosed := q.blocks, q.isClosed
		q.blocks = q.blocks[min(len(blocks), 1):]
		q.mu.Unlock()
		switch {
		case len(blocks) > 0:
			next := blocks[0]
			blocks[0] = block{}
			retry.SendSignal(q.consumed)
			if err := q.store.visitBlock(next, visit); err != nil {
				return err
			}
			q.store.freeBlock(next)
		case isClosed:
			return q.closeErr
		default:
			waitForSignal(ctx, q.produced)
		}
	}
	return context.Cause(ctx)
}

// maxBacklogBlocks is enough that the producer and the consumer seldom wait for each other.
const maxBacklogBlocks = 64

// WaitForConsumer blocks the producer while Drain is far behind and shouldWait returns true.
func (q *Queue) WaitForConsumer(ctx context.Context, shouldWait func() bool) {
	for ctx.Err() == nil {
		q.mu.Lock()
		isBehind := len(q.blocks) > maxBacklogBlocks && !q.isAbandoned
		q.mu.Unlock()
		if !isBehind || !shouldWait() {
			return
		}
		waitForSignal(ctx, q.consumed)
	}
}

// Replay passes each record to visit, and keeps it. It must not run beside Append or Drain.
func (q *Queue) Replay(visit func(record []byte) error) error {
	for _, b := range q.blocks {
		if err := q.store.visitBlock(b, visit); err != nil {
			return err
		}
	}
	return visitRecords(q.pending, visit)
}

func visitRecords(data []byte, visit func(record []byte) error) error {
	for len(data) > 0 {
		size, n := binary.Uvarint(data)
		end := n + int(size)
		if err := visit(data[n:end:end]); err != nil {
			return err
		}
		data = data[end:]
	}
	return nil
}

func waitForSignal(ctx context.Context, channel chan struct{}) {
	select {
	case <-channel:
	case <-ctx.Done():
	}
}
