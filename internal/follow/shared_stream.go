package follow

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/internal/source/replication"
)

const (
	// maxStreamLag is the lag at which a stream is dropped, so that a process that cannot keep up holds no WAL.
	maxStreamLag = time.Minute
	// positionTolerance covers a flush position in the middle of a record, which the stream cannot reach yet.
	positionTolerance = 64 << 10
	// recentTransactionCount is well above the number of commits that can wait for a synchronous standby at once.
	recentTransactionCount = 8192
)

// sharedStream passes the changes of one database to the queues of its jobs. It implements replication.Handler.
type sharedStream struct {
	// ctx ends with the stream, and its cause is the stream's error.
	ctx    context.Context
	cancel context.CancelCauseFunc
	pool   *connectionPool
	// started is closed once connection is set.
	started    chan struct{}
	connection atomic.Pointer[replication.Stream]
	// replacementSignal has a value if the current transaction may be covered by reloads.
	replacementSignal chan struct{}

	mu            sync.Mutex
	queuesByTable map[uint32][]*changeQueue
	queues        []*changeQueue
	unsubscribeAt time.Time
	// transactionIDs are the latest transactions. The last is the current one, and changedQueues have a change of it.
	transactionIDs  []uint32
	changedQueues   []*changeQueue
	isInTransaction bool
	// samples are the server's WAL positions that the stream has not reached, and caughtUpAt the time of the last that it has.
	samples    []positionSample
	caughtUpAt time.Time
}

type positionSample struct {
	position  uint64
	sampledAt time.Time
}

func newSharedStream(ctx context.Context, pool *connectionPool) *sharedStream {
	s := &sharedStream{pool: pool, started: make(chan struct{}), replacementSignal: make(chan struct{}, 1), queuesByTable: map[uint32][]*changeQueue{}}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	return s
}

func (s *sharedStream) openConnection(ctx context.Context) (*replication.Stream, error) {
	config, err := s.pool.settings.LoadReplicationConfig()
	if err != nil {
		return nil, err
	}
	return replication.OpenStream(ctx, config, s.pool.settings.GetPublication())
}

// runStream returns the error that has ended the stream.
func (s *sharedStream) runStream() error {
	defer s.pool.closeIdleConnections() // after a failover they may be on the former primary
	connection, err := s.openConnection(s.ctx)
	if err != nil {
		return err
	}
	s.connection.Store(connection)
	defer func() { s.connection.Load().Close() }()
	if err := s.checkSlot(); err != nil {
		return err
	}
	s.caughtUpAt = time.Now()
	close(s.started)
	defer startGoroutine(s.ctx, func(context.Context) { s.cancel(s.monitorSlot()) })()
	for {
		replacement, err := s.receiveChanges(connection)
		if connection.Close(); replacement == nil {
			s.cancel(err) // ends monitorSlot
			return err
		}
		connection = replacement
		s.requestReloads()
	}
}

func (s *sharedStream) monitorSlot() (err error) {
	for err == nil {
		if err = retry.WaitForTick(s.ctx, replication.StatusInterval); err == nil {
			err = s.checkSlot()
		}
		if lag := s.getLag(); err == nil && lag > maxStreamLag {
			err = fmt.Errorf("the stream was dropped, because it was over %s behind", maxStreamLag)
		}
	}
	return err
}

// checkSlot checks that the stream comes from the server that answers the queries, and samples that server's WAL position.
func (s *sharedStream) checkSlot() error {
	var slot source.SlotStatus
	connection, sampledAt := s.connection.Load(), time.Now()
	err := s.pool.withDB(s.ctx, func(db *source.DB) (err error) {
		slot, err = db.ReadSlotStatus(s.ctx, connection.SlotName)
		return err
	})
	if err != nil || connection != s.connection.Load() {
		return err
	}
	if !slot.IsActive {
		return errors.New("the database that answers queries does not have the stream's slot: it was restarted or replaced, " +
			"or replication_url names another database")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.samples = append(s.samples, positionSample{slot.FlushPosition, sampledAt})
	return connection.CheckStandbyNames(slot.SynchronousStandbyNames)
}

// getLag returns a lower bound of the age of the oldest commit that has not arrived. It must follow the start.
func (s *sharedStream) getLag() time.Duration {
	position, receivedAt := s.connection.Load().GetProgress()
	s.mu.Lock()
	defer s.mu.Unlock()
	for ; len(s.samples) > 0 && s.samples[0].position <= position+positionTolerance; s.samples = s.samples[1:] {
		s.caughtUpAt = s.samples[0].sampledAt
	}
	return max(max(time.Since(s.caughtUpAt), time.Since(receivedAt))-2*replication.StatusInterval, 0)
}

func (s *sharedStream) addQueue(queue *changeQueue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queues = append(s.queues, queue)
	queue.addTransactions(s.transactionIDs)
	for tableOID := range queue.pathsByTable {
		s.queuesByTable[tableOID] = append(s.queuesByTable[tableOID], queue)
	}
}

func (s *sharedStream) removeQueue(queue *changeQueue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	isRemoved := func(other *changeQueue) bool { return other == queue }
	s.queues, s.unsubscribeAt = slices.DeleteFunc(s.queues, isRemoved), time.Now()
	for tableOID := range queue.pathsByTable {
		s.queuesByTable[tableOID] = slices.DeleteFunc(s.queuesByTable[tableOID], isRemoved)
	}
}

func (s *sharedStream) isUnusedFor(duration time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.queues) == 0 && time.Since(s.unsubscribeAt) >= duration
}

func (s *sharedStream) getTransactionID() uint32 { return s.transactionIDs[len(s.transactionIDs)-1] }

func (s *sharedStream) BeginTransaction(transactionID uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.isInTransaction = true
	s.transactionIDs = append(s.transactionIDs[max(len(s.transactionIDs)-recentTransactionCount, 0):], transactionID)
}

func (s *sharedStream) NeedsTable(tableOID uint32) (isNeeded bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, queue := range s.queuesByTable[tableOID] {
		queue.changeCount.Add(1)
		isNeeded = isNeeded || !queue.isCoveredByReload(s.getTransactionID())
	}
	return isNeeded
}

func (s *sharedStream) HandleChange(change replication.Change) {
	s.mu.Lock()
	defer s.mu.Unlock()
	hasOverflowed := false
	s.forEachQueue(change.GetTableOID(), func(queue *changeQueue) {
		hasOverflowed = queue.addChange(s.getTransactionID(), change) || hasOverflowed
	})
	if hasOverflowed && s.isTransactionCovered() {
		retry.SendSignal(s.replacementSignal)
	} else if hasOverflowed {
		s.notifyChangedQueues() // a reload need not wait for the rest of the transaction
	}
}

func (s *sharedStream) HandleTruncate(tableOID uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forEachQueue(tableOID, func(queue *changeQueue) { queue.addTruncate(s.getTransactionID()) })
}

func (s *sharedStream) EndTransaction() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.notifyChangedQueues()
	s.isInTransaction, s.changedQueues = false, slices.Delete(s.changedQueues, 0, len(s.changedQueues))
}

// forEachQueue needs s.mu, as notifyChangedQueues does.
func (s *sharedStream) forEachQueue(tableOID uint32, change func(*changeQueue)) {
	for _, queue := range s.queuesByTable[tableOID] {
		if change(queue); !slices.Contains(s.changedQueues, queue) {
			s.changedQueues = append(s.changedQueues, queue)
		}
	}
}

func (s *sharedStream) notifyChangedQueues() {
	for _, queue := range s.changedQueues {
		retry.SendSignal(queue.signal)
	}
}
