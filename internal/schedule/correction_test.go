package schedule

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestEditedWindowIsNotReloadedAfterALoadOfAnotherReplica(t *testing.T) {
	reloadedAt := time.Date(2027, 11, 26, 0, 0, 0, 0, time.UTC)
	input := Input{HasEffectiveTime: true, HasEditedWindow: true, LastLoad: &Load{Started: reloadedAt.Add(-time.Second)}, Local: LocalState{ReloadedAt: reloadedAt}}
	decision := input.Decide(reloadedAt)
	require.Equal(t, Switch, decision.Run.Cause)
	require.True(t, decision.IsCorrection)

	input.LastLoad.Started = reloadedAt.Add(time.Second)
	require.Zero(t, input.Decide(reloadedAt.Add(time.Minute)).Run)
}
