package daemon_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/testenv"
)

const daily = `schedule: "@daily"`

func replaceQuery(jobLine string) string { return strings.Replace(jobLine, "SELECT 1", "SELECT 2", 1) }

func TestInvalidFileKeepsTheOldJobsAndIsReportedUntilItIsFixed(t *testing.T) {
	newDaemonFixture(t, formatWarmupJob("a", `schedule: "@every 5s"`)).runAt(t, noon, func(s *clockFixture) {
		d := s.startReplica()
		s.expectRuns(second, "a 12:00:00")
		s.writeJobs(s.T, formatWarmupJob("a", `shedule: "@every 5s"`))
		s.expectRuns(5*second, "a 12:00:05")
		require.Contains(s, d.scrapeMetrics(), "preheat_config_last_reload_successful 0")
		daemons, err := d.GetRunner().Store.ListDaemons(s.Context())
		require.NoError(s, err)
		require.Contains(s, daemons[0].ReloadError, "shedule")

		s.writeJobs(s.T, formatWarmupJob("b", daily))
		d.hangups <- syscall.SIGHUP
		s.expectRuns(10*second, "b 12:00:06")
		require.Contains(s, d.scrapeMetrics(), "preheat_config_last_reload_successful 1")
		require.NotContains(s, d.scrapeMetrics(), `job_name="a"`)
	})
}

func TestConfigMapSwapRerunsOnlyTheJobWhoseDefinitionChanged(t *testing.T) {
	f := newDaemonFixture(t, formatWarmupJob("unused", ""))
	dir := t.TempDir()
	publish := func(version string, jobLines ...string) {
		require.NoError(t, os.Mkdir(filepath.Join(dir, version), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(dir, version, "jobs.yaml"), f.formatJobsFile(jobLines...), 0o600))
		require.NoError(t, os.Symlink(version, filepath.Join(dir, "..data_tmp")))
		require.NoError(t, os.Rename(filepath.Join(dir, "..data_tmp"), filepath.Join(dir, "..data")))
	}
	publish("..1", formatWarmupJob("a", daily))
	f.path = filepath.Join(dir, "jobs.yaml")
	require.NoError(t, os.Symlink("..data/jobs.yaml", f.path))
	f.runAt(t, noon, func(s *clockFixture) {
		s.startReplica()
		s.expectRuns(startupDelay, "a 12:00:00")
		publish("..2", formatWarmupJob("a", daily+", priority: 3"), formatWarmupJob("b", daily))
		s.expectRuns(5*second, "b 12:00:01")
		publish("..3", replaceQuery(formatWarmupJob("a", daily)), formatWarmupJob("b", daily))
		s.expectRuns(5*second, "a 12:00:06")
	})
}

func TestReplicasWithDifferentFilesDoNotUndoEachOther(t *testing.T) {
	f := newDaemonFixture(t, formatWarmupJob("a", daily))
	f.runAt(t, noon, func(s *clockFixture) {
		s.startReplica()
		s.expectRuns(second, "a 12:00:00")
		f.path += ".next"
		s.writeJobs(s.T, replaceQuery(formatWarmupJob("a", daily)))
		s.startReplica()
		s.expectRuns(20*second, "a 12:00:01")
	})
}

func TestRunOfAChangedJobIsRestarted(t *testing.T) {
	f := newDaemonFixture(t, formatWarmupJob("a", daily))
	f.work = newSleepingWork(10 * second)
	f.runAt(t, noon, func(s *clockFixture) {
		d := s.startReplica()
		s.expectRuns(2*second, "a 12:00:00")
		s.writeJobs(s.T, replaceQuery(formatWarmupJob("a", daily)))
		d.hangups <- syscall.SIGHUP
		s.expectRuns(20*second, "a 12:00:02")
		stopped := s.readStatus("a").History[1]
		require.Equal(s, state.Cancelled, stopped.Outcome)
		require.Contains(s, stopped.Error, "definition changed")
	})
}

func TestNewRedisSettingsWarmTheNewServerAndKeepPauses(t *testing.T) {
	f := newDaemonFixture(t, formatWarmupJob("a", daily), formatWarmupJob("paused", daily))
	next := testenv.StartRedis(t)
	f.runAt(t, noon, func(s *clockFixture) {
		_, err := s.operator.Store.SetPaused(s.Context(), "paused", true, "op")
		require.NoError(s, err)
		d := s.startReplica()
		s.expectRuns(2*second, "a 12:00:00")
		f.server = next
		s.writeJobs(s.T, formatWarmupJob("a", daily), formatWarmupJob("paused", daily))
		d.hangups <- syscall.SIGHUP
		s.expectRuns(5*second, "a 12:00:02")
	})
	require.Positive(t, next.DBSize(t.Context()).Val())
}
