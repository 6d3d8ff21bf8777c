package main

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/redis/go-redis/v9"
)

// idRange is an inclusive range of product IDs.
type idRange struct{ first, last int64 }

// These values must match the shop's schema.sql, jobs.yaml and reader options.
var (
	allProducts = idRange{1, 100_000}
	bestsellers = idRange{1, 1000}
	onSale      = idRange{5001, 10_000}
	catalogue   = idRange{20_001, 40_000}
)

const (
	filterErrorRate = 0.01
	maxLoads        = 8 * shopCount
)

func (r idRange) countIDs() int64     { return r.last - r.first + 1 }
func (r idRange) pickRandomID() int64 { return r.first + rand.N(r.countIDs()) }

func (r idRange) listKeys() (keys []string) {
	for id := r.first; id <= r.last; id++ {
		keys = append(keys, formatProductKey(id))
	}
	return keys
}

func pickAbsentID() int64 { return idRange{allProducts.last + 1, 1 << 50}.pickRandomID() }

func newConstantID(id int64) func() int64 { return func() int64 { return id } }

func (f *drillFixture) runSingleAbsentID() []reportRow {
	const requestCount = 1500
	id := newConstantID(allProducts.last + 1)
	plain := f.measureTraffic(traffic{route: "plain", nextID: id, requestCount: requestCount})
	negativeCached := f.measureTraffic(traffic{route: "basic", nextID: id, requestCount: requestCount})
	f.resetCache()
	f.runCommand("run", "known-products")
	filtered := f.measureTraffic(traffic{route: "products", nextID: id, requestCount: requestCount})
	return []reportRow{
		{"1,500 requests for one absent ID", plain.String(), negativeCached.String(), "1 query", len(negativeCached.queries) == 1},
		{"  with the filter", "", filtered.String(), "0 queries", len(filtered.queries) == 0},
	}
}

func (f *drillFixture) runRandomAbsentIDs() []reportRow {
	// Without protection each request is a query, and requestCount of them would take 30 s.
	const requestCount, sampleSize = 100_000, 5000
	plain := f.measureTraffic(traffic{route: "plain", nextID: pickAbsentID, requestCount: sampleSize})
	f.runCommand("run", "known-products")
	filtered := f.measureTraffic(traffic{route: "products", nextID: pickAbsentID, requestCount: requestCount})
	return []reportRow{{
		"100,000 random absent IDs", "first 5,000: " + plain.String(), filtered.String(),
		"at most 1%", len(filtered.queries) <= requestCount*filterErrorRate,
	}}
}

func (f *drillFixture) runHotKey() []reportRow {
	const hotID = 1
	measureExpiry := func(route string) measurement {
		f.runCommand("run", "bestsellers")
		return f.measureTraffic(traffic{route: route, nextID: newConstantID(hotID), during: func() {
			f.recordError(f.cache.PExpire(f.ctx, formatProductKey(hotID), 400*time.Millisecond).Err())
			f.sleepFor(800 * time.Millisecond)
		}})
	}
	plain, protected := measureExpiry("plain"), measureExpiry("basic")
	f.runCommand("run", "featured")
	// The job's value is stale within 2.2 s: its logical_ttl, jitter and rounding.
	logical := f.measureTraffic(traffic{route: "featured", nextID: newConstantID(hotID), during: func() { f.sleepFor(2500 * time.Millisecond) }})
	return []reportRow{
		{"A hot key expires", plain.String(), protected.String(), "1 query", len(protected.queries) == 1},
		{"  with logical expiry", "", fmt.Sprintf("%v, %d waited", logical, logical.missCount),
			"1 query, 0 waited", len(logical.queries) == 1 && logical.missCount == 0},
	}
}

const saleDuration = 4 * time.Second

