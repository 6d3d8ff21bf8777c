package cache

import (
	"fmt"
	"math/bits"
	"strconv"

	"github.com/preheat/preheat/jobs"
)

// MemoryEstimator sums the memory that entries would use in Redis. It models the server's encodings at their default
// thresholds, because measuring would require writes.
type MemoryEstimator struct {
	memoryOverhead
	// usesLibc is true for libc's allocator, which rounds sizes up less than jemalloc.
	usesLibc                   bool
	keyCount, expiringKeyCount int64
	byteCount                  int64
}

// memoryOverhead is the overhead of one server version, in bytes.
type memoryOverhead struct {
	// key is the overhead per key, and expiry per key with a TTL.
	key, expiry int
	// member and field are the overhead per element of a hash table; a zset element adds rank.
	member, field, rank int
	// table is the fixed overhead of a collection that exceeds its compact encoding.
	table int
	// hasListpackSets is true if sets of strings have a compact encoding.
	hasListpackSets bool
	// hasMultiEntryBuckets is true if a hash table bucket is a cache line of several entries, instead of one pointer.
	hasMultiEntryBuckets bool
}

var (
	redis7  = memoryOverhead{key: 48, expiry: 32, member: 32, field: 32, rank: 56, table: 64}
	redis72 = memoryOverhead{key: 40, expiry: 24, member: 12, field: 24, rank: 56, table: 64, hasListpackSets: true}
	// These keep a key and its expiry inside the value's header.
	redis82  = memoryOverhead{key: 24, expiry: 14, member: 8, field: 8, rank: 40, table: 64, hasListpackSets: true}
	valkey81 = memoryOverhead{key: 12, expiry: 10, rank: 36, table: 64, hasListpackSets: true, hasMultiEntryBuckets: true}
)

// NewMemoryEstimator returns an empty estimator for the target's server version.
func (t *Target) NewMemoryEstimator() *MemoryEstimator {
	server := t.Info[0]
	m := &MemoryEstimator{memoryOverhead: redis7, usesLibc: server["mem_allocator"] == "libc"}
	switch {
	case isVersionAtLeast(server["valkey_version"], 8, 1):
		m.memoryOverhead = valkey81
	case isVersionAtLeast(server["redis_version"], 8, 2):
		m.memoryOverhead = redis82
	case isVersionAtLeast(server["redis_version"], 7, 2):
		m.memoryOverhead = redis72
	}
	return m
}

func isVersionAtLeast(version string, major, minor int) bool {
	var actualMajor, actualMinor int
	_, _ = fmt.Sscanf(version, "%d.%d", &actualMajor, &actualMinor) // a missing version is 0.0
	return actualMajor > major || (actualMajor == major && actualMinor >= minor)
}

// AddEntry counts an entry.
func (m *MemoryEstimator) AddEntry(entry *Entry) {
	size := m.key + m.estimateStringBytes(entry.Key)
	if m.keyCount++; entry.ExpireAt != 0 {
		m.expiringKeyCount++
		size += m.expiry
	}
	if entry.Value.Type != jobs.String {
		size += m.estimateCollectionBytes(entry.Value)
	} else if _, isInteger := parseInteger(entry.Value.Data); !isInteger {
		size += m.estimateStringBytes(entry.Value.Data)
	}
	m.byteCount += int64(size)
}

// GetTotalBytes returns the total, with the tables that hold the keys.
func (m *MemoryEstimator) GetTotalBytes() int64 {
	return m.byteCount + int64(m.estimateBucketBytes(int(m.keyCount))+m.estimateBucketBytes(int(m.expiringKeyCount)))
}

// The default thresholds of the compact encodings.
const (
	compactElements = 128
	compactFields   = 512
	compactIntegers = 512
	compactText     = 64
)

