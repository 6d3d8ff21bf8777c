package counter

import (
	"math/bits"

	"github.com/preheat/preheat/internal/format"
)

// planner decides what to do about the counters of one chunk. It calls no server.
type planner struct {
	// mayReseed permits writing over a lost key, and isFirstPass is true until a job's first pass has completed.
	mayReseed, isFirstPass bool
	// isSeedingRefused leaves the keys of new rows alone.
	isSeedingRefused bool
	// isResumed is true for after_loss: resume.
	isResumed bool

	// changedStates, deltas and writes are the plan.
	changedStates map[string]keyState
	deltas        []rowDelta
	writes        []*counterKey
	// blockedRows receives, by counter name, why a counter is left alone.
	blockedRows map[string]string
	// lostKeyCount counts the keys whose loss the plan records.
	lostKeyCount int64
}

func (p *planner) setState(key *counterKey, next keyState) {
	key.state, p.changedStates[key.name] = next, next
}

func (p *planner) markLost(key *counterKey) {
	if key.state.Loss == "" && key.counter.keepsLoss() {
		p.lostKeyCount++
	}
	p.setState(key, keyState{rowReference: key.counter.rowReference, Base: key.state.Base, Loss: keyReplaced})
}

func (p *planner) addWrite(key *counterKey, operation writeOperation, amount int64) {
	next := key.state
	next.rowReference, next.Pending = key.counter.rowReference, &pendingWrite{Amount: amount}
	for operation != deleteKey && (next.Pending.Version == 0 || next.Pending.Version == key.observed.getVersion()) {
		next.Pending.Version = format.NewCounterVersion()
	}
	p.setState(key, next)
	key.operation, p.writes = operation, append(p.writes, key)
}

// planCounter needs the observations of step 5. With isDeltaWithheld it leaves the column alone.
func (p *planner) planCounter(c *counter, isDeltaWithheld bool) {
	delta := rowDelta{counter: c}
	for i := range c.keys {
		key := &c.keys[i]
		if p.resolvePendingWrite(key); key.hasOtherRowID() {
			next := key.state
			delta.hasOtherRow, next.rowReference = next.RowID != "" && c.RowID != "" && next.RowID != c.RowID, c.rowReference
			p.setState(key, next)
		}
		switch {
		case key.state.Version == 0:
		case key.observed.getVersion() != key.state.Version || !key.observed.isInteger:
			p.markLost(key)
		case key.observed.value != key.state.Base:
			delta.changedKeys = append(delta.changedKeys, key)
		}
	}
	if !delta.computeAmount() {
		p.blockedRows[c.name] = "its change overflows 64 bits"
		return
	}
	if len(delta.changedKeys) > 0 && !isDeltaWithheld {
		p.deltas = append(p.deltas, delta)
	}
	if c.isRetired {
		p.planDeletes(c)
		return
	}
	if c.isMoving() {
		p.planDrain(c)
		return
	}
	sqlChange := c.computeSQLChange()
	for i := range c.keys {
		if p.planWrite(&c.keys[i], sqlChange) {
			sqlChange = 0 // one shard receives all of it
		}
	}
}

// computeAmount sums the keys' changes, and reports whether the sum fits in an int64.
func (d *rowDelta) computeAmount() bool {
	var high int64
	var low, carry, borrow uint64
	for _, key := range d.changedKeys {
		low, carry = bits.Add64(low, uint64(key.observed.value), 0)
		low, borrow = bits.Sub64(low, uint64(key.state.Base), 0)
		high += key.observed.value>>63 - key.state.Base>>63 + int64(carry) - int64(borrow)
	}
	d.amount = int64(low)
	return high == d.amount>>63
}

// resolvePendingWrite settles a write whose outcome is not recorded. Step 5 has ensured that it cannot be made later.
func (p *planner) resolvePendingWrite(key *counterKey) {
	pending, version := key.state.Pending, key.observed.getVersion()
	switch {
	case pending == nil:
	case pending.Version != 0 && version == pending.Version, pending.Version == 0 && version == 0 && key.state.Loss == "":
		p.setState(key, key.state.completeWrite())
	case pending.Version != 0 && key.state.Version == 0 && !key.slot.isWriteExcluded:
		p.markLost(key) // it may have been seeded, changed and evicted
	default:
		next := key.state
		next.Pending = nil
		p.setState(key, next)
	}
}

func (p *planner) planDeletes(c *counter) {
	for i := range c.keys {
		if key := &c.keys[i]; key.state.Version != 0 || key.observed.getVersion() != 0 && key.state.Loss == keyRolledBack {
			p.addWrite(key, deleteKey, 0)
		} else if key.state.Loss == "" || !c.keepsLoss() {
			p.setState(key, keyState{})
		}
	}
}

// planDrain subtracts each key's positive value, so that the application cannot sell the stock of the row that had the key.
func (p *planner) planDrain(c *counter) {
	for i := range c.keys {
		switch key := &c.keys[i]; {
		case key.state.Version != 0 && key.observed.value > 0 && !c.isDrained:
			p.addWrite(key, addToKey, -key.observed.value)
		case key.state.Loss == keyRolledBack && key.observed.getVersion() != 0 && !p.mayReseed:
			p.addWrite(key, deleteKey, 0)
		}
	}
}

// planWrite reports whether key receives sqlChange.
func (p *planner) planWrite(key *counterKey, sqlChange int64) bool {
	observed := key.observed
	if key.state.Version != 0 {
		if sqlChange != 0 {
			p.addWrite(key, addToKey, sqlChange)
		}
		return true
	}
	hasOtherType := observed.exists() && !observed.isString
	if key.state.Loss == "" {
		switch {
		case p.isSeedingRefused:
			return false
		case observed.isInteger && observed.value == key.state.Base+sqlChange:
			// The key is already right, and SET would discard a concurrent change. So it only gets a version.
			p.setState(key, keyState{rowReference: key.counter.rowReference, Base: observed.value})
			p.addWrite(key, addToKey, 0)
			return true
		// A key that starts at 0 holds exactly its increments, also if INCRBY creates it before step 7.
		case p.isResumed && key.state.Base+sqlChange == 0 && (!observed.exists() || !p.isFirstPass && observed.isInteger && observed.expiryMillis == -1):
			p.addWrite(key, addToKey, sqlChange)
			return true
		// DECRBY of a new row's key, before it was seeded, has sold nothing. Any other value may be live stock.
		case !observed.exists(), !p.mayReseed && !p.isFirstPass && observed.isInteger && observed.value <= 0 && observed.expiryMillis == -1:
			p.addWrite(key, setKey, sqlChange)
			return true
		}
		p.markLost(key)
	}
	switch {
	case hasOtherType:
		p.blockedRows[key.counter.name] = "the key is not a string"
	case p.mayReseed:
		p.addWrite(key, setKey, sqlChange)
		return true
	case key.state.Loss == keyRolledBack && observed.getVersion() != 0:
		p.addWrite(key, deleteKey, 0) // or the application would sell that stock again
	}
	return false
}
