package daemon_test

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
)

func TestPreloadIsLoggedAsOrphanedOnlyOnceNoDaemonHasItsJob(t *testing.T) {
	f := newDaemonFixture(t, formatWarmupJob("sale", ""))
	otherPath := filepath.Join(t.TempDir(), "other.yaml")
	require.NoError(t, os.WriteFile(otherPath, f.formatJobsFile(formatWarmupJob("other", "")), 0o600))
	logFile, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	defer logFile.Close()
	f.runAt(t, noon, func(s *clockFixture) {
		countWarningsAfter := func(delay time.Duration) int {
			s.expectRuns(delay)
			logText, err := os.ReadFile(logFile.Name())
			require.NoError(s, err)
			return strings.Count(string(logText), "a preload has no job")
		}
		owner := s.startReplica()
		s.startReplicaWithFile(otherPath, slog.New(slog.NewTextHandler(logFile, nil)))
		s.expectRuns(time.Second)
		start := noon.Add(time.Hour)
		_, err := s.operator.Store.AddPreload(s.Context(), "sale", schedule.Window{From: start, Start: start, End: start.Add(time.Hour)}, "test")
		require.NoError(s, err)
		require.Zero(s, countWarningsAfter(2*state.DaemonTTL))
		owner.stop()
		require.Equal(s, 1, countWarningsAfter(2*state.DaemonTTL))
	})
}
