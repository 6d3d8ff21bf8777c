package follow_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

func TestFollowedChangeThatStraddlesASwitchIsRefusedAndReadAgain(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, itemsTable+"; CREATE TABLE sale (starts_at timestamptz PRIMARY KEY)")
	proxied, proxy := f.RedisServer.ConnectViaProxy(t)
	f.RedisSettings = proxied.Settings
	f.RedisSettings.URL += "?read_timeout=60s"
	f.startFollowing(`[{name: items, params: {as_of: {from: effective_time}}, follow: true, refresh: {key: "item:{id}", value: price},
  query: "SELECT id, price * (1 + (SELECT count(*) FROM sale WHERE starts_at <= $1::timestamptz)) AS price FROM items"}]`)

	// The follower's write of the price from before the sale arrives after a switch that it did not know of.
	const newPrice = 7654321
	heldWrite := proxy.HoldRequest(fmt.Sprintf("\n%d\r", newPrice))
	f.DB.MustExec("UPDATE items SET price = $1 WHERE id = 1", newPrice)
	testenv.WaitForInterceptor(t, heldWrite)
	start := time.Now().Add(time.Millisecond).UTC().Truncate(time.Millisecond)
	f.DB.MustExec("INSERT INTO sale VALUES ($1)", start)
	f.RunCommand("schedule", "add", "items", "--start", start.Format(time.RFC3339Nano), "--duration", "1h", "--lead", "0s").RequireExit(0)
	salePrice := fmt.Sprint(2 * newPrice)
	f.waitForValue("item:1", salePrice)

	repeatedWrite := proxy.HoldRequest("\n" + salePrice + "\r")
	heldWrite.Release()
	testenv.WaitForInterceptor(t, repeatedWrite)
	require.Equal(t, salePrice, f.GetStringValue("item:1"))
}

func TestSwitchDiscountsRowsThatTheFollowerRemoved(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, itemsTable+"; INSERT INTO items SELECT id, 1 FROM generate_series(11, 200) id")
	f.startFollowing(`[{name: items, params: {as_of: {from: effective_time}}, follow: true, refresh: {key: "item:{id}", value: price},
  query: "SELECT id, price FROM items WHERE $1::timestamptz IS NOT NULL"}]`)
	f.DB.MustExec("DELETE FROM items WHERE id > 60")
	f.waitForStatuses("the keys are deleted", func(status state.FollowStatus) bool { return status.KeyCount == 140 })

	// The read-ahead starts at once, and the next run is 25 s later.
	f.RunCommand("schedule", "add", "items", "--start", time.Now().Add(25*time.Second).Format(time.RFC3339), "--duration", "1h", "--lead", "0s").RequireExit(0)
	messages, err := f.daemon.WaitForLog("switch prepared|cannot read ahead.*")
	require.NoError(t, err)
	require.Equal(t, "switch prepared", messages[0])
}

const (
	saleTable = "; CREATE TABLE sale (starts_at timestamptz PRIMARY KEY)"
	// outdatedSalePrice matches a request that writes the initial sale price of item 3.
	outdatedSalePrice = "\n7654320\r"
)

// buildSaleJob returns a followed job whose prices are ten times higher from the sale's start. suffix ends its query.
func buildSaleJob(suffix, kindSettings string) string {
	return fmt.Sprintf(`[{name: items, params: {as_of: {from: effective_time}}, follow: true, %s,
  query: "SELECT id, price * (1 + 9 * (SELECT count(*) FROM sale WHERE starts_at <= $1::timestamptz)) AS price FROM items %s"}]`, kindSettings, suffix)
}

func (f *followFixture) addSaleWindow(start time.Time) {
	f.RunCommand("schedule", "add", "items", "--start", start.Format(time.RFC3339Nano), "--duration", "1h", "--lead", "0s").RequireExit(0)
}

func (f *followFixture) waitForLog(text string) {
	f.T.Helper()
	testenv.WaitUntil(f.T, "the daemon logs "+text, func() bool { return strings.Contains(f.daemon.Stderr(), text) })
}

// startSaleFixture follows a job of buildSaleJob through a proxy. Item 3's sale price is outdatedSalePrice.
func startSaleFixture(t *testing.T, suffix string) (*followFixture, *servers.Proxy) {
	f := newFollowFixture(t, itemsTable+saleTable+"; UPDATE items SET price = 765432 WHERE id = 3")
	proxied, proxy := f.RedisServer.ConnectViaProxy(t)
	f.RedisSettings = proxied.Settings
	f.RedisSettings.URL += "?read_timeout=60s"
	f.startFollowing(buildSaleJob(suffix, `warmup: {key: "item:{id}", value: price, ttl: 1h}`))
	return f, proxy
}

