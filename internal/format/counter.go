package format

import (
	"math/rand/v2"
	"strconv"
	"time"
)

// MaxCounterShards bounds the keys of one counter.
const MaxCounterShards = 256

// BuildShardKey returns the key of one of a counter's shards.
func BuildShardKey(key string, shardIndex, shardCount int) string {
	if shardCount == 1 {
		return key
	}
	return key + ":" + strconv.Itoa(shardIndex)
}

// CounterVersion identifies one write of preheat to a counter's key. It is stored as the key's expiry, between the years
// 2201 and 2310: INCRBY keeps an expiry, and a key that INCRBY has created has none. The zero value means no version.
type CounterVersion int64

const (
	// CounterVersionStep is the time between two versions. It is coarse because a Cluster migrates a key with a
	// relative TTL, which moves the expiry by the latency and the clock skew between the nodes.
	CounterVersionStep = 10 * time.Minute

	minCounterVersion CounterVersion = 12_150_000
	maxCounterVersion CounterVersion = 17_880_000

	// MinCounterExpiryMillis is the earliest expiry that is a version.
	MinCounterExpiryMillis = (int64(minCounterVersion)*2 - 1) * int64(CounterVersionStep/time.Millisecond) / 2
)

// NewCounterVersion returns a random version.
func NewCounterVersion() CounterVersion {
	return minCounterVersion + rand.N(maxCounterVersion-minCounterVersion)
}

// ParseCounterVersion returns the version of a key that expires at expiryMillis, a reply of PEXPIRETIME.
func ParseCounterVersion(expiryMillis int64) CounterVersion {
	step := CounterVersionStep.Milliseconds()
	if version := CounterVersion((expiryMillis + step/2) / step); version >= minCounterVersion && version <= maxCounterVersion {
		return version
	}
	return 0
}

// GetExpiryMillis returns the Unix time that stores the version.
func (v CounterVersion) GetExpiryMillis() int64 { return int64(v) * CounterVersionStep.Milliseconds() }
