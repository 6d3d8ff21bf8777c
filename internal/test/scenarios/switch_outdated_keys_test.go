package scenarios_test

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/testenv"
)

const saleOnlyQuery = "SELECT id, sale_price AS price FROM products, sale WHERE sale_price IS NOT NULL AND period @> $1::timestamptz"

// addLateSale adds a window that has started, with no lead, so that the next daemon switches at once.
func (f switchFixture) addLateSale(args ...string) {
	start := time.Now().UTC().Truncate(time.Microsecond)
	f.DB.MustExec("UPDATE sale SET period = tstzrange($1, NULL)", start)
	f.RunCommand(append([]string{"schedule", "add", "prices", "--name", "sale", "--start", start.Format(time.RFC3339Nano), "--duration", "1h", "--lead", "0s"}, args...)...).RequireExit(0)
}

// switchWithoutRun has a daemon make the pending switch. Its runs wait for the lease before that, and have no database afterwards.
func (f switchFixture) switchWithoutRun() { f.switchAfterReadAhead(func() {}) }

// switchAfterReadAhead is switchWithoutRun, and calls change between the read-ahead and the switch.
func (f switchFixture) switchAfterReadAhead(change func()) {
	const leaseKey = "preheat:{prices}:lease"
	t, daemonFixture := f.T.(*testing.T), f.WithNewFile()
	proxiedURL, proxy := f.DB.ConnectViaProxy(t)
	config, err := os.ReadFile(f.ConfigPath)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(daemonFixture.ConfigPath, bytes.ReplaceAll(config, []byte(f.DatabaseURL), []byte(proxiedURL)), 0o600))
	require.NoError(t, f.Set(t.Context(), leaseKey, "1 test (switch)", 0).Err())
	daemon, _ := daemonFixture.StartDaemon()
	waitForAnyLog(t, "switch prepared", daemon)
	proxy.RefuseConnections()
	change()
	require.NoError(t, f.Del(t.Context(), leaseKey).Err())
	waitForAnyLog(t, `"switch done"`, daemon)
	daemon.Signal(syscall.SIGTERM)
	testenv.WaitUntil(t, "the daemon releases the lease", func() bool { return f.GetStringValue(leaseKey) == absentValue })
	require.NotContains(t, daemon.Stderr(), `"run done"`)
}

// runWithEachSwitchMethod calls test with a daemon's switch, and with a manual run that replaces it.
func runWithEachSwitchMethod(t *testing.T, test func(t *testing.T, makeSwitch func(switchFixture))) {
	for name, makeSwitch := range map[string]func(switchFixture){
		"daemon": switchFixture.switchWithoutRun,
		"manual": func(f switchFixture) { f.RunCommand("run", "prices").RequireExit(0) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, makeSwitch)
		})
	}
}

func TestSwitchDeletesListedKeysOutsideTheLimit(t *testing.T) {
	t.Parallel()
	runWithEachSwitchMethod(t, func(t *testing.T, makeSwitch func(switchFixture)) {
		f := newSwitchFixture(t, "SELECT id, CASE WHEN period @> $1::timestamptz THEN 50 ELSE price END AS price FROM products, sale ORDER BY id LIMIT 2", switchWarmup)
		f.DB.MustExec("INSERT INTO products VALUES (0, 100, 50)")
		f.RunCommand("run", "prices").RequireExit(0)
		require.Equal(t, "100", f.GetStringValue("price:2"))
		f.addLateSale()
		makeSwitch(f)
		requireValues(f.CLIFixture, map[string]string{"price:0": "50", "price:1": "50", "price:2": absentValue})
	})
}

func TestSwitchCoversKeysThatTheEventsParamsDoNotSelect(t *testing.T) {
	t.Parallel()
	for name, settings := range map[string]string{"warmup": switchWarmup, "refresh": switchRefresh} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			runWithEachSwitchMethod(t, func(t *testing.T, makeSwitch func(switchFixture)) {
				f := switchFixture{testenv.NewCLIFixture(t, switchTables)}
				f.WriteJobs(fmt.Sprintf("[{name: prices, query: %q, params: {as_of: {from: effective_time}, group: false}, %s}]", switchQuery+" AND (id = 3) = $2", settings))
				f.RunCommand("run", "prices").RequireExit(0)
				f.addLateSale("--param", "group=true")
				makeSwitch(f)
				requireValues(f.CLIFixture, salePrices)
			})
		})
	}
}