func (f *followFixture) addSale(startOffset time.Duration) (start time.Time) {
	start = time.Now().Add(startOffset).UTC().Truncate(time.Microsecond)
	f.DB.MustExec("INSERT INTO sale VALUES ($1)", start)
	f.addSaleWindow(start)
	return start
}

func requireNotTriggered(t *testing.T, outdatedWrite *servers.Interceptor) {
	t.Helper()
	select {
	case <-outdatedWrite.Triggered:
		require.FailNow(t, "the switch wrote a row from before a followed change")
	default:
	}
}

func TestSwitchDoesNotRevertFollowedChanges(t *testing.T) {
	t.Parallel()
	f, proxy := startSaleFixture(t, "")
	f.DB.MustExec("UPDATE items SET price = 876543 WHERE id IN (1, 2)")
	f.waitForValue("item:2", "876543")
	// After its read-ahead, the switch waits for this lease.
	const leaseKey = "preheat:{items}:lease"
	testenv.WaitUntil(t, "the lease is free", func() bool { return f.SetNX(t.Context(), leaseKey, "1 test (switch)", 0).Val() })
	f.addSale(0)
	f.waitForLog("switch prepared")
	f.DB.MustExec("UPDATE items SET price = 2 WHERE id = 1; DELETE FROM items WHERE id = 2")
	f.waitForValue("item:1", "20")
	f.waitForValue("item:2", missingKey)

	revertingWrite := proxy.HoldRequest("\n8765430\r")
	revertingWrite.Release()

	// Item 3 changes while the switch's batch is in flight.
	heldWrite := proxy.HoldRequest(outdatedSalePrice)
	require.NoError(t, f.Del(t.Context(), leaseKey).Err())
	testenv.WaitForInterceptor(t, heldWrite)
	f.DB.MustExec("UPDATE items SET price = 3 WHERE id = 3")
	f.waitForValue("item:3", "30")
	heldWrite.Release()
	f.waitForLog("switch done")
	for key, expected := range map[string]string{"item:1": "20", "item:2": missingKey, "item:3": "30", "item:4": "10"} {
		require.Equal(t, expected, f.GetStringValue(key), key)
	}
	requireNotTriggered(t, revertingWrite)
}

func TestSwitchReadsFollowedChangesAheadOfItsMoment(t *testing.T) {
	t.Parallel()
	for name, suffix := range map[string]string{"direct": "", "reload": "ORDER BY id LIMIT 20"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f, proxy := startSaleFixture(t, suffix)
			outdatedWrite := proxy.HoldRequest(outdatedSalePrice)
			start := f.addSale(3500 * time.Millisecond)
			f.waitForLog("switch prepared")
			// The change follows the read-ahead that the insert of the sale has repeated.
			testenv.WaitUntil(t, "the moment is near", func() bool { return time.Until(start) < 2500*time.Millisecond })
			f.DB.MustExec("UPDATE items SET price = 3 WHERE id = 3")
			testenv.WaitUntil(t, "the change is followed", func() bool { return f.GetStringValue("item:3") != "765432" || time.Now().After(start) })
			if time.Until(start) < 1500*time.Millisecond {
				t.Skip("the change came too close to the moment")
			}
			testenv.WaitUntil(t, "item:3 has its new sale price", func() bool {
				requireNotTriggered(t, outdatedWrite)
				return f.GetStringValue("item:3") == "30"
			})
		})
	}
}

// A migration may lock the table before the read-ahead is repeated, two seconds before the moment.
func TestSwitchPollsTheChangeLogFromItsFirstReadAhead(t *testing.T) {
	t.Parallel()
	f, proxy := startSaleFixture(t, "")
	start := time.Now().Add(29 * time.Second)
	f.addSaleWindow(start)
	f.waitForLog("switch prepared")
	changeLogRead := proxy.HoldRequest("change-log:1")
	testenv.WaitForInterceptor(t, changeLogRead)
	changeLogRead.Release()
	require.Greater(t, time.Until(start), 5*time.Second)
}

