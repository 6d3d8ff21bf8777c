package counter

import (
	"context"
	"fmt"
	"maps"
	"slices"
)

// discardDeltas records deltas, whose counters have no row, as a loss. That commits before their keys are deleted.
func (p *pass) discardDeltas(ctx context.Context, deltas []rowDelta) error {
	if p.isPruning() {
		for _, delta := range deltas {
			p.blockedRows[delta.counter.name] = fmt.Sprintf("no row can receive its change of %+d", delta.amount)
		}
		return nil
	}
	states := map[string]keyState{}
	if !p.mayReseed { // a row that has missed a change would sell that stock again
		for _, c := range p.listPossibleReceivers(deltas) {
			c.stopKeys(states)
		}
	}
	stoppedKeys := slices.Sorted(maps.Keys(states))
	p.recordLoss(0)
	for _, delta := range deltas {
		for _, key := range delta.changedKeys {
			key.state.Base = key.observed.value
			states[key.name] = key.state
		}
		delta.counter.isChangeDiscarded = true
		p.state.LastLoss.DiscardedCount++
		if delta.counter.isRowUncertain {
			p.reportChange(delta, "is discarded, because the table may have been reloaded, and the ID "+delta.counter.RowID+" now has another key")
		} else {
			p.reportChange(delta, "is discarded, because its row was deleted or has another key")
		}
	}
	for _, name := range stoppedKeys { // after the amounts, since the number of reports is limited
		p.addChangeReport(name + " waits for --reseed, because a discarded change may belong to its row")
	}
	_, err := p.commitBatch(ctx, p.state, batch{Keys: states}, nil)
	return err
}

// stopKeys marks the keys of c as lost, which deletes them until they are reseeded. It adds their new states to states.
func (c *counter) stopKeys(states map[string]keyState) {
	for i := range c.keys {
		key := &c.keys[i]
		key.state = keyState{rowReference: c.rowReference, Base: key.state.Base, Loss: keyRolledBack}
		states[key.name] = key.state
	}
	if c.isRetired {
		c.isLossKept = true
	}
}

// listPossibleReceivers returns the counters whose rows discardedDeltas may belong to.
func (p *pass) listPossibleReceivers(discardedDeltas []rowDelta) (counters []*counter) {
	for _, delta := range discardedDeltas {
		if c := delta.counter; c.isRowUncertain {
			if counters = append(counters, c); c.receiver != nil {
				counters = append(counters, c.receiver)
			}
		}
	}
	return append(counters, p.listPossiblyRenamedCounters(discardedDeltas)...)
}

// listPossiblyRenamedCounters is for a row that has another key and no longer its ID, which looks like a deleted row and an
// inserted one. It returns each counter whose column has just become the last written value of one of discardedDeltas, or of
// such a counter. Without a stable ID a plain UPDATE can do that with any value, so it also returns each new counter.
func (p *pass) listPossiblyRenamedCounters(discardedDeltas []rowDelta) (counters []*counter) {
	countersByValue, hasStableID := map[int64][]*counter{}, p.hasStableID()
	for _, c := range p.rows.counters {
		if isNew := c.keys[0].state.Row == nil; isNew && !hasStableID {
			counters = append(counters, c)
		} else if isNew || c.computeSQLChange() != 0 && !hasStableID {
			countersByValue[c.columnValue] = append(countersByValue[c.columnValue], c)
		}
	}
	var values []int64
	for _, delta := range discardedDeltas {
		values = append(values, delta.counter.sumBases())
	}
	for i := 0; i < len(values); i++ {
		for _, c := range countersByValue[values[i]] {
			if counters = append(counters, c); c.keys[0].state.Row != nil {
				values = append(values, c.sumBases())
			}
		}
		delete(countersByValue, values[i])
	}
	return counters
}