func TestRunSwitchesARefreshWhoseEventSelectsNoRow(t *testing.T) {
	t.Parallel()
	f := switchFixture{testenv.NewCLIFixture(t, switchTables)}
	f.WriteJobs(fmt.Sprintf("[{name: prices, query: %q, params: {as_of: {from: effective_time}, min_id: 0}, %s}]", switchQuery+" AND id >= $2", switchRefresh))
	f.RunCommand("run", "prices").RequireExit(0)
	f.addLateSale("--param", "min_id=9")
	f.RunCommand("run", "prices").RequireExit(0)
	requireValues(f.CLIFixture, map[string]string{"price:1": "50", "price:2": absentValue})
}

func TestShrinkGuardAllowsRowsThatEndAtASwitch(t *testing.T) {
	t.Parallel()
	t.Run("cancelled window", func(t *testing.T) {
		t.Parallel()
		f := newSwitchFixture(t, saleOnlyQuery, switchRefresh)
		f.addSale(0)
		f.RunCommand("run", "prices").RequireExit(0)
		f.DB.MustExec("UPDATE sale SET period = 'empty'")
		f.RunCommand("run", "prices").RequireExit(1, "shrink guard")
		f.RunCommand("schedule", "cancel", "sale").RequireExit(0)
		daemon, _ := f.StartDaemon()
		waitForAnyLog(t, `"run done"`, daemon)
		require.Empty(t, f.ListMatchingKeys("price:*"))
	})
	t.Run("extended window", func(t *testing.T) {
		t.Parallel()
		f := newSwitchFixture(t, saleOnlyQuery, switchRefresh)
		start := f.addSale(0)
		f.RunCommand("run", "prices").RequireExit(0)
		f.DB.MustExec("TRUNCATE products")
		f.RunCommand("schedule", "move", "sale", "--start", start.Format(time.RFC3339Nano), "--duration", "2h").RequireExit(0)
		f.RunCommand("run", "prices").RequireExit(1, "0 rows, and 3 in the last good run, so")
		require.Len(t, f.ListMatchingKeys("price:*"), 3)
	})
	t.Run("one of two windows is cancelled", func(t *testing.T) {
		t.Parallel()
		f := newSwitchFixture(t, saleOnlyQuery, switchRefresh)
		f.addSale(0)
		f.RunCommand("schedule", "add", "prices", "--start", time.Now().Format(time.RFC3339Nano), "--duration", "2h", "--lead", "0s").RequireExit(0)
		f.RunCommand("run", "prices").RequireExit(0)
		f.cancelSale()
		f.RunCommand("run", "prices").RequireExit(0)
		require.Empty(t, f.ListMatchingKeys("price:*"))
	})
	t.Run("refusal names both counts", func(t *testing.T) {
		t.Parallel()
		f := newSwitchFixture(t, switchQuery, switchRefresh)
		f.DB.MustExec("INSERT INTO products VALUES (5, NULL, 50)")
		f.addSale(0)
		f.RunCommand("run", "prices").RequireExit(0)
		f.DB.MustExec("TRUNCATE products")
		f.cancelSale()
		f.RunCommand("run", "prices").RequireExit(1, "0 rows, and 4 in the last good run (3 are expected after the switch)")
	})
	t.Run("late manual run", func(t *testing.T) {
		t.Parallel()
		f := newSwitchFixture(t, strings.Replace(saleOnlyQuery, "AND period", "AND NOT period", 1), switchRefresh)
		f.addLateSale()
		f.RunCommand("run", "prices", "--dry-run").RequireExit(0)
		f.RunCommand("run", "prices").RequireExit(0)
		require.Empty(t, f.ListMatchingKeys("price:*"))
	})
	t.Run("truncated table", func(t *testing.T) {
		t.Parallel()
		f := newSwitchFixture(t, switchQuery, switchRefresh)
		f.addLateSale()
		f.DB.MustExec("CREATE TABLE original AS TABLE products; TRUNCATE products")
		f.RunCommand("run", "prices").RequireExit(1, "shrink guard")
		f.DB.MustExec("INSERT INTO products TABLE original")
		f.RunCommand("run", "prices").RequireExit(0)
		f.DB.MustExec("TRUNCATE products")
		f.RunCommand("schedule", "cancel", "sale").RequireExit(0)
		f.RunCommand("run", "prices").RequireExit(1, "shrink guard")
		requireValues(f.CLIFixture, salePrices)
	})
}

