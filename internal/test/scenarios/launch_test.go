package scenarios_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/testenv"
)

const (
	launchTable = `CREATE TABLE deals AS SELECT id, CASE WHEN id <= 2 THEN 'usual' ELSE 'bf' END AS campaign FROM generate_series(1, 4) id`
	launchJobs  = `
  - {name: sale-deals, query: "SELECT id, campaign FROM deals WHERE campaign = $1", params: {campaign: usual},
     warmup: {key: "deal:{id}", value: campaign, ttl: 10m, jitter: 1s}}
  - {name: sale-picks, query: "SELECT id, campaign FROM deals WHERE id = ANY($1)", params: {ids: [1]},
     warmup: {key: "pick:{id}", value: campaign, ttl: 10m, jitter: 1s}}`
)

type launchPreload struct {
	ID, Job, State   string
	From, Start, End time.Time
}

func listLaunchPreloads(f *testenv.CLIFixture) (preloads []launchPreload) {
	f.RunCommand("schedule", "list", "--json").RequireExit(0).DecodeJSON(&preloads)
	return preloads
}

func waitUntilPreloaded(t *testing.T, f *testenv.CLIFixture) {
	testenv.WaitUntil(t, "both jobs are preloaded", func() bool {
		preloads := listLaunchPreloads(f)
		return len(preloads) == 2 && preloads[0].State == "preloaded" && preloads[1].State == "preloaded"
	})
}

func TestNamedEventIsPreloadedMovedAndCancelledAsOne(t *testing.T) {
	t.Parallel()
	f, ctx := testenv.NewCLIFixture(t, launchTable), t.Context()
	f.WriteJobs(launchJobs)
	f.RunCommand("run", "--all").RequireExit(0)
	f.StartDaemon()
	f.StartDaemon()
	idsPath := filepath.Join(t.TempDir(), "ids.txt")
	require.NoError(t, os.WriteFile(idsPath, []byte("\ufeff3\r\n\r\n4\r\n"), 0o600))
	start := time.Now().Add(5 * time.Hour).UTC().Format(time.RFC3339)
	add := []string{"schedule", "add", "sale-*", "--name", "Black-Friday", "--start", start, "--duration", "2h", "--lead", "30m",
		"--param", "campaign=bf", "--param", "ids=@" + idsPath}
	f.RunCommand(add...).RequireExit(0, "Black-Friday", "sale-deals", "sale-picks")
	f.RunCommand(add...).RequireExit(0)
	f.RunCommand(append(add, "--duration", "3h")...).RequireExit(2, "already exists")
	f.RunCommand("schedule", "add", "sale-deals", "--start", start, "--duration", "1h", "--param", "campaign=x").RequireExit(2, "other params")
	require.Len(t, listLaunchPreloads(f), 2)

	f.RunCommand("schedule", "move", "black-friday", "--start", "+10m").RequireExit(0)
	waitUntilPreloaded(t, f)
	moved := listLaunchPreloads(f)[0]
	require.Equal(t, 2*time.Hour, moved.End.Sub(moved.Start))
	require.Equal(t, 30*time.Minute, moved.Start.Sub(moved.From))
	requireValues(f, map[string]string{"deal:1": "usual", "deal:3": "bf", "pick:1": "usual", "pick:2": absentValue, "pick:3": "bf", "pick:4": "bf"})
	require.Greater(t, f.TTL(ctx, "pick:3").Val(), 2*time.Hour)

	// The daemons restore the event, and heal with its params.
	require.NoError(t, f.FlushAll(ctx).Err())
	testenv.WaitUntil(t, "the keys are healed", func() bool { return len(f.ListMatchingKeys("[dp][ei][ac][lk]:*")) == 4 })
	waitUntilPreloaded(t, f)
	requireValues(f, map[string]string{"deal:1": absentValue, "deal:3": "bf", "pick:4": "bf"})
	f.RunCommand("verify", "--all").RequireExit(0)
	f.RunCommand("status", "--check").RequireExit(0)

	f.RunCommand("schedule", "move", "black-friday", "--start", "+20h").RequireExit(0, "restored the usual TTL")
	require.Less(t, f.TTL(ctx, "pick:3").Val(), time.Hour)
	f.RunCommand("schedule", "cancel", "BLACK-friday").RequireExit(0)
	require.Empty(t, listLaunchPreloads(f))
	f.RunCommand("schedule", "move", "black-friday", "--start", "+1h").RequireExit(2, "is cancelled")
	f.RunCommand("schedule", "move", "typo", "--start", "+1h").RequireExit(2, "no such preload")
}

