package scenarios_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
)

// The markers of the requests that write price:1.
const (
	usualPriceWrite = "\nprice:1\r\n$3\r\n100\r"
	salePriceWrite  = "\nprice:1\r\n$2\r\n50\r"
)

// clusterSwitchFixture has the usual prices in a Cluster of one shard, and a sale that starts in a day.
type clusterSwitchFixture struct {
	switchFixture
	proxy *servers.Proxy
}

func newClusterSwitchFixture(t *testing.T) clusterSwitchFixture {
	cluster := testenv.StartCluster(t, servers.ClusterOptions{ShardCount: 1, Proxied: true})
	cluster.Settings.URL += "?read_timeout=60s"
	f := switchFixture{testenv.NewCLIFixtureOn(t, testenv.CreateDatabase(t, switchTables), cluster.Client, cluster.Settings)}
	f.DB.MustExec("CREATE FUNCTION is_readable() RETURNS bool LANGUAGE sql AS 'SELECT true'")
	f.writeJob(switchQuery+" AND is_readable()", switchWarmup)
	f.addSale(24 * time.Hour)
	f.RunCommand("run", "prices").RequireExit(0)
	return clusterSwitchFixture{f, cluster.Servers.Masters[0].Proxy}
}

// startHeldRun returns once a run's batch is in flight. It has refusalCount attempts refused first, each of which doubles the timeout.
func (f clusterSwitchFixture) startHeldRun(refusalCount int, afterFirstAttempt func()) (*servers.Preheat, *servers.Interceptor) {
	heldWrite := f.proxy.HoldRequest(usualPriceWrite)
	run := f.StartCommand("run", "prices")
	testenv.WaitForInterceptor(f.T, heldWrite)
	afterFirstAttempt()
	for range refusalCount {
		deadlines, err := f.ZRevRangeWithScores(f.T.Context(), "preheat:{prices}:deadlines:1", 0, 0).Result()
		require.NoError(f.T, err)
		testenv.WaitUntil(f.T, "the deadline has passed", func() bool { return time.Now().UnixMilli() > int64(deadlines[0].Score) })
		nextWrite := f.proxy.HoldRequest(usualPriceWrite)
		heldWrite.Release()
		heldWrite = nextWrite
		testenv.WaitForInterceptor(f.T, heldWrite)
	}
	run.Signal(syscall.SIGSTOP)
	return run, heldWrite
}

// disableRuns keeps later runs from repairing a key. It first lets the run after the switch
// for moment end, since a run that is stopped and cannot settle deletes its keys.
func (f clusterSwitchFixture) disableRuns(moment time.Time) {
	testenv.WaitUntil(f.T, "a run has followed the switch", func() bool {
		record, err := state.New(f.Client, f.Client).ReadJobRecord(f.T.Context(), "prices")
		return err == nil && record.HasSwitched(moment) && !record.HasUnsettledSwitch() && !record.Unfinished
	})
	f.RunCommand("pause", "prices").RequireExit(0)
	f.DB.MustExec("DROP FUNCTION is_readable") // DDL on a table could wait for a stopped process's lock
}

// The event is moved earlier only once a batch is in flight, so no step has to complete before the moment.
func TestDelayedClusterBatchChangesNoKeyAfterASwitch(t *testing.T) {
	t.Parallel()
	for name, testCase := range map[string]struct {
		notice                        time.Duration
		refusalCount                  int
		isSetEvicted                  bool
		isLate, isAppliedBeforeSwitch bool
	}{
		"on time, delayed request":    {notice: cache.BatchDeliveryTimeout},
		"late, delayed request":       {refusalCount: 1, isLate: true},
		"late, deadlines evicted":     {refusalCount: 1, isLate: true, isSetEvicted: true},
		"short notice, delayed reply": {isAppliedBeforeSwitch: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newClusterSwitchFixture(t)
			var start time.Time
			run, heldWrite := f.startHeldRun(testCase.refusalCount, func() {
				if testCase.isLate {
					start = f.setSale(time.Millisecond, "move", "sale")
				}
			})
			if testCase.isSetEvicted {
				require.NoError(t, f.Del(t.Context(), "preheat:{prices}:deadlines:1").Err())
				record, err := state.New(f.Client, f.Client).ReadJobRecord(t.Context(), "prices")
				require.NoError(t, err)
				defer func() {
					switched, err := state.New(f.Client, f.Client).ReadJobRecord(t.Context(), "prices")
					require.NoError(t, err)
					require.WithinRange(t, record.BatchDeadline, start, switched.LastSwitch.CompletedAt)
				}()
			}
			if testCase.isAppliedBeforeSwitch {
				heldWrite.Release()
			}
			if !testCase.isLate {
				start = f.setSale(testCase.notice+time.Millisecond, "move", "sale")
			}
			daemon, _ := f.StartDaemon()
			f.waitForPrices(salePrices, start)
			waitForAnyLog(t, `"switch done"`, daemon)

			f.disableRuns(start)
			heldWrite.Release()
			run.Signal(syscall.SIGCONT)
			testenv.WaitForExit(t, run)
			requireValues(f.CLIFixture, salePrices)
		})
	}
}

func TestDelayedBatchOfASwitchChangesNoKeyAfterTheNextSwitch(t *testing.T) {
	t.Parallel()
	f := newClusterSwitchFixture(t)
	heldPreload := f.proxy.HoldRequest(":unsettled") // holds the first daemon's preload, so that its switch sends the marker
	heldWrite := f.proxy.HoldRequest(salePriceWrite)
	start := f.setSale(0, "move", "sale")
	first, _ := f.StartDaemon()
	testenv.WaitForInterceptor(t, heldWrite)
	first.Signal(syscall.SIGSTOP)
	heldPreload.Release() // if the switch stopped the preload before that request, it would hold the second daemon's run
	second, _ := f.StartDaemon()
	f.waitForPrices(salePrices, start)

	// A window cannot be moved into the past, so the start of another one switches the prices back.
	end := time.Now().Add(time.Millisecond).UTC().Truncate(time.Millisecond)
	f.DB.MustExec("UPDATE sale SET period = tstzrange($1, $2)", start, end)
	f.RunCommand("schedule", "add", "prices", "--start", end.Format(time.RFC3339Nano), "--duration", "1h").RequireExit(0)
	f.waitForPrices(usualPrices, end)

	f.disableRuns(end)
	second.Kill()
	heldWrite.Release()
	first.Signal(syscall.SIGCONT)
	waitForAnyLog(t, "switch failed", first)
	requireValues(f.CLIFixture, usualPrices)
}