func TestSwitchKeepsKeysOfAnotherTypeThatFollowItsReadAhead(t *testing.T) {
	t.Parallel()
	f := newSwitchFixture(t, switchQuery, switchWarmup)
	f.addLateSale()
	foreignKeys := []string{"price:2", "price:3"}
	f.switchAfterReadAhead(func() {
		for _, key := range foreignKeys {
			require.NoError(t, f.Del(t.Context(), key).Err())
			require.NoError(t, f.HSet(t.Context(), key, "cart", "x").Err())
		}
	})
	require.Equal(t, "50", f.GetStringValue("price:1"))
	f.RunCommand("run", "prices", "--wait").RequireExit(1, `"price:3" is a hash`)
	for _, key := range foreignKeys {
		require.Equal(t, "x", f.HGet(t.Context(), key, "cart").Val(), key)
	}
}

func TestEmptyResultAfterASwitchDeletesAWarmupsKeys(t *testing.T) {
	t.Parallel()
	for name, endSale := range map[string]func(switchFixture){
		"cancelled window": func(f switchFixture) { f.RunCommand("schedule", "cancel", "sale").RequireExit(0) },
		"late switch": func(f switchFixture) {
			f.RunCommand("schedule", "add", "prices", "--start", time.Now().Format(time.RFC3339Nano), "--duration", "1h", "--lead", "0s").RequireExit(0)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newSwitchFixture(t, saleOnlyQuery, switchWarmup)
			f.addSale(0)
			f.RunCommand("run", "prices").RequireExit(0)
			f.DB.MustExec("UPDATE sale SET period = 'empty'")
			f.RunCommand("run", "prices").RequireExit(0)
			require.Len(t, f.ListMatchingKeys("price:*"), 3, "without a switch, an empty result deletes nothing")
			endSale(f)
			f.RunCommand("run", "prices").RequireExit(0)
			require.Empty(t, f.ListMatchingKeys("price:*"))
		})
	}
}

func TestRunAfterASwitchDeletesRowsThatEndJustAfterIt(t *testing.T) {
	t.Parallel()
	f := newSwitchFixture(t, saleOnlyQuery, switchWarmup)
	f.addLateSale()
	f.switchWithoutRun()
	require.Len(t, f.ListMatchingKeys("price:*"), 3)
	f.DB.MustExec("UPDATE sale SET period = 'empty'")
	f.RunCommand("run", "prices", "--wait").RequireExit(0)
	require.Empty(t, f.ListMatchingKeys("price:*"))
}

func TestKeyOfAnotherTypeIsNoGoBeforeItsSwitch(t *testing.T) {
	t.Parallel()
	f := newSwitchFixture(t, switchQuery, switchWarmup)
	require.NoError(t, f.HSet(t.Context(), "price:3", "cart", "x").Err())
	const cause = "exists with another type"
	start := f.addSale(25 * time.Second)
	f.RunCommand("run", "prices", "--dry-run", "--at", start.Format(time.RFC3339Nano)).RequireExit(1, `"price:3" is a hash`)

	f.StartDaemon()
	testenv.WaitUntil(t, "status shows the cause", func() bool { return strings.Contains(f.RunCommand("status", "--check").Stderr, cause) })
	f.RunCommand("verify", "prices").RequireExit(1, "NO-GO", "cannot be read", cause, `"price:3" is a hash`)

	require.NoError(t, f.Del(t.Context(), "price:3").Err())
	testenv.WaitUntil(t, "verify is GO", func() bool { return strings.Contains(f.RunCommand("verify", "prices").Stdout, ": GO:") })
}
