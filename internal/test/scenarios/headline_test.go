package scenarios_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/testenv"
)

func TestEventWithOtherParamsIsUncheckedBeforeItsPreload(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, launchTable)
	f.WriteJobs(`
  - {name: picks, query: "SELECT id FROM deals WHERE id = $1", params: {id: 1}, refresh: {key: "pick:{id}"}}
  - {name: inside-peak, query: "SELECT id FROM deals WHERE id = $1", params: {id: 1}, refresh: {key: "peak:{id}"}}`)
	f.RunCommand("schedule", "add", "inside-peak", "--start", "now", "--duration", "3h").RequireExit(0)
	f.RunCommand("run", "--all").RequireExit(0)
	f.RunCommand("schedule", "add", "--all", "--name", "sale", "--start", "+10m", "--duration", "1h", "--param", "id=2").RequireExit(0)
	f.RunCommand("verify", "picks").RequireExit(1, "UNCHECKED", `event "sale" has other params`)
	f.RunCommand("status", "--check", "picks").RequireExit(1, "no daemon is alive to run it")

	_, baseURL := f.StartDaemon()
	require.Contains(t, waitForReadinessText(t, baseURL, "Not checked yet for sale"), "0 of 2 jobs ready")
	f.RunCommand("status", "--check").RequireExit(0)
}

func TestQueryCheckUsesTheParamsOfTheNextEvent(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, launchTable)
	f.WriteJobs(`[{name: picks, query: "SELECT id FROM deals WHERE id = $1", params: {id: 1}, refresh: {key: "pick:{id}"}}]`)
	f.RunCommand("schedule", "add", "picks", "--name", "sale", "--start", "+10m", "--duration", "1h", "--param", "id=not-a-number").RequireExit(0)
	_, baseURL := f.StartDaemon()
	page := waitForReadinessText(t, baseURL, "the preload will fail: PostgreSQL error 22P02")
	require.Contains(t, page, "Not ready for sale")
	require.NotContains(t, page, "not-a-number")
}

func TestPreloadThatAnotherFilesDaemonRunsIsNotOrphaned(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, readinessTable)
	f.WriteJobs(readinessJobs)
	f.RunCommand("schedule", "add", "items", "--start", "+2h", "--duration", "1h").RequireExit(0)
	f.StartDaemon()
	other := f.WithNewFile()
	other.WriteJobs(`[{name: other, query: "SELECT id FROM items", warmup: {key: "other:{id}", ttl: 10m}}]`)
	testenv.WaitUntil(t, "status --check accepts the other file's preload", func() bool {
		return other.RunCommand("status", "--check").ExitCode == 0
	})
}
