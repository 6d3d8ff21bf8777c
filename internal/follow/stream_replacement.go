package follow

import (
	"context"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/source/replication"
)

// Once a transaction has changed so many rows that all jobs will reload, its other changes are of no use, and PostgreSQL
// spends a core on sending them. A stream cannot skip them, so a new one replaces it:
//
//  1. The reloads wait, and the old stream goes on.
//  2. A new stream opens. It has every later commit.
//  3. The old stream is closed, and the reloads start. They cover the commits in between.
//
// If step 2 fails, or the transaction ends first, the old stream stays.

const (
	// replacementDelay lets a transaction end that is cheaper to receive than a slot is to create.
	replacementDelay = 30 * time.Millisecond
	// replacementTimeout bounds step 2, which waits for the open transactions that have written.
	replacementTimeout = time.Second
)

// isTransactionCovered reports whether reloads replace the rest of the current transaction for all queues. s.mu must be held.
func (s *sharedStream) isTransactionCovered() bool {
	return s.isInTransaction && !slices.ContainsFunc(s.queues, func(queue *changeQueue) bool { return !queue.isCoveredByReload(s.getTransactionID()) })
}

func (s *sharedStream) needsReplacement() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.isTransactionCovered()
}

// waitForReplacement returns the stream that replaces the current one, or nil when ctx ends.
func (s *sharedStream) waitForReplacement(ctx context.Context) *replication.Stream {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-s.replacementSignal:
		}
		if retry.Sleep(ctx, replacementDelay) == nil && s.needsReplacement() {
			openCtx, cancel := context.WithTimeout(ctx, replacementTimeout)
			replacement, err := s.openConnection(openCtx)
			if cancel(); err == nil && s.needsReplacement() {
				return replacement
			} else if err == nil {
				replacement.Close()
			}
		}
		s.mu.Lock()
		s.notifyChangedQueues()
		s.mu.Unlock()
	}
}

// receiveChanges runs the current connection until it fails, or until it has a replacement, which the caller must close.
func (s *sharedStream) receiveChanges(connection *replication.Stream) (replacement *replication.Stream, err error) {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	stopWaiting := startGoroutine(ctx, func(ctx context.Context) {
		if replacement = s.waitForReplacement(ctx); replacement != nil {
			s.connection.Store(replacement) // before the old slot is dropped, which checkSlot would report
			cancel()
		}
	})
	err = connection.ReceiveChanges(ctx, s)
	stopWaiting()
	return replacement, err
}

// requestReloads covers the commits between two streams.
func (s *sharedStream) requestReloads() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.isInTransaction, s.changedQueues = false, nil
	for _, queue := range s.queues {
		queue.addReload(reasonBulk)
		retry.SendSignal(queue.signal)
	}
}