func (m *MemoryEstimator) estimateCollectionBytes(value Value) int {
	listpackBytes, hashTableBytes, maxLength, integerCount, width := 7, m.table+m.estimateBucketBytes(value.Count), 0, 0, 2
	for element := range value.IterateElements() {
		listpackBytes, hashTableBytes = listpackBytes+estimateListpackEntryBytes(element.Name), hashTableBytes+m.estimateStringBytes(element.Name)
		maxLength = max(maxLength, len(element.Name))
		switch value.Type {
		case jobs.Hash:
			listpackBytes, hashTableBytes = listpackBytes+estimateListpackEntryBytes(element.Extra), hashTableBytes+m.field+m.estimateStringBytes(element.Extra)
			maxLength = max(maxLength, len(element.Extra))
		case jobs.ZSet:
			var score [32]byte
			listpackBytes += estimateListpackEntryBytes(strconv.AppendFloat(score[:0], element.Score(), 'f', -1, 64))
			hashTableBytes += m.field + m.rank
		case jobs.Set:
			hashTableBytes += m.member
			if n, ok := parseInteger(element.Name); ok {
				integerCount, width = integerCount+1, max(width, 1<<bits.Len(uint(bits.Len64(uint64(max(n, -n)))/8)))
			}
		}
	}
	isSmall := maxLength <= compactText && value.Count <= compactElements
	switch {
	case value.Type == jobs.List && (listpackBytes > 8<<10 || !m.hasListpackSets):
		const nodeBytes = 8 << 10
		return 48 + (listpackBytes/nodeBytes+1)*48 + listpackBytes/nodeBytes*nodeBytes + m.roundAllocation(listpackBytes%nodeBytes)
	case value.Type == jobs.Set && integerCount == value.Count && integerCount <= compactIntegers:
		return m.roundAllocation(8 + width*integerCount)
	case value.Type == jobs.List, isSmall && (value.Type != jobs.Set || m.hasListpackSets),
		value.Type == jobs.Hash && maxLength <= compactText && value.Count <= compactFields:
		return m.roundAllocation(listpackBytes)
	case value.Type == jobs.ZSet:
		const skipListHead = 700
		return hashTableBytes + skipListHead
	}
	return hashTableBytes
}

// parseInteger returns the number that Redis would store in place of text.
func parseInteger(text []byte) (int64, bool) {
	if len(text) == 0 || len(text) > 20 || text[0] > '9' || (text[0] == '0' && len(text) > 1) {
		return 0, false
	}
	n, err := strconv.ParseInt(string(text), 10, 64)
	return n, err == nil
}

// estimateListpackEntryBytes is the size of an element of a listpack.
func estimateListpackEntryBytes(text []byte) int {
	if n, ok := parseInteger(text); ok {
		return 2 + bits.Len64(uint64(max(n, -n)))/8
	}
	return len(text) + 2 + 2*min(len(text)/64, 1)
}

// estimateStringBytes is the size of a string with its header.
func (m *MemoryEstimator) estimateStringBytes(text []byte) int {
	return m.roundAllocation(len(text) + 2 + 2*min(len(text)/32, 2))
}

func (m *MemoryEstimator) estimateBucketBytes(elementCount int) int {
	if elementCount == 0 {
		return 0
	}
	if !m.hasMultiEntryBuckets {
		const pointerBytes = 8
		return pointerBytes << bits.Len(uint(max(elementCount, 4)-1))
	}
	const bucketBytes, entriesPerBucket = 64, 7
	bucketCount := 1 << bits.Len(uint((elementCount-1)/entriesPerBucket))
	// A bucket that overflows chains another. This fits the Poisson tail for load factors from 0.5 to 1.
	loadFactor := float64(elementCount) / float64(bucketCount*entriesPerBucket)
	overflowRatio := 0.4 * loadFactor * loadFactor * loadFactor
	return bucketBytes * (bucketCount + int(float64(bucketCount)*overflowRatio))
}

// roundAllocation rounds a size up as the allocator does: jemalloc has four sizes to each doubling.
func (m *MemoryEstimator) roundAllocation(size int) int {
	if m.usesLibc {
		return max((size+8+15)/16*16-8, 24)
	}
	step := max(8, 1<<max(bits.Len(uint(max(size, 1)-1))-3, 0))
	return (size + step - 1) / step * step
}
