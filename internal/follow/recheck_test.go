package follow

import (
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestKeyIsRecheckedAfterItsLatestChange(t *testing.T) {
	var queue recheckQueue
	start := time.Unix(1000, 0)
	queue.addKeys(tupleSet{"once": {}, "twice": {}}, start)
	secondsByKey := map[tuple][]int{}
	for now := start; now.Before(start.Add(time.Hour)); now = now.Add(recheckGranularity) {
		if now.Sub(start) == 3*time.Second {
			queue.addKeys(tupleSet{"twice": {}}, now)
		}
		for _, key := range queue.takeDueKeys(now) {
			secondsByKey[key] = append(secondsByKey[key], int(now.Sub(start).Seconds()))
		}
	}
	require.Equal(t, map[tuple][]int{"once": {1, 5, 30, 120, 600}, "twice": {1, 4, 8, 33, 123, 603}}, secondsByKey)
	require.Empty(t, queue.generations)
	require.Zero(t, queue.getNextDueTime())
}

func TestKeyThatDoesNotFitIsReported(t *testing.T) {
	var overflowStages []int
	queue, keys := recheckQueue{onOverflow: func(stage int) { overflowStages = append(overflowStages, stage) }}, tupleSet{}
	for id := range maxRechecksPerStage + 1 {
		keys[tuple(strconv.Itoa(id))] = struct{}{}
	}
	queue.addKeys(keys, time.Now())
	require.Equal(t, []int{0}, overflowStages)
	require.Len(t, queue.generations, maxRechecksPerStage)
}

func TestReloadSchedule(t *testing.T) {
	start := time.Unix(1000, 0)
	for name, c := range map[string]struct {
		update          func(s *reloadSchedule, second int, now time.Time)
		expectedSeconds []int
	}{
		"brief load": {func(s *reloadSchedule, second int, now time.Time) {
			if second == 0 {
				s.addRechecks(0, 10*time.Millisecond, now)
			}
		}, []int{1, 5, 30, 120, 600}},
		"long load": {func(s *reloadSchedule, second int, now time.Time) {
			if second == 0 {
				s.addRechecks(0, 30*time.Second, now)
			}
		}, []int{900}},
		"constant overflow": {func(s *reloadSchedule, second int, now time.Time) {
			if second <= 1000 {
				s.addRechecks(4, time.Second, now)
			}
		}, []int{600, 1200, 1600}},
		"clock": {func(s *reloadSchedule, second int, now time.Time) {
			if second < 100 {
				s.addClockReload(time.Second, now)
			}
		}, []int{60, 121}},
	} {
		var reloads reloadSchedule
		var actualSeconds []int
		for second := range 3600 {
			now := start.Add(time.Duration(second) * time.Second)
			if c.update(&reloads, second, now); reloads.takeDueReloads(now) {
				actualSeconds = append(actualSeconds, second)
			}
		}
		require.Equal(t, c.expectedSeconds, actualSeconds, name)
		require.Zero(t, reloads.getNextDueTime(), name)
	}
}
