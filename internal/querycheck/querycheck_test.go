package querycheck

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

func TestChecksAreDueAtStartupBeforeAPreloadAndAfterAFailure(t *testing.T) {
	const duration = 30 * time.Hour
	start := time.Date(2027, 11, 25, 0, 0, 0, 0, time.UTC)
	// listCheckTimes simulates the polls of duration. The query is invalid until fixedAfter.
	listCheckTimes := func(entry jobEntry, record state.Record, fixedAfter time.Duration) (checkTimes []time.Duration) {
		for elapsed := time.Duration(0); elapsed < duration; elapsed += time.Second {
			now, visibleRecord := start.Add(elapsed), record
			if record.LastFailure != nil && now.Before(record.LastFailure.Started) {
				visibleRecord.LastFailure = nil
			}
			if entry.isDue(visibleRecord, now) {
				checkTimes, entry.last, entry.checkedPreloadAt = append(checkTimes, elapsed), state.QueryCheck{CheckedAt: now}, entry.preloadAt
				if elapsed < fixedAfter {
					entry.last.Error = "an error"
				}
			}
		}
		return checkTimes
	}
	cron, err := schedule.ParseCron("@hourly", time.UTC)
	require.NoError(t, err)
	manualJob, scheduledJob := &jobs.Job{}, &jobs.Job{Triggers: schedule.Triggers{Schedule: cron}}

	assert.Empty(t, listCheckTimes(jobEntry{job: scheduledJob}, state.Record{}, 0))
	assert.Equal(t, []time.Duration{0, 6 * time.Hour, 29 * time.Hour, duration - 5*time.Minute},
		listCheckTimes(jobEntry{job: scheduledJob, preloadAt: start.Add(duration)}, state.Record{}, 0))
	assert.Equal(t, []time.Duration{0, retryInterval, 2 * retryInterval}, listCheckTimes(jobEntry{job: manualJob}, state.Record{}, 20*time.Second))
	assert.Equal(t, []time.Duration{0, time.Hour}, listCheckTimes(jobEntry{job: manualJob}, state.Record{LastFailure: &state.Run{Started: start.Add(time.Hour)}}, 0))
}
