package readiness

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestReportSharesRoundTripsAndRereadsOnlyWhatChanged(t *testing.T) {
	t.Parallel()
	const jobCount = 30
	f := testenv.NewCLIFixture(t)
	var jobsYAML strings.Builder
	for i := range jobCount {
		fmt.Fprintf(&jobsYAML, "\n- {name: job%d, query: \"SELECT id FROM generate_series(0, %d) id\", warmup: {key: \"job%[1]d:{id}\", ttl: 1h}}", i, i%4)
	}
	f.WriteJobs(jobsYAML.String())
	f.RunCommand("run", "--all").RequireExit(0)
	f.RunCommand("verify", "job0").RequireExit(0)
	proxiedCache, proxy := f.RedisServer.ConnectViaProxy(t)
	config, err := jobs.LoadConfig(f.ConfigPath)
	require.NoError(t, err)
	config.Redis = proxiedCache.Settings
	r, err := runner.Open(config, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	defer r.Close()
	monitor := NewMonitor(r)
	// readReport returns the names of the jobs that are not ready, and the round trips after Sync.
	readReport := func() (unreadyJobs []string, roundTripCount int64) {
		_, err := monitor.Sync(t.Context())
		require.NoError(t, err)
		require.NoError(t, f.Client.ConfigResetStat(t.Context()).Err())
		countBefore := proxy.CountRoundTrips()
		report, err := monitor.ReadReport(t.Context(), config.Jobs, Options{SkipsIdleLeases: true})
		require.NoError(t, err)
		for i, job := range report.Jobs {
			require.Len(t, job.KeySample.ExpiryTimes, i%4+1)
			if job.Readiness.Status != Ready {
				unreadyJobs = append(unreadyJobs, job.Name)
			}
		}
		return unreadyJobs, proxy.CountRoundTrips() - countBefore
	}

	require.NoError(t, f.Client.Del(t.Context(), "job7:1").Err())
	unreadyJobs, roundTripCount := readReport()
	require.Equal(t, []string{"job7"}, unreadyJobs)
	require.Less(t, roundTripCount, int64(jobCount))

	require.NoError(t, f.Client.Del(t.Context(), "job22:2").Err())
	for _, cached := range monitor.reader.samplesByJob {
		cached.refreshedAt = time.Time{}
	}
	unreadyJobs, _ = readReport()
	require.Equal(t, []string{"job7", "job22"}, unreadyJobs)
	commandStats := f.Client.Info(t.Context(), "commandstats").Val()
	require.Contains(t, commandStats, "cmdstat_pexpiretime:")
	for _, command := range []string{"get", "hscan", "lindex"} {
		require.NotContains(t, commandStats, "cmdstat_"+command+":")
	}

	verifications := state.Verifications{Cache: f.Client}
	stored, err := verifications.ReadAll(t.Context())
	require.NoError(t, err)
	stored["job0"].Check.Wrong = 1
	require.NoError(t, verifications.Save(t.Context(), "job0", *stored["job0"]))
	unreadyJobs, _ = readReport()
	require.Equal(t, []string{"job0", "job7", "job22"}, unreadyJobs)

	updater := NewReportUpdater(r, nil)
	// updateReport returns the jobs that were assessed again, although no review of them was due.
	updateReport := func() (report Report, assessedJobs []string) {
		reviewAt := time.Now().Add(time.Hour)
		for i := range updater.assessedAt {
			updater.assessedAt[i] = reviewAt
		}
		report, err := updater.ReadReport(t.Context())
		require.NoError(t, err)
		for i, job := range report.Jobs {
			if !updater.assessedAt[i].Equal(reviewAt) {
				assessedJobs = append(assessedJobs, job.Name)
			}
		}
		return report, assessedJobs
	}
	firstReport, _ := updateReport()
	f.RunCommand("run", "job7").RequireExit(0)
	f.RunCommand("verify", "job0").RequireExit(0)
	report, assessedJobs := updateReport()
	require.Equal(t, []string{"job0", "job7"}, assessedJobs)
	require.Equal(t, []Status{NotReady, Ready, NotReady}, []Status{firstReport.Jobs[7].Readiness.Status, report.Jobs[7].Readiness.Status, report.Jobs[22].Readiness.Status})
	require.NoError(t, f.Client.FlushAll(t.Context()).Err())
	report, assessedJobs = updateReport()
	require.Len(t, assessedJobs, jobCount)
	require.Equal(t, NotReady, report.Jobs[1].Readiness.Status)
}
