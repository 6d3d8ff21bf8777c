package counter

import (
	"context"
	"fmt"
	"slices"

	"github.com/preheat/preheat/jobs"
)

// displacement is one pass's view of a counter whose keys are bound to a row that the query does not give them for.
// The counter's rowReference is that of the bound row.
type displacement struct {
	// queryRow is the row that the query gives a moving counter's key for.
	queryRow rowReference
	// receiver is the counter that the query gives for the bound row, or nil.
	receiver *counter
	// hasNoRow is true if the bound row is not in the table, and isChangeDiscarded once that has discarded a change.
	hasNoRow, isChangeDiscarded bool
	// isRowUncertain is true if hasNoRow is, because the key and the RowID lead to different rows, and the table may have been reloaded.
	isRowUncertain bool
	// isLossKept is true if a retired counter's lost keys stay recorded.
	isLossKept bool
	// isDrained is true once the pass has subtracted a moving counter's value.
	isDrained bool
}

// writeDisplacedCounters writes the retired and the moving counters. It returns those that are still displaced.
func (p *pass) writeDisplacedCounters(ctx context.Context, retiredCounters []*counter) ([]*counter, error) {
	counters := slices.Concat(p.listMovingCounters(ctx), retiredCounters)
	if len(counters) == 0 {
		return nil, nil
	}
	if err := p.resolveRows(ctx, counters); err != nil {
		return nil, err
	}
	counters = slices.DeleteFunc(counters, isBoundToQueryRow)
	if err := p.writeChunks(ctx, counters); err != nil {
		return nil, err
	}
	// This reads the changes until the subtraction, and deletes the keys that discardDeltas has stopped.
	repeatedCounters := slices.DeleteFunc(slices.Clone(counters), func(c *counter) bool { return c.isRetired && !c.isRowUncertain })
	for _, c := range repeatedCounters {
		c.isDrained = true
		delete(p.blockedRows, c.name)
	}
	if err := p.writeChunks(ctx, repeatedCounters); err != nil {
		return nil, err
	}
	err := p.rebindKeys(ctx, slices.DeleteFunc(repeatedCounters, func(c *counter) bool { return c.isRetired }))
	return slices.DeleteFunc(counters, isBoundToQueryRow), err
}

func isBoundToQueryRow(c *counter) bool { return c.displacement == nil }

// listMovingCounters displaces the counters whose keys are bound to another RowID. After a change of the generation, the
// table may have been reloaded with its IDs in another order. A key without a change then just stays with its key columns.
func (p *pass) listMovingCounters(ctx context.Context) (movingCounters []*counter) {
	if len(p.idColumns) == 0 {
		return nil
	}
	keys := p.rows.listKeysOfOtherRows()
	p.keys.readValuesInChunks(ctx, keys)
	for _, key := range keys {
		if c := key.counter; c.displacement == nil && (key.state.Generation == c.Generation || key.hasUnwrittenChange()) {
			c.displacement, c.rowReference = &displacement{queryRow: c.rowReference}, key.state.rowReference
			movingCounters = append(movingCounters, c)
		}
	}
	return movingCounters
}

func (r *rowCache) listKeysOfOtherRows() (keys []*counterKey) {
	for _, key := range r.keys {
		if c := key.counter; key.state.RowID != c.RowID && key.state.RowID != "" && c.RowID != "" && c.rowDefect == "" {
			keys = append(keys, key)
		}
	}
	return keys
}

// getQueryRowID returns the RowID that the query gives for the key of c, which is not retired.
func (c *counter) getQueryRowID() string {
	if c.isMoving() {
		return c.queryRow.RowID
	}
	return c.RowID
}

// restoreQueryRows ends the displacement of the moving ones of counters.
func restoreQueryRows(counters []*counter) {
	for _, c := range counters {
		if c.isMoving() {
			c.rowReference, c.displacement = c.queryRow, nil
		}
	}
}

// resolveRows decides which row receives the changes of each of counters.
func (p *pass) resolveRows(ctx context.Context, counters []*counter) error {
	for _, c := range counters {
		if c.isRetired {
			c.displacement = &displacement{}
		}
	}
	candidates, err := p.findRows(ctx, counters)
	if err != nil {
		return err
	}
	countersByRowID, isRowBound := map[string]*counter{}, map[string]bool{}
	if len(p.idColumns) > 0 {
		for _, c := range p.rows.counters {
			countersByRowID[c.getQueryRowID()] = c
		}
		for _, state := range p.state.keys {
			isRowBound[state.RowID] = isRowBound[state.RowID] || state.Generation == p.generation
		}
	}
	hasReloadedRow := false // then no RowID can be trusted, since rows with equal values show nothing
	for i, c := range counters {
		hasReloadedRow = hasReloadedRow || candidates[i].showsReload(c.sumBases())
	}
	for i, c := range counters {
		byID, byKey, isSameGeneration := candidates[i].byID, candidates[i].byKey, c.Generation == p.generation
		switch {
		case byID != nil && byKey != nil && byKey.rowID == byID.rowID:
			c.RowID, c.Generation, c.IsRenamed = byID.rowID, p.generation, false
		case byID != nil && isSameGeneration && (c.IsRenamed || !hasReloadedRow && p.isRenameCertain(c, candidates[i], countersByRowID[byID.rowID])):
			c.RowID, c.IsRenamed = byID.rowID, true
		case byID != nil && (isSameGeneration || !candidates[i].showsReload(c.sumBases())):
			c.hasNoRow, c.isRowUncertain = true, true
		case byKey != nil && !isRowBound[byKey.rowID]: // the row was deleted and inserted again, or the table was reloaded
			c.RowID, c.Generation = byKey.rowID, p.generation
		default:
			c.hasNoRow = true
		}
		if c.receiver = countersByRowID[c.RowID]; c.RowID == "" {
			c.receiver = p.rows.byName[c.name]
		}
		// An application that deletes a row together with its key has lost nothing.
		c.isLossKept = !p.mayReseed && !p.isPruning() && (!c.hasNoRow || c.hasLostKey())
		if c.isMoving() && !c.hasNoRow && c.RowID == c.queryRow.RowID {
			c.rowReference, c.displacement = c.queryRow, nil
		}
	}
	return nil
}

