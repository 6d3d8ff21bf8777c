package scenarios_test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
)

// In the sale, product 1 is cheaper, 2 is withdrawn, 3 is new, and 4 is unchanged.
const (
	switchTables = `CREATE TABLE sale AS SELECT 'empty'::tstzrange AS period;
		CREATE TABLE products (id int, price int, sale_price int);
		INSERT INTO products VALUES (1, 100, 50), (2, 100, NULL), (3, NULL, 50), (4, 100, 100)`
	switchQuery = "SELECT * FROM (SELECT id, CASE WHEN period @> $1::timestamptz THEN sale_price ELSE price END AS price " +
		"FROM products, sale ORDER BY id) p WHERE price IS NOT NULL"
	switchWarmup  = `warmup: {key: "price:{id}", value: price, ttl: 1h}`
	switchRefresh = `refresh: {key: "price:{id}", value: price}`
)

var (
	usualPrices = map[string]string{"price:1": "100", "price:2": "100", "price:3": absentValue, "price:4": "100"}
	salePrices  = map[string]string{"price:1": "50", "price:2": absentValue, "price:3": "50", "price:4": "100"}
)

// straddledSaleOffset is the time that a preload and then a manual run have to start writing, also on a loaded machine.
const straddledSaleOffset = 6 * time.Second

type switchFixture struct{ *testenv.CLIFixture }

func (f switchFixture) writeJob(query, settings string) {
	f.WriteJobs(fmt.Sprintf("[{name: prices, query: %q, params: {as_of: {from: effective_time}}, %s}]", query, settings))
}

func newSwitchFixture(t *testing.T, query, settings string) switchFixture {
	f := switchFixture{testenv.NewCLIFixture(t, switchTables)}
	f.writeJob(query, settings)
	f.RunCommand("run", "prices").RequireExit(0)
	return f
}

// setSale stores a period of an hour in the table, and passes it to a subcommand of schedule.
func (f switchFixture) setSale(startOffset time.Duration, subcommand ...string) (start time.Time) {
	start = time.Now().Add(startOffset).UTC().Truncate(time.Millisecond)
	f.DB.MustExec("UPDATE sale SET period = tstzrange($1, $2)", start, start.Add(time.Hour))
	args := append([]string{"schedule"}, subcommand...)
	f.RunCommand(append(args, "--start", start.Format(time.RFC3339Nano), "--duration", "1h", "--lead", "1h")...).RequireExit(0)
	return start
}

func (f switchFixture) addSale(startOffset time.Duration) time.Time {
	return f.setSale(startOffset, "add", "prices", "--name", "sale")
}

// waitForPrices fails if price:1 is ever missing, or if it has its expected value before moment.
func (f switchFixture) waitForPrices(expected map[string]string, moment time.Time) {
	f.T.Helper()
	testenv.WaitUntil(f.T, fmt.Sprint("the prices are ", expected), func() bool {
		value := f.GetStringValue("price:1")
		require.NotEqual(f.T, absentValue, value)
		require.False(f.T, value == expected["price:1"] && time.Now().Before(moment), "price:1 switched early")
		for key, expectedValue := range expected {
			if f.GetStringValue(key) != expectedValue {
				return false
			}
		}
		return true
	})
}

func waitForAnyLog(t *testing.T, text string, daemons ...*servers.Preheat) {
	t.Helper()
	testenv.WaitUntil(t, "a daemon logs "+text, func() bool {
		for _, daemon := range daemons {
			if strings.Contains(daemon.Stderr(), text) {
				return true
			}
		}
		return false
	})
}

func TestValuesSwitchAtTheStartAndTheEndOfAWindow(t *testing.T) {
	t.Parallel()
	runOnStandaloneAndCluster(t, switchTables, func(t *testing.T, fixture *testenv.CLIFixture) {
		f := switchFixture{fixture}
		f.writeJob(switchQuery, switchRefresh)
		f.RunCommand("run", "prices").RequireExit(0)
		first, _ := f.StartDaemon()
		second, _ := f.StartDaemon()
		start := f.addSale(1500 * time.Millisecond)
		f.waitForPrices(salePrices, start)
		waitForAnyLog(t, `"switch done"`, first, second)

		// Moving the end moves the switch back. The table's own start stays in the past.
		end := time.Now().Add(2 * time.Second).UTC().Truncate(time.Millisecond)
		f.DB.MustExec("UPDATE sale SET period = tstzrange($1, $2)", start, end)
		f.RunCommand("schedule", "move", "sale", "--start", start.Format(time.RFC3339Nano), "--duration", end.Sub(start).String()).RequireExit(0)
		f.waitForPrices(usualPrices, end)
		testenv.WaitUntil(t, "both switches are logged", func() bool { return strings.Count(first.Stderr()+second.Stderr(), `"switch done"`) == 2 })
	})
}

