package follow_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
)

func TestFollowerMovesToAPromotedStandby(t *testing.T) {
	t.Parallel()
	f := newFixtureWithOwnServer(t, itemsTable)
	f.WriteJobs(itemsJob)
	f.runSetup()
	standby, err := f.DB.Server.StartStandby()
	testenv.RequireStarted(t, err)
	t.Cleanup(standby.Close)
	var proxy *servers.Proxy
	f.DatabaseURL, proxy = f.DB.ConnectViaProxy(t)
	f.WriteJobs(itemsJob)
	f.startDaemon()

	// The former primary stays up, and has commits that the promoted standby never receives.
	newPrimary := sqlx.MustOpen("postgres", standby.URL("postgres"))
	defer newPrimary.Close()
	newPrimary.MustExec("SELECT pg_promote()")
	f.DB.MustExec("UPDATE items SET price = 2 WHERE id = 1; INSERT INTO items VALUES (11, 1)")
	f.waitForValue("item:11", "1")
	newPrimary.MustExec("DELETE FROM items WHERE id = 2")

	proxy.SetTarget(standby.Addr())
	proxy.CloseConnections()
	f.waitForStatuses("the gap is reloaded", func(status state.FollowStatus) bool {
		return status.State == state.Following && status.ReloadCounts["gap"] > 0
	})
	assert.Equal(t, []string{"1", missingKey, missingKey}, []string{f.GetStringValue("item:1"), f.GetStringValue("item:2"), f.GetStringValue("item:11")})
	newPrimary.MustExec("UPDATE items SET price = 3 WHERE id = 3")
	f.waitForValue("item:3", "3")
	f.RunCommand("verify", "items").RequireExit(0)
}

func TestChangesAreFollowedIntoACluster(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, servers.ClusterOptions{})
	f := &followFixture{CLIFixture: testenv.NewCLIFixtureOn(t, testenv.CreateDatabase(t, itemsTable), cluster.Client, cluster.Settings)}
	require.NoError(t, f.Set(t.Context(), "item:99", "1", time.Hour).Err())
	f.startFollowing(itemsJob)
	assert.Equal(t, missingKey, f.GetStringValue("item:99"))
	f.DB.MustExec("UPDATE items SET price = 2; DELETE FROM items WHERE id > 6")
	for id := 1; id <= 10; id++ {
		f.waitForValue(fmt.Sprint("item:", id), map[bool]string{true: "2", false: missingKey}[id <= 6])
	}
	f.RunCommand("verify", "items").RequireExit(0)
}
