package counter

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/format"
)

// fullReadInterval bounds how long a change that no checksum shows can stay unnoticed.
const fullReadInterval = time.Minute

// rowCache holds a counter for each row of the query, between passes. It reads only the buckets whose checksum differs.
type rowCache struct {
	table    *table
	keyspace *keyspace
	state    *logState

	// counters are in about the order of their slots, and then of the table's index.
	counters []*counter
	keys     []*counterKey
	byName   map[string]*counter
	// differingRowCount counts the rows whose value in the query is not that of the column.
	differingRowCount int64
	readCount         int
	fullReadAt        time.Time
	// generation is the table's at the last update.
	generation int64
	// scanChunks read keys.
	scanChunks []scanChunk
}

func newRowCache(t *table, k *keyspace, state *logState) *rowCache {
	return &rowCache{table: t, keyspace: k, state: state, byName: make(map[string]*counter, len(state.keys)/t.job.Counter.ShardCount)}
}

// updateCounters makes the counters equal to the query's rows.
func (r *rowCache) updateCounters(ctx context.Context) error {
	if err := r.table.updateTableState(ctx); err != nil {
		return err
	}
	isCacheUsable := r.differingRowCount == 0 && r.table.generation == r.generation && time.Since(r.fullReadAt) < fullReadInterval
	r.generation = r.table.generation
	if isCacheUsable {
		buckets, err := r.findChangedBuckets(ctx)
		if err != nil || len(buckets) == 0 {
			return err
		}
		if len(buckets) < bucketCount/2 {
			return r.readBuckets(ctx, buckets)
		}
	}
	r.fullReadAt = time.Now()
	return r.readBuckets(ctx, nil)
}

func (r *rowCache) findChangedBuckets(ctx context.Context) (buckets []int, err error) {
	actual, err := r.table.readChecksums(ctx)
	if err != nil {
		return nil, err
	}
	var expected checksums
	var hasDefect [bucketCount]bool
	for _, c := range r.counters {
		expected.addRows(c.hash, c.columnValue, c.rowCount)
		if c.rowDefect != "" {
			hasDefect[getBucket(c.hash)] = true
		}
	}
	for bucket := range bucketCount {
		if actual[bucket] != expected[bucket] || hasDefect[bucket] {
			buckets = append(buckets, bucket)
		}
	}
	return buckets, nil
}

// readBuckets replaces the counters of buckets, or all of them if that is nil.
func (r *rowCache) readBuckets(ctx context.Context, buckets []int) error {
	r.readCount, r.differingRowCount = r.readCount+1, 0
	earlierCount := len(r.counters)
	if err := r.table.readRows(ctx, buckets, r.storeRow); err != nil {
		return err
	}
	var isSelected [bucketCount]bool
	for _, bucket := range buckets {
		isSelected[bucket] = true
	}
	hasNewRows := len(r.counters) > earlierCount
	r.counters = slices.DeleteFunc(r.counters, func(c *counter) bool {
		isRemoved := c.readCount != r.readCount && (buckets == nil || isSelected[getBucket(c.hash)])
		if isRemoved {
			delete(r.byName, c.name)
		}
		return isRemoved
	})
	if !hasNewRows && len(r.counters) == earlierCount {
		return nil
	}
	slices.SortFunc(r.counters, compareCounterOrder)
	r.keys, r.scanChunks = listKeys(r.counters), buildScanChunks(r.counters)
	return r.table.checkKeyCount(len(r.keys))
}

// compareCounterOrder compares the length first, which sorts numbers by their value.
func compareCounterOrder(a, b *counter) int {
	if order := cmp.Or(a.keys[0].slot.index-b.keys[0].slot.index, len(a.name)-len(b.name)); order != 0 {
		return order
	}
	return cmp.Compare(a.name, b.name)
}

func (r *rowCache) storeRow(row queryRow) {
	if row.hasOtherValue {
		r.differingRowCount++
	}
	name := renderKey(r.table.job.Counter.Key, row.Row)
	c := r.byName[name]
	switch {
	case c == nil:
		c = r.addCounter(name)
	case c.readCount == r.readCount:
		if c.rowCount++; !slices.Equal(c.Row, row.Row) {
			c.rowDefect = "two rows give this key"
		}
		return
	}
	c.rowReference, c.columnValue, c.hash = row.rowReference, row.value, row.hash
	c.readCount, c.rowCount, c.rowDefect = r.readCount, 1, ""
	if r.keyspace.client.Names.IsInternalKey(name) {
		c.rowDefect = "the key starts with preheat's prefix"
	}
}

func (r *rowCache) addCounter(name string) *counter {
	c := &counter{name: name, keys: make([]counterKey, r.table.job.Counter.ShardCount)}
	for i := range c.keys {
		keyName := format.BuildShardKey(name, i, len(c.keys))
		c.keys[i] = r.keyspace.newKey(keyName, c, r.state.keys[keyName])
	}
	r.counters, r.byName[name] = append(r.counters, c), c
	return c
}

// listRetiredCounters returns a counter for the recorded keys that the query no longer gives. It groups them by row,
// since one UPDATE changes a row only once.
func (r *rowCache) listRetiredCounters() []*counter {
	recordedKeyCount := 0
	for _, key := range r.keys {
		if key.state.Row != nil {
			recordedKeyCount++
		}
	}
	if recordedKeyCount == len(r.state.keys) {
		return nil
	}
	retiredStates := maps.Clone(r.state.keys)
	for _, key := range r.keys {
		delete(retiredStates, key.name)
	}
	byName := map[string]*counter{}
	for keyName, state := range retiredStates {
		name := renderKey(r.table.job.Counter.Key, state.Row)
		if byName[name] == nil {
			byName[name] = &counter{name: name, rowReference: state.rowReference, isRetired: true}
		}
		byName[name].keys = append(byName[name].keys, r.keyspace.newKey(keyName, byName[name], state))
	}
	return slices.SortedFunc(maps.Values(byName), compareCounterOrder)
}