func TestSwitchNeedsNeitherTheDatabaseNorTheLeader(t *testing.T) {
	t.Parallel()
	f := newSwitchFixture(t, switchQuery, switchWarmup)
	var proxy *servers.Proxy
	f.DatabaseURL, proxy = f.DB.ConnectViaProxy(t)
	f.writeJob(switchQuery, switchWarmup)
	first, _ := f.StartDaemon()
	second, _ := f.StartDaemon()
	start := f.addSale(6 * time.Second)
	waitForAnyLog(t, "switch prepared", first)
	waitForAnyLog(t, "switch prepared", second)
	waitForAnyLog(t, `"run done"`, first, second)
	proxy.RefuseConnections()
	if time.Now().After(start) {
		t.Skip("the preload ended after the moment")
	}
	f.DB.MustExec("UPDATE products SET sale_price = 40 WHERE id = 1; DELETE FROM products WHERE id = 3")

	// The leader is killed between taking the lease and the moment, unless this process is delayed past that interval.
	var holder string
	testenv.WaitUntil(t, "a replica takes the lease", func() bool {
		holder = f.GetStringValue("preheat:{prices}:lease")
		return strings.HasSuffix(holder, "(switch)") || time.Now().After(start)
	})
	if strings.Contains(holder, fmt.Sprintf(":%d/", second.Pid())) {
		first = second
	}
	first.Signal(syscall.SIGKILL)
	f.waitForPrices(salePrices, start)
	require.Greater(t, f.TTL(t.Context(), "price:3").Val(), 59*time.Minute)

	proxy.Restore()
	f.waitForPrices(map[string]string{"price:1": "40", "price:3": absentValue}, start)
}

func TestRunThatStraddlesASwitchBringsNoOldValueBack(t *testing.T) {
	t.Parallel()
	f := newSwitchFixture(t, switchQuery, switchWarmup)
	daemon, _ := f.StartDaemon()
	start := f.addSale(straddledSaleOffset)
	waitForAnyLog(t, `"run done"`, daemon)

	operator := switchFixture{f.WithNewFile()}
	proxy := routeRedisThroughProxy(t, operator.CLIFixture)
	operator.writeJob(switchQuery, switchWarmup)
	heldWrite := proxy.HoldRequest("\nprice:1\r")
	run := operator.StartCommand("run", "prices", "--wait")
	testenv.WaitForInterceptor(t, heldWrite)
	f.waitForPrices(salePrices, start)
	// The pause leaves only the fence to keep the delayed batch out.
	f.RunCommand("pause", "prices").RequireExit(0)
	run.Signal(syscall.SIGSTOP)
	heldWrite.Release()
	f.RunCommand("verify", "prices").RequireExit(1, "paused")
	requireValues(f.CLIFixture, salePrices)

	run.Signal(syscall.SIGCONT)
	testenv.WaitForExit(t, run).RequireExit(0)
	requireValues(f.CLIFixture, salePrices)
}

func TestLateSwitchIsNoGoUntilTheNextDaemonMakesIt(t *testing.T) {
	t.Parallel()
	// No row is left in the sale, which the shrink guard would refuse without a switch.
	f := newSwitchFixture(t, "SELECT id, price FROM products, sale WHERE price IS NOT NULL AND NOT period @> $1::timestamptz", switchRefresh)
	f.addSale(0)
	testenv.WaitUntil(t, "the switch is late", func() bool {
		return strings.Contains(f.RunCommand("status", "--check").Stderr, "is late; no daemon is alive")
	})
	f.RunCommand("verify", "prices").RequireExit(1, "NO-GO")

	daemon, _ := f.StartDaemon()
	waitForAnyLog(t, `"run done"`, daemon)
	require.Empty(t, f.ListMatchingKeys("price:*"))
	f.RunCommand("history", "prices").RequireExit(0, "switch", " late")
	f.RunCommand("status", "--json").RequireExit(0, `"late_switch"`)
}

