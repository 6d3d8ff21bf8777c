package web

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"
)

// findPeakRate returns the highest rate of expiry in keys per second, and when it starts.
//
// The busiest second of a sample overstates the rate. So it tries intervals of 1, 2, 4, ... seconds, and
// selects the one with the highest lower confidence bound. Without sampling, that is the busiest second.
func findPeakRate(allSeries []expirySeries) (keysPerSecond float64, start time.Time) {
	const standardErrors = 4
	// A bucket holds the estimated key count of one second, and the variance of that estimate.
	type bucket struct {
		second             int64
		keyCount, variance float64
	}
	bySecond := map[int64]bucket{}
	for _, series := range allSeries {
		for _, unixMilli := range series.expiryTimes {
			second := unixMilli / 1000
			sum := bySecond[second]
			bySecond[second] = bucket{second, sum.keyCount + series.weight, sum.variance + series.weight*(series.weight-1)}
		}
	}
	buckets := slices.SortedFunc(maps.Values(bySecond), func(a, b bucket) int { return cmp.Compare(a.second, b.second) })

	highestBound, totalSeconds := math.Inf(-1), buckets[len(buckets)-1].second-buckets[0].second+1
	for intervalSeconds := int64(1); intervalSeconds < 2*totalSeconds; intervalSeconds *= 2 {
		var keyCount, variance float64
		endIndex := 0
		for _, first := range buckets {
			for ; endIndex < len(buckets) && buckets[endIndex].second < first.second+intervalSeconds; endIndex++ {
				keyCount, variance = keyCount+buckets[endIndex].keyCount, variance+buckets[endIndex].variance
			}
			seconds := float64(min(intervalSeconds, totalSeconds))
			if bound := (keyCount - standardErrors*math.Sqrt(max(variance, 0))) / seconds; bound > highestBound {
				highestBound, keysPerSecond, start = bound, keyCount/seconds, time.Unix(first.second, 0)
			}
			keyCount, variance = keyCount-first.keyCount, variance-first.variance
		}
	}
	return keysPerSecond, start
}