func TestSwitchDeletesStaleFillsOutsideTheLimit(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, itemsTable)
	start := time.Now().UTC().Add(3 * time.Second).Truncate(time.Microsecond)
	f.startFollowing(fmt.Sprintf(`[{name: items, params: {as_of: {from: effective_time}}, follow: true, warmup: {key: "item:{id}", value: price, ttl: 1h},
  query: "SELECT id, CASE WHEN id < 9 AND $1::timestamptz >= '%s' THEN 10 ELSE price END AS price FROM items ORDER BY id LIMIT 5"}]`, start.Format(time.RFC3339Nano)))
	for _, key := range []string{"item:8", "item:9"} {
		require.NoError(t, f.Set(t.Context(), key, "1", time.Hour).Err())
	}
	if time.Now().After(start) {
		t.Skip("the follower started after the moment")
	}
	f.addSaleWindow(start)
	f.waitForValue("item:8", missingKey)
	require.Equal(t, "1", f.GetStringValue("item:9"), "a fill that equals its row stays")

	// Loads that began before the moment store their values late, inside and outside the LIMIT.
	f.waitForLog("switch done")
	testenv.WaitUntil(t, "the job is ready", func() bool { return f.readReadiness().Status == readiness.Ready })
	for _, key := range []string{"item:2", "item:8"} {
		require.NoError(t, f.Set(t.Context(), key, "1", time.Hour).Err())
	}
	f.waitForValue("item:2", "10")
	f.waitForValue("item:8", missingKey)
}

func TestJobIsNotReadyUntilFillsAreComparedAfterASwitch(t *testing.T) {
	t.Parallel()
	const jobsYAML = `[{name: items, params: {as_of: {from: effective_time}}, follow: true, warmup: {key: "item:{id}", value: price, ttl: 1h},
  query: "SELECT id, price FROM items WHERE $1::timestamptz IS NOT NULL ORDER BY id LIMIT 5"}]`
	f := newFollowFixture(t, itemsTable)
	proxied, proxy := f.RedisServer.ConnectViaProxy(t)
	f.RedisSettings = proxied.Settings
	f.RedisSettings.URL += "?read_timeout=60s"
	f.startFollowing(jobsYAML)
	require.NoError(t, f.Set(t.Context(), "item:8", "outdated", time.Hour).Err())

	heldScan := proxy.HoldRequest("\nitem:8\r")
	f.addSaleWindow(time.Now())
	testenv.WaitForInterceptor(t, heldScan)
	f.RunCommand("verify", "items").RequireExit(1, "UNCHECKED", "have not been compared")
	require.NotEqual(t, readiness.Ready, f.readReadiness().Status)

	heldScan.Release()
	testenv.WaitUntil(t, "the job is ready", func() bool { return f.readReadiness().Status == readiness.Ready })
	require.Equal(t, missingKey, f.GetStringValue("item:8"))
}

func TestVerifyFindsALateFillBetweenRechecks(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, itemsTable)
	f.startFollowing(`[{name: items, params: {as_of: {from: effective_time}}, follow: true, warmup: {key: "item:{id}", value: price, ttl: 1h},
  query: "SELECT id, price FROM items WHERE $1::timestamptz IS NOT NULL ORDER BY id LIMIT 5"}]`)
	f.addSaleWindow(time.Now())
	f.waitForLog("switch done")
	require.NoError(t, f.Set(t.Context(), "item:9", "1", time.Hour).Err())
	testenv.WaitUntil(t, "a fill that equals its row is GO", func() bool { return strings.Contains(f.RunCommand("verify", "items").Stdout, "items: GO") })

	testenv.WaitUntil(t, "verify precedes the next recheck", func() bool {
		require.NoError(t, f.Set(t.Context(), "item:8", "7", time.Hour).Err())
		verification := f.RunCommand("verify", "items")
		if f.GetStringValue("item:8") == missingKey {
			return false
		}
		verification.RequireExit(1, "UNCHECKED", "1 unlisted key")
		return true
	})
}

// A reload may be too slow to read ahead again, so the switch must learn which keys it has changed.
func TestRunLogsItsChangedKeysForASwitch(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, itemsTable+saleTable)
	f.WriteJobs(buildSaleJob("ORDER BY id LIMIT 20", `warmup: {key: "item:{id}", value: price, ttl: 1h}`))
	f.RunCommand("run", "items").RequireExit(0)
	config, err := jobs.LoadConfig(f.ConfigPath)
	require.NoError(t, err)
	r, err := runner.Open(config, nil)
	require.NoError(t, err)
	defer r.Close()
	changeLog := cache.NewChangeLog(r.Cache, state.BuildFollowName(config.Jobs[0]))
	changes, err := changeLog.ReadChanges(t.Context(), "", time.Hour)
	require.NoError(t, err)

	f.DB.MustExec("UPDATE items SET price = 2 WHERE id = 1; DELETE FROM items WHERE id = 2")
	f.RunCommand("run", "items").RequireExit(0)
	changes, err = changeLog.ReadChanges(t.Context(), changes.Cursor, time.Hour)
	require.NoError(t, err)
	require.ElementsMatch(t, []string{"item:1", "item:2"}, changes.Keys)
}
