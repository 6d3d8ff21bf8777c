package scenarios_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/testenv"
)

func formatSaleEvent(start time.Time) string {
	return fmt.Sprintf("event: {start: %q, duration: 2h, lead: 1m}", start.UTC().Format(time.RFC3339))
}

// newOpenSaleFixture returns a job that has loaded the sale prices.
func newOpenSaleFixture(t *testing.T, settings string) switchFixture {
	f := switchFixture{testenv.NewCLIFixture(t, switchTables, "UPDATE sale SET period = '(,)'")}
	f.writeJob(switchQuery, settings)
	f.RunCommand("run", "prices").RequireExit(0)
	requireValues(f.CLIFixture, salePrices)
	return f
}

func TestEditOfAStartedWindowInTheFileReloadsTheJob(t *testing.T) {
	t.Parallel()
	t.Run("an event is moved, and moved back", func(t *testing.T) {
		t.Parallel()
		openSale := switchRefresh + ", " + formatSaleEvent(time.Now().Add(-time.Hour))
		f := newOpenSaleFixture(t, openSale)
		daemon, _ := f.StartDaemon()
		f.DB.MustExec("UPDATE sale SET period = 'empty'")
		f.writeJob(switchQuery, switchRefresh+", "+formatSaleEvent(time.Now().Add(5*time.Hour)))
		f.waitForPrices(usualPrices, time.Time{})
		waitForAnyLog(t, `"run done"`, daemon)

		f.DB.MustExec("UPDATE sale SET period = '(,)'")
		f.writeJob(switchQuery, openSale)
		f.waitForPrices(salePrices, time.Time{})
	})
	t.Run("a peak is removed while no daemon runs", func(t *testing.T) {
		t.Parallel()
		peakStart := time.Now().Add(-time.Hour).UTC()
		f := newOpenSaleFixture(t, fmt.Sprintf(`%s, timezone: UTC, peak: {start: "%d %d * * *", duration: 2h}`, switchWarmup, peakStart.Minute(), peakStart.Hour()))
		f.DB.MustExec("UPDATE sale SET period = 'empty'")
		f.writeJob(switchQuery, switchWarmup)
		f.RunCommand("status", "--check").RequireExit(1, "no run has followed")

		daemon, _ := f.StartDaemon()
		f.waitForPrices(usualPrices, time.Time{})
		waitForAnyLog(t, `"run done"`, daemon)
		f.RunCommand("status", "--check").RequireExit(0)
		require.Equal(t, 1, strings.Count(daemon.Stderr(), `"run started"`))
	})
}

func TestSalePricesRestoredAfterTheWindowAreHealed(t *testing.T) {
	t.Parallel()
	f := switchFixture{testenv.NewCLIFixture(t, switchTables, "UPDATE sale SET period = '(,)'")}
	f.WriteJobs(fmt.Sprintf("[{name: prices, query: %q, params: {as_of: {from: effective_time}}, %s, %s}]\nstate: {url: %q}",
		switchQuery, switchWarmup, formatSaleEvent(time.Now().Add(-5*time.Hour)), testenv.StartRedis(t).Settings.URL))
	f.RunCommand("run", "prices").RequireExit(0)
	require.NoError(t, f.Save(t.Context()).Err())
	f.DB.MustExec("UPDATE sale SET period = 'empty'")
	f.RunCommand("run", "prices").RequireExit(0)
	require.NoError(t, f.RedisServer.Server.Restart())
	f.Client = testenv.OpenClient(t, f.RedisSettings)
	f.RunCommand("status", "--check").RequireExit(1, "restarted")
	requireValues(f.CLIFixture, salePrices)

	daemon, _ := f.StartDaemon()
	f.waitForPrices(usualPrices, time.Time{})
	waitForAnyLog(t, `"run done"`, daemon)
	f.RunCommand("status", "--check").RequireExit(0)
}

func TestSalePricesAreHealedAfterTheRecordIsLost(t *testing.T) {
	t.Parallel()
	f, stateRedis := switchFixture{testenv.NewCLIFixture(t, switchTables, "UPDATE sale SET period = '(,)'")}, testenv.StartRedis(t)
	f.WriteJobs(fmt.Sprintf("[{name: prices, query: %q, params: {as_of: {from: effective_time}}, %s, %s}]\nstate: {url: %q}",
		saleOnlyQuery, switchRefresh, formatSaleEvent(time.Now().Add(-5*time.Hour)), stateRedis.Settings.URL))
	f.RunCommand("run", "prices").RequireExit(0)
	require.NoError(t, f.Save(t.Context()).Err())
	f.DB.MustExec("UPDATE sale SET period = tstzrange(NULL, now())")
	f.RunCommand("run", "prices", "--force").RequireExit(0)
	require.NoError(t, stateRedis.FlushAll(t.Context()).Err())
	require.NoError(t, f.RedisServer.Server.Restart())
	f.Client = testenv.OpenClient(t, f.RedisSettings)
	f.RunCommand("status", "--check").RequireExit(1, "not loaded")
	require.Len(t, f.ListMatchingKeys("price:*"), 3)

	daemon, _ := f.StartDaemon()
	waitForAnyLog(t, `"run done"`, daemon)
	require.Empty(t, f.ListMatchingKeys("price:*"))
}

func TestRunAfterASwitchDoesNotQueueBehindOtherJobs(t *testing.T) {
	t.Parallel()
	f := newSwitchFixture(t, switchQuery, switchWarmup)
	f.WriteJobs(fmt.Sprintf(`[{name: prices, query: %q, params: {as_of: {from: effective_time}}, %s},
  {name: slow, query: "SELECT 1 AS id FROM pg_sleep(600)", warmup: {key: "slow:{id}", ttl: 1h}, priority: 1, %s}]`+"\nmax_concurrent: 1",
		switchQuery, switchWarmup, formatSaleEvent(time.Now())))
	daemon, _ := f.StartDaemon()
	waitForAnyLog(t, `"run started" job=slow`, daemon)
	f.addSale(0)
	waitForAnyLog(t, `"run done" job=prices cause=switch`, daemon)
	requireValues(f.CLIFixture, salePrices)
}