func TestEventThatIsAddedAgainWithOtherParamsIsPreloadedAgain(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, launchTable)
	f.WriteJobs(launchJobs)
	f.StartDaemon()
	start := time.Now().Add(time.Minute).UTC().Format(time.RFC3339)
	for _, id := range []string{"2", "3"} {
		f.RunCommand("schedule", "add", "--all", "--name", "bf", "--start", start, "--duration", "1h", "--param", "ids="+id).RequireExit(0)
		waitUntilPreloaded(t, f)
		require.NotEqual(t, absentValue, f.GetStringValue("pick:"+id))
		f.RunCommand("schedule", "cancel", "bf").RequireExit(0)
	}
}

func TestUnnamedPreloadIsMovedAndCancelledByItsID(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, launchTable)
	f.WriteJobs(launchJobs + `
  - {name: tokyo, timezone: Asia/Tokyo, query: SELECT 1 AS id, warmup: {key: "t:{id}", ttl: 1h}}`)
	var added, moved, cancelled launchPreload
	f.RunCommand("schedule", "add", "sale-deals", "--start", "+1h", "--duration", "1h", "--json").RequireExit(0).DecodeJSON(&added)
	f.RunCommand("schedule", "move", added.ID, "--start", "+3h", "--lead", "1m", "--json").RequireExit(0).DecodeJSON(&moved)
	require.Equal(t, time.Minute, moved.Start.Sub(moved.From))
	require.Equal(t, []launchPreload{moved}, listLaunchPreloads(f))
	f.RunCommand("schedule", "cancel", added.ID, "--json").RequireExit(0).DecodeJSON(&cancelled)
	require.Equal(t, "cancelled", cancelled.State)
	f.RunCommand("schedule", "add", "--all", "--start", "2099-01-01 00:00", "--duration", "1h").RequireExit(2, "different time zones")
}

func TestRehearsalUsesTheEventAndTheClockOfItsTime(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, launchTable)
	f.WriteJobs(launchJobs)
	f.RunCommand("schedule", "add", "sale-deals", "--name", "bf", "--start", "2099-01-01 00:00", "--duration", "6h", "--lead", "30m",
		"--param", "campaign=bf").RequireExit(0)
	f.RunCommand("run", "sale-deals", "--dry-run", "--at", "2098-12-31 23:30").
		RequireExit(0, "deal:3", "params of event bf", "in a lead of 30m", "no key expires before it ends", "2099-01-01 06:00")
	f.RunCommand("run", "sale-deals", "--dry-run", "--at", "2098-12-31 12:00").RequireExit(0, "deal:1", "2098-12-31 12:10", "writes them again")
	f.RunCommand("schedule", "move", "bf", "--start", "2099-01-01 00:00", "--lead", "0s").RequireExit(0)
	var reports []struct {
		Warnings  []string
		Rehearsal struct{ Rows, Bytes int }
	}
	f.RunCommand("run", "sale-deals", "--dry-run", "--at", "2099-01-01 00:00", "--json").RequireExit(0).DecodeJSON(&reports)
	require.Equal(t, 2, reports[0].Rehearsal.Rows)
	require.Positive(t, reports[0].Rehearsal.Bytes)
	require.Contains(t, reports[0].Warnings[0], "does not fit in the lead")
	f.RunCommand("run", "sale-deals", "--at", "+1h").RequireExit(2, "needs --dry-run")
	require.Empty(t, f.ListMatchingKeys("deal:*"))
}

