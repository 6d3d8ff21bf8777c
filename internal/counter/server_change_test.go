package counter

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/reader"
)

func restartFromSnapshot(t *testing.T, cache *testenv.Cache) {
	require.NoError(t, cache.Server.Restart())
	testenv.WaitUntil(t, "Redis has loaded the snapshot", func() bool { return cache.Get(t.Context(), "stock:1").Err() == nil })
}

func startReplication(t *testing.T, replica, master *testenv.Cache) {
	host, port, _ := net.SplitHostPort(master.Server.Addr())
	require.NoError(t, master.ConfigSet(t.Context(), "repl-diskless-sync-delay", "0").Err())
	require.NoError(t, replica.Do(t.Context(), "replicaof", host, port).Err())
	testenv.WaitUntil(t, "the replica is synchronized", func() bool {
		return redisconn.ParseInfo(replica.Info(t.Context(), "replication").Val())["master_link_status"] == "up"
	})
}

func TestTakeSellsNothingFromASnapshot(t *testing.T) {
	t.Parallel()
	cache := testenv.StartRedis(t)
	f := newFixture(t, testenv.CreateDatabase(t), cache.Client, "stock", "after_loss: stop")
	stock := newStockCounter(t, cache)
	f.runTakeoverPass()
	require.NoError(t, cache.Save(t.Context()).Err())
	_, err := stock.Take(t.Context(), 1, 100)
	require.NoError(t, err)

	restartFromSnapshot(t, cache)
	require.Equal(t, "100", f.GetStringValue("stock:1"))
	for _, stock := range []*reader.Counter[int]{stock, newStockCounter(t, cache)} {
		_, err = stock.Take(t.Context(), 1, 1)
		require.ErrorIs(t, err, reader.ErrNotSeeded)
	}
	_, err = runDocumentedScript(t, cache, "stock:1")
	require.ErrorContains(t, err, "UNCHECKED")

	f.executeSQL("UPDATE %s SET stock = 0 WHERE id = 1")
	f.requirePass(f.openWriterVia(f.DB.URL, f.Client), true)
	_, err = stock.Take(t.Context(), 1, 1)
	require.ErrorIs(t, err, reader.ErrInsufficient)
	remaining, err := stock.Take(t.Context(), 2, 1)
	require.NoError(t, err)
	require.EqualValues(t, 99, remaining)
	_, err = runDocumentedScript(t, cache, "stock:1")
	require.ErrorContains(t, err, "INSUFFICIENT")
	remainingAfterScript, err := runDocumentedScript(t, cache, "stock:2")
	require.NoError(t, err)
	require.Equal(t, 98, remainingAfterScript)
}

func TestFailbackStopsStockAndANewReplicaDoesNot(t *testing.T) {
	t.Parallel()
	master, replica := testenv.StartRedis(t), testenv.StartRedis(t)
	f := newFixture(t, testenv.CreateDatabase(t), master.Client, "stock", "after_loss: stop")
	f.runTakeoverPass()
	startReplication(t, replica, master)
	require.Zero(t, f.runTakeoverPass().LastLoss)

	for _, isBacklogFreed := range []bool{false, true} {
		require.NoError(t, replica.Do(t.Context(), "replicaof", "no", "one").Err())
		f.decrementKey(1, 100) // the failback discards this
		startReplication(t, master, replica)
		require.NoError(t, master.Do(t.Context(), "replicaof", "no", "one").Err())
		if isBacklogFreed {
			require.NoError(t, master.Do(t.Context(), "debug", "change-repl-id").Err())
		}
		require.Equal(t, "100", f.GetStringValue("stock:1"))
		require.EqualValues(t, 3, f.runTakeoverPass().LostKeyCount)
		require.Empty(t, f.ListMatchingKeys("stock:*"))
		w := f.openWriterVia(f.DB.URL, f.Client)
		w.state.FormerMasterDeadline = time.Now()
		f.requirePass(w, true)
		startReplication(t, replica, master)
	}
}

func TestMasterWithoutSlotsIsNotReplaced(t *testing.T) {
	masters := newMasterSet(redisconn.Info{{"run_id": "a"}, {"run_id": "b"}})
	require.False(t, masters.isAnyReplaced(redisconn.Info{{"run_id": "a"}}))
	require.True(t, masters.isAnyReplaced(redisconn.Info{{"run_id": "a"}, {"run_id": "c"}}))
}

// The snapshot has the current marker, so the next pass would take the rollback of the scanned value for a change.
func TestValueFromBeforeARestartIsNotUsed(t *testing.T) {
	t.Parallel()
	cache := testenv.StartRedis(t)
	f := newFixture(t, testenv.CreateDatabase(t), cache.Client, "stock", "after_loss: resume")
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	require.NoError(t, cache.Save(t.Context()).Err())
	f.decrementKey(1, 5)
	p := &pass{writer: w, passResult: passResult{blockedRows: map[string]string{}}}
	p.selector = selector{pass: p, remainingChunks: w.rows.scanChunks}
	counters := p.selector.takeCounters(t.Context())

	restartFromSnapshot(t, cache)
	require.NoError(t, p.writeChunk(t.Context(), counters, false))
	require.ErrorContains(t, w.keys.firstErr, "master_replid")
	f.runTakeoverPass()
	f.requireStock(1, 100)
}

func TestKeyThatIsRecreatedAfterTheScanIsNoChange(t *testing.T) {
	t.Parallel()
	cache, proxy := testenv.StartRedis(t).ConnectViaProxy(t)
	f := newFixture(t, testenv.CreateDatabase(t), cache.Client, "stock", "after_loss: resume")
	f.runTakeoverPass()
	f.decrementKey(1, 5)
	w := f.openWriterVia(f.DB.URL, f.Client)
	interceptor, ended := proxy.HoldRequest("pexpiretime"), make(chan passResult)
	go func() {
		result, _ := w.runPass(t.Context(), false) // PostgreSQL has no fault
		ended <- result
	}()
	testenv.WaitForInterceptor(t, interceptor)
	f.Del(t.Context(), "stock:1")
	f.decrementKey(1, 1)
	interceptor.Release()
	require.True(t, (<-ended).hasLoss)
	f.requireStock(1, 100)
}

func TestRestoredKeyWithoutARowIsDeleted(t *testing.T) {
	t.Parallel()
	cache := testenv.StartRedis(t)
	f := newFixture(t, testenv.CreateDatabase(t), cache.Client, "stock", "after_loss: stop")
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	require.NoError(t, cache.Save(t.Context()).Err())
	f.decrementKey(2, 100)
	f.executeSQL("UPDATE %s SET is_listed = id = 1")
	f.requirePass(w, false)

	restartFromSnapshot(t, cache)
	f.Set(t.Context(), "stock:3", "not preheat's", 0)
	f.requirePass(w, false)
	require.Equal(t, []string{"stock:3"}, f.ListMatchingKeys("stock:*"))
}
