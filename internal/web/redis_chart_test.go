package web

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
)

func TestSampleOfAClusterCountsAllMastersAndNoExpiryReads(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, servers.ClusterOptions{})
	readInfo := func(readAt time.Time) infoRead {
		info, err := cluster.ReadShardInfo(t.Context(), "all")
		require.NoError(t, err)
		return infoRead{readAt, info}
	}
	previous := readInfo(noon)
	var keys []string
	for i := range 30 {
		keys = append(keys, fmt.Sprint("key", i))
		require.NoError(t, cluster.Set(t.Context(), keys[i], 1, time.Hour).Err())
		cluster.Get(t.Context(), keys[i])
		cluster.MGet(t.Context(), "{"+keys[i]+"}a", "{"+keys[i]+"}b")
	}
	_, err := cluster.ReadExpiryTimes(t.Context(), keys)
	require.NoError(t, err)
	sample := computeSample(previous, readInfo(noon.Add(sampleInterval)))
	assert.Equal(t, []int64{30, 60}, []int64{sample.HitCount, sample.MissCount})
	assert.Positive(t, sample.UsedBytes)
	assert.False(t, sample.IsServerReplaced)
}

func TestSampleSkipsARestartedMasterAResetAndAGap(t *testing.T) {
	newShard := func(runID string, hitCount int) map[string]string {
		return map[string]string{"run_id": runID, "keyspace_hits": fmt.Sprint(hitCount)}
	}
	previous, later := infoRead{noon, redisconn.Info{newShard("a", 100), newShard("b", 100)}}, noon.Add(sampleInterval)
	assert.Equal(t, RedisSample{Time: later, Interval: sampleInterval, HitCount: 7, IsServerReplaced: true},
		computeSample(previous, infoRead{later, redisconn.Info{newShard("c", 5000), newShard("a", 107)}}))
	assert.Equal(t, RedisSample{Time: later}, computeSample(previous, infoRead{later, redisconn.Info{newShard("a", 1), newShard("b", 1)}}))
	assert.Zero(t, computeSample(previous, infoRead{noon.Add(time.Hour), previous.info}).Interval)
	assert.Equal(t, RedisSample{Time: noon}, computeSample(infoRead{}, previous))
}

func TestChartHasBoundedSamplesAGapForAnOutageAndMarks(t *testing.T) {
	var sampler RedisSampler
	for age := 7 * time.Hour; age >= 0; age -= sampleInterval {
		if age < 5*time.Minute || age > 6*time.Minute {
			sampler.addSample(RedisSample{Time: noon.Add(-age), Interval: sampleInterval, HitCount: 75, MissCount: 25, EvictionCount: 10, UsedBytes: 1e6, MaxBytes: 4e6})
		}
	}
	samples := sampler.ListRedisSamples()
	require.Len(t, samples, maxSampleCount)
	job := newWarmJob(t, "prices", "@hourly")
	job.Triggers.Events = []schedule.Window{{From: noon.Add(-6 * time.Minute), Start: noon.Add(-3 * time.Minute), End: noon.Add(time.Hour)}}
	job.History = []state.Run{{Due: schedule.Due{Cause: schedule.Preload}, Outcome: state.OK, Started: noon.Add(-6 * time.Minute), Seconds: 90}, {Outcome: state.OK, Started: noon.Add(-time.Hour)}}

	chart := newRedisChart(samples, []readiness.Job{job, job}, selection{Range: "15m"}, timeFormatter{noon, time.UTC})
	assert.Equal(t, []string{"75%", "5/s", "1.0 MB", "2/s"}, []string{chart.Plots[0].Value, chart.Plots[1].Value, chart.Plots[2].Value, chart.Plots[3].Value})
	assert.Equal(t, 2, strings.Count(chart.Plots[0].Line, "M"))
	assert.True(t, strings.HasSuffix(chart.Plots[2].Line, "100.00,75.0h0"), chart.Plots[2].Line)
	require.Len(t, chart.Runs, 1)
	assert.Equal(t, "preload", chart.Runs[0].Class)
	assert.InDeltaSlice(t, []float64{0.6, 0.1, 0.6, 0.8}, []float64{chart.Runs[0].X, chart.Runs[0].Width, chart.Leads[0].X, chart.Windows[0].X}, 1e-9)

	chart = newRedisChart(samples, nil, selection{}, timeFormatter{noon.Add(time.Minute), time.UTC})
	assert.Equal(t, "–", chart.Plots[0].Value, "an old sample is not the current value")
}