func TestStatusCheckGatesOnFailingLateAndNotReadyJobs(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, launchTable)
	f.WriteJobs(launchJobs)
	f.RunCommand("status", "--check").RequireExit(0)

	f.RunCommand("schedule", "add", "sale-deals", "--start", "+2h", "--duration", "1h").RequireExit(0)
	f.RunCommand("status", "--check").RequireExit(1, "no daemon is alive to run the preload")
	f.RunCommand("status", "--check", "sale-picks").RequireExit(0)
	f.RunCommand("status").RequireExit(0)
	f.StartDaemon()
	testenv.WaitUntil(t, "the preload is pending", func() bool { return f.RunCommand("status", "--check").ExitCode == 0 })

	f.RunCommand("run", "sale-picks", "--param", "ids=x").RequireExit(1)
	f.RunCommand("status", "--check", "--json").RequireExit(1, `"kind": "failing"`, "sale-picks: the job is failing")

	other := f.WithNewFile()
	other.WriteJobs(`[{name: hourly, query: SELECT 1 AS id, schedule: "@hourly", refresh: {key: "h:{id}"}}]`)
	other.RunCommand("status", "--check", "--json", "hourly").RequireExit(1, `"kind": "late"`)
}

func TestJobIsNotReadyWithTheKeysOfOtherParams(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, launchTable)
	f.WriteJobs(`[{name: picks, query: "SELECT id FROM deals WHERE id = ANY($1)", params: {ids: [1]}, refresh: {key: "pick:{id}"}}]`)
	addEvent := func(ids string) {
		f.RunCommand("schedule", "add", "picks", "--name", "sale", "--start", "+10m", "--duration", "1h", "--lead", "10m", "--param", "ids="+ids).RequireExit(0, "PARAMS")
	}
	f.RunCommand("run", "picks").RequireExit(0)
	f.RunCommand("verify", "picks").RequireExit(0)
	addEvent("2")
	f.RunCommand("status", "--check").RequireExit(1, `not loaded with the params of event "sale"`)
	f.RunCommand("run", "picks").RequireExit(0)
	f.RunCommand("status", "--check").RequireExit(0, "ready: the keys of the last good run")
	f.RunCommand("verify", "picks").RequireExit(0)
	f.RunCommand("status", "--check").RequireExit(0, "ready: the cache matched")

	f.RunCommand("schedule", "cancel", "sale").RequireExit(0)
	f.RunCommand("status").RequireExit(0, "not ready: the last good run used the params of an event")
	addEvent("3")
	f.RunCommand("status", "--check").RequireExit(1, `not loaded with the params of event "sale"`)
}

func TestScheduledJobLoadsItsOwnParamsAfterAnEvent(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, launchTable)
	f.WriteJobs(`[{name: label, query: "SELECT 1 AS id, $1::text AS campaign", params: {campaign: usual}, ` + rareSchedule +
		`, refresh: {key: "label:{id}", value: campaign}}]`)
	waitForValue := func(expected string) {
		testenv.WaitUntil(t, "the key has the value "+expected, func() bool {
			return f.GetStringValue("label:1") == expected && strings.Contains(f.RunCommand("status").Stdout, "ready: the keys of the last good run")
		})
	}
	f.StartDaemon()
	waitForValue("usual")
	f.RunCommand("schedule", "add", "label", "--name", "sale", "--start", "now", "--duration", "1h", "--param", "campaign=bf").RequireExit(0)
	waitForValue("bf")
	f.RunCommand("schedule", "cancel", "sale").RequireExit(0)
	waitForValue("usual")
	require.Equal(t, 1, strings.Count(f.RunCommand("history", "label").Stdout, " changed "))
}
