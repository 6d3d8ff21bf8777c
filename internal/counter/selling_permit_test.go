package counter

import (
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/reader"
)

func newStockCounter(t *testing.T, cache *testenv.Cache) *reader.Counter[int] {
	stock, err := reader.NewCounter[int](cache.UniversalClient, reader.CounterOptions{Key: "stock:{sku}"})
	require.NoError(t, err)
	return stock
}

// runDocumentedScript sells one unit of key with the manual's script.
func runDocumentedScript(t *testing.T, cache *testenv.Cache, key string) (int, error) {
	manual, err := os.ReadFile("../../docs/counters.md")
	require.NoError(t, err)
	script := string(regexp.MustCompile("(?s)```lua\n(.*?)```").FindSubmatch(manual)[1])
	return cache.Eval(t.Context(), script, []string{key}, 1, cache.Get(t.Context(), "preheat:counter-servers:1:stock:*").Val()).Int()
}

// requireSelling requires Take and the manual's script to agree with isExpected.
func requireSelling(t *testing.T, cache *testenv.Cache, isExpected bool) {
	t.Helper()
	_, takeErr := newStockCounter(t, cache).Take(t.Context(), 1, 1)
	_, scriptErr := runDocumentedScript(t, cache, "stock:1")
	if isExpected {
		require.NoError(t, takeErr)
		require.NoError(t, scriptErr)
	} else {
		require.ErrorIs(t, takeErr, reader.ErrNotSeeded)
		require.ErrorContains(t, scriptErr, "UNCHECKED")
	}
}

func waitForReplicaCount(t *testing.T, master *testenv.Cache, expectedCount int) {
	testenv.WaitUntil(t, "the master has the expected replicas", func() bool {
		return format.CountConnectedReplicas(redisconn.ParseInfo(master.Info(t.Context(), "replication").Val())) == expectedCount
	})
}

func TestFormerMasterSellsNothingAfterAReseed(t *testing.T) {
	t.Parallel()
	master, replica := testenv.StartRedis(t), testenv.StartRedis(t)
	startReplication(t, replica, master)
	waitForReplicaCount(t, master, 1)
	f := newFixture(t, testenv.CreateDatabase(t), master.Client, "stock", "after_loss: stop")
	w := f.openWriterVia(f.DB.URL, f.Client)
	w.permitDuration = 0
	f.requirePass(w, false)
	requireSelling(t, master, true) // with its replica, a master needs no pass

	require.NoError(t, replica.Do(t.Context(), "replicaof", "no", "one").Err())
	waitForReplicaCount(t, master, 0)
	requireSelling(t, master, false)
	f.requirePass(w, false) // a pass that has not learnt of the failover must not stop expecting the replica
	requireSelling(t, master, false)
	w.permitDuration = time.Hour
	f.requirePass(w, false)
	requireSelling(t, master, true) // as after the crash of a replica

	w = f.openWriterVia(f.DB.URL, replica.Client)
	result, err := w.runPass(t.Context(), true)
	require.NoError(t, err)
	require.ErrorIs(t, result.refusal, runner.ErrRefused)
	require.ErrorContains(t, result.refusal, "may sell until")
	require.Zero(t, replica.Exists(t.Context(), "stock:1").Val())
	require.Equal(t, w.state.FormerMasterDeadline, w.state.LastLoss.To)

	w.state.FormerMasterDeadline = time.Now()
	require.Zero(t, f.requirePass(w, true).LostKeyCount)
	requireSelling(t, replica, true)
}

func TestReplicaThatStaysMissingIsNoLongerExpected(t *testing.T) {
	w, now := &writer{state: newLogState()}, time.Now()
	w.state.ReplicaCounts = map[string]int{"a": 2}
	info := redisconn.Info{{"master_replid": "a", "slave0": "state=online,offset=5,lag=9", "slave1": "state=online,offset=5,lag=10"}}
	require.Equal(t, map[string]int{"a": 2}, w.countExpectedReplicas(info, now))
	require.Equal(t, map[string]int{"a": 2}, w.countExpectedReplicas(info, now.Add(replicaRemovalDelay-time.Second)))
	require.Equal(t, map[string]int{"a": 1}, w.countExpectedReplicas(info, now.Add(replicaRemovalDelay)))

	info = redisconn.Info{{"master_replid": "b", "repl_backlog_active": "1"}, {"master_replid": "c", "repl_backlog_active": "0"}}
	require.Equal(t, map[string]int{"b": 1}, w.countExpectedReplicas(info, now))
}
