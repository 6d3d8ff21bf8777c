package runner

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

func TestRestoreOrEditedWindowOutdatesKeysOutsideTheResult(t *testing.T) {
	loadTime := time.Date(2027, 11, 26, 6, 0, 0, 0, time.UTC)
	isAfterSwitch := func(options Options, isProven bool, windowDigest string) bool {
		env := &Env{EffectiveTime: loadTime.Add(time.Hour)}
		env.applySwitchState(StoredJobState{
			Job: &jobs.Job{Params: []jobs.Param{{Name: "as_of", From: jobs.EffectiveTime}}}, IsProven: isProven,
			Record: state.Record{
				LastSuccess:     &state.SuccessfulLoad{Started: loadTime, EffectiveTime: loadTime, WindowDigest: windowDigest},
				ValuesChangedAt: loadTime,
			},
		}, options)
		return env.IsAfterSwitch
	}
	daemonOptions := Options{Daemon: &DaemonOptions{}}
	require.False(t, isAfterSwitch(daemonOptions, true, ""))
	require.True(t, isAfterSwitch(daemonOptions, false, ""))
	require.True(t, isAfterSwitch(daemonOptions, true, "a removed window"))
	require.True(t, isAfterSwitch(Options{Purpose: state.Load}, false, ""))
	require.False(t, isAfterSwitch(Options{}, false, ""), "read-only work has not read the proof")
}