// isRenameCertain reports whether the row with the RowID of c, whose key is now that of receiver, is the row of c. If keys
// have passed between rows, a reload with other IDs gives the same pairs of key and ID. Under after_loss: stop, the
// values must then fit a rename, and not such a reload.
func (p *pass) isRenameCertain(c *counter, candidates rowCandidates, receiver *counter) bool {
	hasTakenKey := receiver != nil && receiver.keys[0].state.RowID != "" && receiver.keys[0].state.RowID != c.RowID
	if p.job.Counter.AfterLoss != jobs.StopAfterLoss || candidates.byKey == nil && !hasTakenKey {
		return true
	}
	writtenValue := c.sumBases()
	fitsReload := candidates.byKey != nil && candidates.byKey.value == writtenValue || hasTakenKey && candidates.byID.value == receiver.sumBases()
	return candidates.byID.value == writtenValue && !fitsReload
}

// rebindKeys binds each of movingCounters to its queryRow, if all its changes are written back. Under after_loss: stop,
// a lost key stays bound, which stops the new key of its row too.
func (p *pass) rebindKeys(ctx context.Context, movingCounters []*counter) error {
	states := map[string]keyState{}
	for _, c := range movingCounters {
		hasChange := slices.ContainsFunc(c.keys, func(key counterKey) bool { return key.state.Version != 0 && key.observed.value != key.state.Base })
		if hasChange || p.keys.firstErr != nil || c.hasLostKey() && !p.mayReseed { // after an error of Redis, a key may not be drained
			continue
		}
		c.rowReference, c.displacement = c.queryRow, nil
		for i := range c.keys {
			if key := &c.keys[i]; key.state.Row != nil {
				key.state.rowReference = c.rowReference
				states[key.name] = key.state
			}
		}
	}
	if len(states) == 0 {
		return nil
	}
	_, err := p.commitBatch(ctx, p.state, batch{Keys: states}, nil)
	return err
}

// findWaitingCounters returns, under after_loss: stop, each counter whose row is still bound to another key, with the
// reason. Both keys would sell the same stock.
func (p *pass) findWaitingCounters(displacedCounters []*counter) (waitReasons map[*counter]string) {
	waitReasons = map[*counter]string{}
	for _, c := range displacedCounters {
		if p.job.Counter.AfterLoss == jobs.StopAfterLoss && c.isHoldingReceiver() {
			waitReasons[c.receiver] = "it is seeded once its row's earlier key " + c.name + " is written back or reseeded"
		}
		if c.isMoving() && !c.hasLostKey() && p.blockedRows[c.name] == "" {
			p.blockedRows[c.name] = "it gets its new row's value once its changes are written to the row that had the key"
		}
	}
	// Without a stable ID, any new row may be that of a lost key, or of one that was sold from just before its deletion.
	index := slices.IndexFunc(displacedCounters, func(c *counter) bool { return c.hasNoRow && (c.hasLostKey() || c.hasSeededKey()) })
	if index >= 0 && !p.mayReseed && !p.hasStableID() {
		for _, c := range p.rows.counters {
			if c.keys[0].state.Row == nil {
				waitReasons[c] = "it may be the new key of " + displacedCounters[index].name + ", so it waits until that is deleted or reseeded"
			}
		}
	}
	return waitReasons
}

// isHoldingReceiver reports whether c, which is displaced, has a key that may hold the stock of its receiver's row.
func (c *counter) isHoldingReceiver() bool {
	if c.receiver == nil || c.receiver == c {
		return false
	}
	if c.hasLostKey() {
		return !c.hasNoRow || c.isRowUncertain
	}
	// The shards of one counter can move while both the old and the new keys are in use.
	return !c.hasNoRow && c.receiver.name != c.name && c.hasSeededKey()
}

func (p *pass) reportChange(delta rowDelta, outcome string) {
	p.addChangeReport(fmt.Sprintf("a change of %+d to %s %s", delta.amount, delta.counter.name, outcome))
}

func (p *pass) addChangeReport(report string) {
	if len(p.changeReports) < maxNamedKeys {
		p.changeReports = append(p.changeReports, report)
	}
}
