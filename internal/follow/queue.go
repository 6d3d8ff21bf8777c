package follow

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/preheat/preheat/internal/follow/mapping"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/source/replication"
)

// A reload is cheaper than a batch with over a tenth of the job's rows. Within these bounds, that is the limit of a batch.
const minKeyLimit, maxKeyLimit = 2000, 50_000

// changeBatch is the changes of some transactions, in which repeats collapse.
type changeBatch struct {
	// keys has tuples of key columns, and changedRows the values for each Lookup path.
	keys        tupleSet
	changedRows map[*mapping.Path]tupleSet
	tupleCount  int
	maxKeyCount int
	// reloadReason is set if a change needs a reload of the job.
	reloadReason reloadReason
	// transactionIDs must be visible before any of this is read.
	transactionIDs []uint32
	// receivedAt is when the first change arrived; zero for an empty batch.
	receivedAt time.Time
}

func newChangeBatch() *changeBatch {
	return &changeBatch{keys: tupleSet{}, changedRows: map[*mapping.Path]tupleSet{}}
}

func (b *changeBatch) isEmpty() bool { return b.receivedAt.IsZero() }

// replaceWithReload drops the tuples, since the reload follows their transactions.
func (b *changeBatch) replaceWithReload(reason reloadReason) {
	b.keys, b.changedRows, b.tupleCount = tupleSet{}, map[*mapping.Path]tupleSet{}, 0
	b.reloadReason = chooseReason(b.reloadReason, reason)
}

// changeQueue is one job's pending changes. The stream adds to it without ever waiting for the job.
type changeQueue struct {
	pathsByTable map[uint32][]*mapping.Path
	changeCount  *atomic.Int64
	// signal has a value if there may be a batch to take.
	signal chan struct{}

	mu      sync.Mutex
	pending *changeBatch
	// activeSince is receivedAt of the batch that is being applied.
	activeSince time.Time
	maxKeyCount int
	// transactionID is the latest transaction with a change, and transactionTupleCount the number of tuples that it has added.
	transactionID         uint32
	transactionTupleCount int
}

func newChangeQueue(paths []*mapping.Path, changeCount *atomic.Int64) *changeQueue {
	q := &changeQueue{
		pathsByTable: map[uint32][]*mapping.Path{}, changeCount: changeCount, signal: make(chan struct{}, 1),
		pending: newChangeBatch(), maxKeyCount: minKeyLimit,
	}
	for _, path := range paths {
		q.pathsByTable[path.Table.OID] = append(q.pathsByTable[path.Table.OID], path)
	}
	return q
}

// setRowCount sets the size of the job, which decides when a reload is cheaper.
func (q *changeQueue) setRowCount(rowCount int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.maxKeyCount = int(min(max(rowCount/10, minKeyLimit), maxKeyLimit))
}

// isCoveredByReload reports whether a transaction has added so many tuples that a reload replaces all of its changes.
func (q *changeQueue) isCoveredByReload(transactionID uint32) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.transactionID == transactionID && q.transactionTupleCount < 0
}

// addTransactions makes the next batch wait for transactions that were streamed before the queue subscribed.
func (q *changeQueue) addTransactions(transactionIDs []uint32) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pending.transactionIDs = append(q.pending.transactionIDs, transactionIDs...)
}

func (q *changeQueue) addReload(reason reloadReason) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.recordArrival()
	q.pending.replaceWithReload(reason)
}

func (q *changeQueue) addTruncate(transactionID uint32) {
	q.addTransactions([]uint32{transactionID})
	q.addReload(reasonTruncate)
}

func (q *changeQueue) recordArrival() {
	if q.pending.isEmpty() {
		q.pending.receivedAt = time.Now()
	}
}

// addChange adds the tuples of the row before and after the change. It reports whether a reload replaces them from now on.
func (q *changeQueue) addChange(transactionID uint32, change replication.Change) (hasOverflowed bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.transactionID != transactionID {
		q.transactionID, q.transactionTupleCount = transactionID, 0
	} else if q.transactionTupleCount < 0 {
		return false
	}
	batch := q.pending
	q.recordArrival()
	if count := len(batch.transactionIDs); count == 0 || batch.transactionIDs[count-1] != transactionID {
		batch.transactionIDs = append(batch.transactionIDs, transactionID)
	}
	for _, path := range q.pathsByTable[change.GetTableOID()] {
		if path.Kind == mapping.Reload {
			batch.reloadReason = chooseReason(batch.reloadReason, reasonUnmapped)
			continue
		}
		if change.HasOldRow() && !path.IgnoresOldRows {
			q.addRow(path, change.GetOldValue)
		}
		if change.HasNewRow() {
			q.addRow(path, change.GetNewValue)
		}
	}
	// The transaction is counted too, since the session may take a part of it at a time.
	if max(batch.tupleCount, q.transactionTupleCount) > q.maxKeyCount {
		batch.replaceWithReload(reasonBulk)
		q.transactionTupleCount = -1
	}
	return q.transactionTupleCount < 0
}

func (q *changeQueue) addRow(path *mapping.Path, getValue func(name string) (replication.Value, bool)) {
	batch, values := q.pending, make([]string, len(path.Columns))
	for i, name := range path.Columns {
		switch value, isKnown := getValue(name); {
		case !isKnown:
			batch.reloadReason = chooseReason(batch.reloadReason, reasonIdentity)
			return
		case !value.IsNull:
			values[i] = value.Text
		case path.AcceptsNulls:
			values[i] = nullValue
		default: // NULL equals nothing
			return
		}
	}
	set := batch.keys
	if path.Kind == mapping.Lookup {
		if set = batch.changedRows[path]; set == nil {
			set = tupleSet{}
			batch.changedRows[path] = set
		}
	}
	countBefore := len(set)
	set[joinTuple(values)] = struct{}{}
	batch.tupleCount += len(set) - countBefore
	q.transactionTupleCount += len(set) - countBefore
}

// takeBatch returns the pending changes. They count as lag until finishBatch.
func (q *changeQueue) takeBatch() *changeBatch {
	q.mu.Lock()
	defer q.mu.Unlock()
	batch := q.pending
	batch.maxKeyCount, q.pending, q.activeSince = q.maxKeyCount, newChangeBatch(), batch.receivedAt
	return batch
}

func (q *changeQueue) finishBatch() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.activeSince = time.Time{}
}

// getOldestChangeTime returns when the oldest change that is not applied arrived, or zero.
func (q *changeQueue) getOldestChangeTime() time.Time {
	q.mu.Lock()
	defer q.mu.Unlock()
	return schedule.MinTime(q.activeSince, q.pending.receivedAt)
}
