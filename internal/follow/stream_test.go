package follow_test

import (
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
)

func (f *followFixture) setStandbyNames(names string) {
	f.DB.MustExec("ALTER SYSTEM SET synchronous_standby_names = '" + names + "'")
	f.DB.MustExec("SELECT pg_reload_conf()")
}

func TestCommitIsNotReadBeforeItIsVisible(t *testing.T) {
	t.Parallel()
	f := newFixtureWithOwnServer(t, itemsTable, "-c", "synchronous_standby_names=missing", "-c", "synchronous_commit=local")
	f.startFollowing(itemsJob)
	committed := make(chan error)
	go func() {
		_, err := f.DB.Exec("SET LOCAL synchronous_commit = on; UPDATE items SET price = 2 WHERE id = 1")
		committed <- err
	}()
	status := f.waitForState(state.FollowBehind)
	assert.Equal(t, []int64{1, 0}, []int64{status.ChangeCount, status.KeyCount}, "the change is received, and no key is read for it")
	f.RunCommand("verify", "items").RequireExit(1, "NO-GO", "behind")

	f.DB.MustExec("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
	require.NoError(t, <-committed)
	f.waitForValue("item:1", "2")
}

func TestStreamIsRefusedWhereCommitsWouldWaitForItAndRecoversFromARestart(t *testing.T) {
	t.Parallel()
	f := newFixtureWithOwnServer(t, itemsTable, "-c", "synchronous_commit=local")
	f.startFollowing(itemsJob)
	f.setStandbyNames("ANY 1 (standby, *)")
	assert.Contains(t, f.waitForState(state.FollowDown).Error, "commits would wait for preheat")
	testenv.WaitUntil(t, "the slot is dropped", func() bool { return f.countSlots() == 0 })
	f.RunCommand("validate", "--connect").RequireExit(1, "synchronous_standby_names")
	f.RunCommand("status").RequireExit(0, "not ready", "commits would wait for preheat")

	// This commit is in the gap between two streams, as after a failover.
	f.DB.MustExec("UPDATE items SET price = 2 WHERE id = 1")
	f.DB.MustExec("ALTER SYSTEM RESET synchronous_standby_names")
	require.NoError(t, f.DB.Server.Restart())
	f.waitForValue("item:1", "2")
	assert.Positive(t, f.waitForState(state.Following).ReloadCounts["gap"])
}

// The three cases wait for the same timeout, so they share a test.
func TestSuspendedDaemonAndSilentConnectionHoldNoWAL(t *testing.T) {
	t.Parallel()
	suspended, silent, starting := newFollowFixture(t, itemsTable), newFollowFixture(t, itemsTable), newFollowFixture(t, itemsTable)
	var startProxy *servers.Proxy
	starting.DatabaseURL, startProxy = starting.DB.ConnectViaProxy(t)
	starting.WriteJobs(itemsJob)
	starting.runSetup()
	startCommand := startProxy.HoldRequest("START_REPLICATION")
	starting.daemon, _ = starting.StartDaemon()
	testenv.WaitForInterceptor(t, startCommand)
	starting.daemon.Signal(syscall.SIGSTOP)

	replicationURL, proxy := silent.DB.ConnectViaProxy(t)
	silent.writeJobsWithPostgres("{url: '"+silent.DB.URL+"', replication_url: '"+replicationURL+"'}", itemsJob)
	silent.runSetup()
	silent.startDaemon()
	proxy.Freeze()
	silent.DB.MustExec("UPDATE items SET price = 2 WHERE id = 1")
	suspended.startFollowing(itemsJob)
	suspended.daemon.Signal(syscall.SIGSTOP)
	suspended.DB.MustExec("UPDATE items SET price = 2 WHERE id = 1")

	silent.waitForStatuses("the silence is detected", func(status state.FollowStatus) bool { return status.State != state.Following })
	for _, f := range []*followFixture{silent, suspended, starting} {
		testenv.WaitUntil(t, "the slot is dropped", func() bool { return f.countSlots() == 0 })
		assert.Equal(t, readiness.NotReady, f.readReadiness().Status)
	}
	proxy.CloseConnections()
	proxy.Restore()
	suspended.daemon.Signal(syscall.SIGCONT)
	silent.waitForValue("item:1", "2")
	suspended.waitForValue("item:1", "2")
}

func TestIdleSlotAdvancesAndADroppedPublicationIsReported(t *testing.T) {
	t.Parallel()
	f := followItems(t, itemsJob)
	f.DB.MustExec("CREATE TABLE unpublished AS SELECT generate_series(1, 1000)")
	var position string
	require.NoError(t, f.DB.Get(&position, "SELECT pg_current_wal_flush_lsn()"))
	testenv.WaitUntil(t, "the slot has passed the unpublished changes", func() (hasPassed bool) {
		require.NoError(t, f.DB.Get(&hasPassed, "SELECT confirmed_flush_lsn >= $1 FROM pg_replication_slots WHERE database = current_database()", position))
		return hasPassed
	})

	f.DB.MustExec("DROP PUBLICATION preheat; UPDATE items SET price = 2 WHERE id = 1")
	f.waitForStatuses("the publication is missed", func(status state.FollowStatus) bool {
		return strings.Contains(status.Error, `publication "preheat" does not exist`)
	})
	f.runSetup()
	f.waitForValue("item:1", "2")
}

func TestStreamIsReplacedDuringATransactionThatAReloadCovers(t *testing.T) {
	t.Parallel()
	f := newFixtureWithOwnServer(t, "CREATE TABLE items AS SELECT 1 AS id, 1 AS price")
	f.startFollowing(strings.Replace(itemsJob, "FROM items", "FROM items WHERE price >= 0", 1))
	readSlotNames := func() (slotNames []string) {
		require.NoError(t, f.DB.Select(&slotNames, "SELECT slot_name FROM pg_replication_slots"))
		return slotNames
	}
	oldSlotName, price := readSlotNames()[0], 1
	// The old stream stays if it delivers the transaction before a new one has opened.
	testenv.WaitUntil(t, "a new slot replaces the old one", func() bool {
		price++
		f.DB.MustExec("INSERT INTO items SELECT generate_series(2, 150000), -1")
		f.DB.MustExec("UPDATE items SET price = $1 WHERE id = 1", price) // in neither stream
		f.waitForValue("item:1", strconv.Itoa(price))
		return !slices.Contains(readSlotNames(), oldSlotName)
	})
	assert.NotContains(t, f.waitForState(state.Following).ReloadCounts, "gap")
	f.DB.MustExec("UPDATE items SET price = 0 WHERE id = 1")
	f.waitForValue("item:1", "0")
}
