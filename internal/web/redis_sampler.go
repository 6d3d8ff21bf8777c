package web

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
)

const (
	sampleInterval = 5 * time.Second
	maxSampleCount = int(6 * time.Hour / sampleInterval)
)

// RedisSample is the activity of all masters of the cache between two reads of INFO.
type RedisSample struct {
	// Time is the end of the interval. Interval is 0 if no earlier read is comparable, and the counts are then unknown.
	Time     time.Time
	Interval time.Duration

	HitCount, MissCount, EvictionCount int64
	// MaxBytes is 0 if any master has no maxmemory.
	UsedBytes, MaxBytes int64
	// IsServerReplaced is true if a master was restarted or failed over since the previous sample.
	IsServerReplaced bool
}

// RedisSampler is the runner.Service that keeps the latest maxSampleCount samples in memory. The zero value is usable.
type RedisSampler struct {
	mutex   sync.Mutex
	samples []RedisSample
}

// Serve implements runner.Service.
func (s *RedisSampler) Serve(ctx context.Context, r *runner.Runner) {
	var previous infoRead
	for {
		readCtx, cancel := context.WithTimeout(ctx, sampleInterval)
		info, err := r.Cache.ReadShardInfo(readCtx, "all")
		cancel()
		if err == nil { // an outage is a gap in the chart
			current := infoRead{time.Now(), info}
			s.addSample(computeSample(previous, current))
			previous = current
		}
		if retry.WaitForTick(ctx, sampleInterval) != nil {
			return
		}
	}
}

func (s *RedisSampler) addSample(sample RedisSample) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	// Stored elements are never overwritten, so ListRedisSamples needs no copy.
	s.samples = append(s.samples[max(len(s.samples)+1-maxSampleCount, 0):], sample)
}

// ListRedisSamples implements Source. The caller must not modify the result.
func (s *RedisSampler) ListRedisSamples() []RedisSample {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return slices.Clip(s.samples)
}

type infoRead struct {
	readAt time.Time
	info   redisconn.Info
}

// computeSample subtracts the counters of each master separately, because one may restart while the others continue.
func computeSample(previous, current infoRead) RedisSample {
	sample := RedisSample{
		Time: current.readAt, UsedBytes: current.info.Sum("used_memory"), MaxBytes: current.info.Sum("maxmemory"),
		IsServerReplaced: current.info.IsServerReplaced(previous.info.ListServerIDs()),
	}
	interval := current.readAt.Sub(previous.readAt)
	for _, shard := range current.info {
		if (redisconn.Info{shard}).Sum("maxmemory") == 0 {
			sample.MaxBytes = 0
		}
		index := slices.IndexFunc(previous.info, func(earlier map[string]string) bool { return earlier["run_id"] == shard["run_id"] })
		if index < 0 || interval > 3*sampleInterval {
			continue
		}
		computeIncrease := func(field string) int64 {
			return redisconn.Info{shard}.Sum(field) - redisconn.Info{previous.info[index]}.Sum(field)
		}
		hitCount, missCount, evictionCount := computeIncrease("keyspace_hits"), computeIncrease("keyspace_misses"), computeIncrease("evicted_keys")
		if min(hitCount, missCount, evictionCount) < 0 { // CONFIG RESETSTAT
			continue
		}
		// Redis counts the expiry reads of readiness's key samples as lookups, and they can outnumber an
		// application's. Subtracting them from the hits first never overstates the hit rate.
		expiryReadCount := max(countExpiryReads(shard)-countExpiryReads(previous.info[index]), 0)
		sample.HitCount += max(hitCount-expiryReadCount, 0)
		sample.MissCount += max(missCount-max(expiryReadCount-hitCount, 0), 0)
		sample.EvictionCount += evictionCount
		sample.Interval = interval
	}
	return sample
}

// countExpiryReads parses fields such as "cmdstat_pexpiretime:calls=20,usec=9".
func countExpiryReads(shard map[string]string) (readCount int64) {
	for _, field := range []string{"cmdstat_pexpiretime", "cmdstat_pttl"} {
		callsText, _, _ := strings.Cut(strings.TrimPrefix(shard[field], "calls="), ",")
		callCount, _ := strconv.ParseInt(callsText, 10, 64) // a command that was never called has no field
		readCount += callCount
	}
	return readCount
}
