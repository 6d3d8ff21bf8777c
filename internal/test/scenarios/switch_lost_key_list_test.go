package scenarios_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/testenv"
)

const pricesKeyList = "preheat:{prices}:keys"

// newLoadedSaleFixture returns a job that has loaded salePrices.
func newLoadedSaleFixture(t *testing.T, settings string) switchFixture {
	f := newSwitchFixture(t, switchQuery, settings)
	f.addLateSale()
	f.RunCommand("run", "prices").RequireExit(0)
	return f
}

func (f switchFixture) cancelSale() {
	f.DB.MustExec("UPDATE sale SET period = 'empty'")
	f.RunCommand("schedule", "cancel", "sale").RequireExit(0)
}

func TestSaleKeysOfALostKeyListPreventGo(t *testing.T) {
	t.Parallel()
	for name, settings := range map[string]string{"warmup": switchWarmup, "refresh": switchRefresh} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newLoadedSaleFixture(t, settings)
			require.NoError(t, f.Set(t.Context(), "price:3:reviews", "5", 0).Err())
			require.NoError(t, f.Del(t.Context(), pricesKeyList).Err())
			f.cancelSale()
			for range 2 { // the second run has a complete key list
				f.RunCommand("run", "prices").RequireExit(0)
			}
			f.RunCommand("status", "--check").RequireExit(1, "1 unlisted key", "--list-keys | preheat invalidate -")
			verification := f.RunCommand("verify", "prices", "--list-keys")
			verification.RequireExit(1, "1 unlisted key")
			require.Equal(t, "price:3\n", verification.Stdout)

			f.RunCommand("invalidate", "price:3", "--delay", "0").RequireExit(0)
			f.RunCommand("run", "prices").RequireExit(0)
			f.RunCommand("status", "--check").RequireExit(0)
			requireValues(f.CLIFixture, usualPrices)
		})
	}
}

func TestKeyBeyondTheLimitOfALostKeyListPreventsGoAfterTheNextSwitch(t *testing.T) {
	t.Parallel()
	f := newSwitchFixture(t, "SELECT id, CASE WHEN period @> $1::timestamptz THEN 50 ELSE price END AS price FROM products, sale ORDER BY id LIMIT 2", switchWarmup)
	f.DB.MustExec("INSERT INTO products VALUES (0, 100, 50)")
	require.NoError(t, f.Del(t.Context(), pricesKeyList).Err())
	f.RunCommand("run", "prices").RequireExit(0)
	f.RunCommand("verify", "prices").RequireExit(0)
	f.addLateSale()
	f.RunCommand("run", "prices").RequireExit(0, `"price:2"`)
	require.NotContains(t, f.RunCommand("run", "prices", "--force").Stderr, "price:2")
	require.NotContains(t, f.RunCommand("status").Stdout, "unlisted key")
}

func TestDaemonRebuildsAKeyListThatIsLostInAWindow(t *testing.T) {
	t.Parallel()
	f := newLoadedSaleFixture(t, switchRefresh)
	daemon, _ := f.StartDaemon()
	require.NoError(t, f.Del(t.Context(), pricesKeyList).Err())
	testenv.WaitUntil(t, "a run heals the job", func() bool { return strings.Contains(f.RunCommand("history", "prices").Stdout, "heal") })
	waitForAnyLog(t, `"run done"`, daemon)
	f.cancelSale()
	testenv.WaitUntil(t, "the sale's key is deleted", func() bool { return f.GetStringValue("price:3") == absentValue })
}
