package counter

import (
	"iter"
	"slices"
	"strconv"
	"strings"

	"github.com/preheat/preheat/internal/format"
)

// counter is one row and its keys.
type counter struct {
	// name is the key without a shard's suffix.
	name string
	rowReference
	// columnValue is the column as it was last read, plus the deltas that were committed since.
	columnValue int64
	keys        []counterKey
	// hash is PostgreSQL's hash of the key and the RowID. rowCount is how often the query gave the key in the read numbered readCount.
	hash, rowCount int64
	readCount      int
	// isRetired is true for a recorded key that the query no longer gives.
	isRetired bool
	// displacement is not nil during a pass in which c is retired, or its keys are bound to another row than the query gives.
	*displacement
	// rowDefect, if not empty, is why the counter is left alone.
	rowDefect string
}

// writeOperation is an operation of writeScript.
type writeOperation string

const (
	setKey    writeOperation = "set"
	addToKey  writeOperation = "add"
	deleteKey writeOperation = "delete"
)

// counterKey is one shard of a counter.
type counterKey struct {
	name     string
	counter  *counter
	slot     *slot
	state    keyState
	observed observation
	// isScanned is true from step 4 to step 5 if step 4 has read both the value and the version.
	isScanned bool
	// operation makes state.Pending.
	operation writeOperation
}

func (k *counterKey) formatOperand() string {
	switch {
	case k.operation == addToKey:
		return strconv.FormatInt(k.state.Pending.Amount, 10)
	case k.operation == setKey:
		return strconv.FormatInt(k.state.Base+k.state.Pending.Amount, 10)
	case k.counter.isRetired && k.counter.isChangeDiscarded || k.state.Version == 0:
		return "" // no row can receive its changes
	}
	return strconv.FormatInt(k.state.Base, 10) // a key that has changed again stays for the next pass
}

func (k *counterKey) hasOtherRowID() bool {
	return k.state.Row != nil && (k.state.RowID != k.counter.RowID || k.state.Generation != k.counter.Generation)
}

// hasUnwrittenChange reports whether the observed value of a seeded key differs from its base.
func (k *counterKey) hasUnwrittenChange() bool {
	return k.state.Version != 0 && k.observed.isInteger && k.observed.value != k.state.Base
}

// computeSQLChange returns the change of the column that the keys have not received.
func (c *counter) computeSQLChange() int64 {
	change := c.columnValue
	for i := range c.keys {
		change -= c.keys[i].state.Base
	}
	return change
}

// keepsLoss reports whether a lost key of c stays recorded until it is reseeded.
func (c *counter) keepsLoss() bool { return !c.isRetired || c.isLossKept }

// isMoving reports whether the query gives the key of c for another row than its keys are bound to.
func (c *counter) isMoving() bool { return c.displacement != nil && !c.isRetired }

func (c *counter) hasLostKey() bool {
	return slices.ContainsFunc(c.keys, func(key counterKey) bool { return key.state.Loss != "" })
}

func (c *counter) hasSeededKey() bool {
	return slices.ContainsFunc(c.keys, func(key counterKey) bool { return key.state.Version != 0 })
}

func (c *counter) sumBases() int64 { return c.columnValue - c.computeSQLChange() }

func (c *counter) hasFailedSlot() bool {
	return slices.ContainsFunc(c.keys, func(key counterKey) bool { return key.slot.err != nil })
}

func listKeys(counters []*counter) []*counterKey {
	keys := make([]*counterKey, 0, len(counters))
	for _, c := range counters {
		for i := range c.keys {
			keys = append(keys, &c.keys[i])
		}
	}
	return keys
}

// splitIntoChunks yields consecutive parts of counters, each with about chunkKeyCount keys.
func splitIntoChunks(counters []*counter) iter.Seq[[]*counter] {
	return func(yield func([]*counter) bool) {
		for start, end := 0, 0; start < len(counters); start = end {
			for keyCount := 0; end < len(counters) && keyCount < chunkKeyCount; end++ {
				keyCount += len(counters[end].keys)
			}
			if !yield(counters[start:end:end]) {
				return
			}
		}
	}
}

func renderKey(template format.Template, row []string) string {
	var key strings.Builder
	key.Grow(len(template.Literals[0]) + 2*len(row[0]))
	for i, text := range row {
		key.WriteString(template.Literals[i])
		key.WriteString(text)
	}
	key.WriteString(template.Literals[len(row)])
	return key.String()
}