func (f *drillFixture) runSale() []reportRow {
	f.coldSale = f.measureTraffic(traffic{route: "plain", nextID: onSale.pickRandomID, during: func() { f.sleepFor(saleDuration) }})
	f.resetCache()
	f.startDaemon()
	saleStart := time.Now().Add(3 * time.Second).Truncate(time.Second)
	// The extra second covers requests that are in flight when the clients stop.
	f.runCommand("schedule", "add", "sale", "--start", saleStart.Format(time.RFC3339), "--lead", "2s", "--duration", (saleDuration + time.Second).String())
	f.sleepFor(time.Until(saleStart))
	// The same unprotected code: the preload alone makes the difference.
	f.preloadedSale = f.measureTraffic(traffic{route: "plain", nextID: onSale.pickRandomID, during: func() { f.sleepFor(saleDuration) }})
	return []reportRow{{"A sale opens, cold or preloaded", f.coldSale.String(), f.preloadedSale.String(), "0 queries", len(f.preloadedSale.queries) == 0}}
}

func (f *drillFixture) runMassExpiry() []reportRow {
	_, err := f.cache.Pipelined(f.ctx, func(pipe redis.Pipeliner) error {
		for _, key := range bestsellers.listKeys() {
			pipe.Set(f.ctx, key, "{}", time.Hour)
		}
		return nil
	})
	f.recordError(err)
	plain := f.countPeakExpiries(bestsellers)
	f.resetCache()
	f.runCommand("run", "bestsellers")
	spread := f.countPeakExpiries(bestsellers)
	formatPeak := func(peak int) string { return "peak of " + humanize.Comma(int64(peak)) + " a second" }
	return []reportRow{{"1,000 keys expire, jitter 0 or 300 s", formatPeak(plain), formatPeak(spread), "at most 5", spread <= 5}}
}

// countPeakExpiries returns the maximum number of keys that expire within any one second.
func (f *drillFixture) countPeakExpiries(products idRange) int {
	var seconds []timeRange
	for _, key := range products.listKeys() {
		sinceEpoch, err := f.cache.PExpireTime(f.ctx, key).Result()
		if f.recordError(err) && sinceEpoch < 0 {
			f.recordError(fmt.Errorf("%s is missing or has no TTL", key))
		}
		at := time.Unix(0, 0).Add(sinceEpoch)
		seconds = append(seconds, timeRange{at, at.Add(time.Second)})
	}
	return countMaxOverlap(seconds)
}

func (f *drillFixture) runOutage() []reportRow {
	const warmTimeout = 5 * time.Second
	// Four requests in five are for 200 popular products.
	id := func() int64 {
		if rand.N(5) > 0 {
			return catalogue.first + rand.Int64N(200)
		}
		return catalogue.pickRandomID()
	}
	measureOutage := func(route string) (o measurement, coverageText string, isWarm bool) {
		o = f.measureTraffic(traffic{route: route, nextID: id, during: func() {
			f.sleepFor(500 * time.Millisecond)
			f.redis.Kill()
			f.sleepFor(1500 * time.Millisecond)
			f.recordError(f.redis.Restart())
			elapsed, cachedRatio := f.waitUntilWarm(catalogue, warmTimeout)
			coverageText, isWarm = fmt.Sprintf("%.0f%% warm after %.1f s", 100*cachedRatio, elapsed.Seconds()), cachedRatio == 1 && elapsed <= warmTimeout
		}})
		return o, coverageText, isWarm
	}
	f.runCommand("run", "catalogue")
	plain, plainCoverageText, _ := measureOutage("plain")
	f.resetCache()
	f.startDaemon()
	protected, coverageText, isWarm := measureOutage("products")
	formatConcurrency := func(o measurement) string { return fmt.Sprintf("%v, %d at once", o, countMaxOverlap(o.queries)) }
	return []reportRow{
		{"Redis is killed under load", formatConcurrency(plain), formatConcurrency(protected),
			fmt.Sprintf("at most %d at once", maxLoads), countMaxOverlap(protected.queries) <= maxLoads},
		{"  and comes back empty", plainCoverageText, coverageText, "warm within 5 s", isWarm},
	}
}