func TestCancelledEventCancelsItsSwitch(t *testing.T) {
	t.Parallel()
	f := newSwitchFixture(t, switchQuery, switchWarmup)
	daemon, _ := f.StartDaemon()
	start := f.addSale(3 * time.Second)
	waitForAnyLog(t, "switch prepared", daemon)
	waitForAnyLog(t, `"run done"`, daemon)
	f.RunCommand("schedule", "cancel", "sale").RequireExit(0)
	if time.Until(start) < 500*time.Millisecond {
		t.Skip("the cancellation came too close to the moment")
	}
	testenv.WaitUntil(t, "the moment has passed", func() bool { return time.Since(start) > 500*time.Millisecond })
	requireValues(f.CLIFixture, usualPrices)
}

func TestVerifyAndRehearsalCoverTheValuesToCome(t *testing.T) {
	t.Parallel()
	f := newSwitchFixture(t, strings.Replace(switchQuery, "THEN sale_price", "THEN 2500 / sale_price", 1), switchRefresh)
	start := f.addSale(2 * time.Hour)
	f.RunCommand("verify", "prices").RequireExit(1, "NO-GO", "no daemon runs the job", "3 keys read and encoded")
	f.RunCommand("status", "--check").RequireExit(1, "no daemon runs the job")

	// A daemon whose file does not have the job cannot make its switch.
	other := f.WithNewFile()
	other.WriteJobs(`[{name: other, query: "SELECT 1 AS id", warmup: {key: "other:{id}", ttl: 1h}}]`)
	other.StartDaemon()
	f.RunCommand("verify", "prices").RequireExit(1, "NO-GO", "no daemon runs the job")
	f.StartDaemon()
	testenv.WaitUntil(t, "verify finds the daemon", func() bool { return strings.Contains(f.RunCommand("verify", "prices").Stdout, ": GO:") })
	f.RunCommand("run", "prices", "--dry-run", "--at", start.Format(time.RFC3339Nano)).RequireExit(0, "price:3  50", "price:4  25")
	requireValues(f.CLIFixture, usualPrices)

	f.DB.MustExec("UPDATE products SET sale_price = 0 WHERE id = 1")
	f.RunCommand("verify", "prices").RequireExit(1, "NO-GO", "cannot be read", "division by zero")
}

func TestLateSwitchIsNotifiedOnce(t *testing.T) {
	t.Parallel()
	f := newSwitchFixture(t, switchQuery, switchWarmup)
	f.addSale(0)
	testenv.WaitUntil(t, "the switch is late", func() bool { return strings.Contains(f.RunCommand("status").Stdout, "is late") })
	receiver := newNotifyFixture(t, f.CLIFixture)
	receiver.startDaemons(fmt.Sprintf("{name: prices, query: %q, params: {as_of: {from: effective_time}}, %s}", switchQuery, switchWarmup))
	f.waitForPrices(salePrices, time.Time{})
	require.Contains(t, receiver.waitForMessages("missed", 1)[0].Text, "the switch to the values for")
	waitForAnyLog(t, `"run done"`, receiver.daemons...)
	require.Len(t, receiver.listMessages("missed"), 1)
}

func TestValidateBindsTheEffectiveTime(t *testing.T) {
	t.Parallel()
	f := switchFixture{testenv.NewCLIFixture(t, switchTables)}
	f.writeJob(switchQuery, switchWarmup)
	f.RunCommand("validate", "--connect").RequireExit(0, "is valid")
}

func TestWithdrawnOpenWindowReloadsTheJob(t *testing.T) {
	t.Parallel()
	for _, args := range [][]string{{"schedule", "cancel", "sale"}, {"schedule", "move", "sale", "--start", "+5h"}} {
		t.Run(args[1], func(t *testing.T) {
			t.Parallel()
			f := newSwitchFixture(t, switchQuery, switchWarmup)
			start := f.addSale(0)
			f.RunCommand("run", "prices").RequireExit(0)
			f.waitForPrices(salePrices, start)
			f.DB.MustExec("UPDATE sale SET period = 'empty'")
			f.RunCommand(args...).RequireExit(0)
			daemon, _ := f.StartDaemon()
			f.waitForPrices(usualPrices, start)
			waitForAnyLog(t, `"run done"`, daemon)
			require.NotContains(t, f.RunCommand("status").Stdout, "due (switch)")
			require.Equal(t, 1, strings.Count(daemon.Stderr(), `"run started"`))
		})
	}
}
