package scenarios_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/testenv"
)

func TestDaemonReportsAnInvalidQueryBeforeItsPreloadUntilItIsFixed(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, `CREATE TABLE deals AS SELECT 1 AS id`)
	writeJob := func(tableName string) {
		f.WriteJobs(`
  - {name: sale, query: "SELECT id FROM ` + tableName + `", warmup: {key: "deal:{id}", ttl: 1h},
     event: {start: "` + time.Now().Add(3*time.Hour).Format(time.RFC3339) + `", duration: 1h, lead: 10m}}`)
	}
	writeJob("dels")
	_, baseURL := f.StartDaemon()
	waitForReadinessText(t, baseURL, "the query check failed, so the preload will fail: PostgreSQL error 42P01")
	f.RunCommand("status", "--check").RequireExit(1, "the query check failed")

	writeJob("deals")
	require.NotContains(t, waitForReadinessText(t, baseURL, "the preload is at"), "42P01")
}
