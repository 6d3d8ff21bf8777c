package counter

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

// topology is a deployment whose client connects through proxies.
type topology struct {
	client *redisconn.Client
	// findServer returns the server of a key, and the proxy in front of it.
	findServer func(key string) (*servers.Redis, *servers.Proxy)
}

func TestFaultsOnOneServer(t *testing.T) {
	t.Parallel()
	cache, proxy := testenv.StartRedis(t).ConnectViaProxy(t)
	injectFaults(t, topology{cache.Client, func(string) (*servers.Redis, *servers.Proxy) { return cache.Server, proxy }})
}

func TestFaultsOnACluster(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, servers.ClusterOptions{Proxied: true})
	db := injectFaults(t, topology{cluster.Client, func(key string) (*servers.Redis, *servers.Proxy) {
		node := cluster.Servers.Masters[cluster.Servers.FindShard(key)]
		return node.Redis, node.Proxy
	}})

	f := newFixture(t, db, cluster.Client, "migrated", "after_loss: stop")
	f.runTakeoverPass()
	f.decrementKey(1, 1)
	slot := format.ComputeSlot(f.buildKey(1))
	require.NoError(t, cluster.Servers.MoveSlots(slot, slot, (cluster.Servers.FindShard(f.buildKey(1))+1)%3))
	f.PExpireAt(t.Context(), f.buildKey(1), time.UnixMilli(f.Do(t.Context(), "pexpiretime", f.buildKey(1)).Val().(int64)-90_000)) // clock skew
	require.Zero(t, f.runTakeoverPass().LastLoss)
	f.requireStock(1, 99)

	// PostgreSQL loses a row and all batches since its insertion, so the log does not know the key's slot.
	db.MustExec("CREATE TABLE standby_batches AS TABLE " + batchTableName)
	f.executeSQL("INSERT INTO %s VALUES (4, 100)")
	f.runTakeoverPass()
	db.MustExec(fmt.Sprintf("DELETE FROM migrated WHERE id = 4; TRUNCATE %s; INSERT INTO %[1]s TABLE standby_batches", batchTableName))
	require.EqualValues(t, 1, f.runTakeoverPass().LastLoss.KeyCount)
	require.Equal(t, "(none)", f.GetStringValue(f.buildKey(4)))
}

func injectFaults(t *testing.T, top topology) *testenv.Database {
	db, fixtureCount := testenv.CreateDatabase(t), 0
	runCase := func(name, afterLoss string, test func(*testing.T, *counterFixture)) {
		t.Run(name, func(t *testing.T) {
			fixtureCount++
			f := newFixture(t, db, top.client, fmt.Sprint("stock", fixtureCount), "after_loss: "+afterLoss)
			f.runTakeoverPass()
			test(t, f)
		})
	}
	for _, step := range []string{readStep, commitStep, writeStep} {
		runCase(fmt.Sprintf("frozen before %q", step), "stop", func(t *testing.T, f *counterFixture) { interruptPass(t, f, top, step, true) })
		runCase(fmt.Sprintf("killed or without the reply after %q", step), "stop", func(t *testing.T, f *counterFixture) { interruptPass(t, f, top, step, false) })
	}
	runCase("a late seed", "stop", func(t *testing.T, f *counterFixture) { delaySeed(t, f, top) })
	runCase("an unconfirmed seed is evicted", "stop", func(t *testing.T, f *counterFixture) { evictUnconfirmedSeed(t, f) })
	for _, afterLoss := range []string{"stop", "resume"} {
		for name, loseKey := range map[string]func(*counterFixture, *redis.Client){
			"eviction": func(f *counterFixture, server *redis.Client) { server.Del(f.T.Context(), f.buildKey(1)) },
			"flush":    func(f *counterFixture, server *redis.Client) { server.FlushAll(f.T.Context()) },
			"snapshot": func(f *counterFixture, server *redis.Client) {
				require.NoError(f.T, server.Do(f.T.Context(), "debug", "reload", "nosave").Err())
			},
		} {
			runCase(name+" with "+afterLoss, afterLoss, func(t *testing.T, f *counterFixture) { injectLoss(t, f, top, loseKey) })
		}
	}
	return db
}

// interruptPass holds a leader's request for step, or cuts its reply. A successor takes over before a held request arrives.
func interruptPass(t *testing.T, f *counterFixture, top topology, step string, isFrozen bool) {
	databaseURL, proxy := f.DB.ConnectViaProxy(t)
	if step != commitStep {
		_, proxy = top.findServer(f.buildKey(1))
	}
	w := f.openWriterVia(databaseURL, f.Client)
	f.decrementKey(1, 10)
	f.executeSQL("UPDATE %s SET stock = stock + 50 WHERE id = 1")
	intercept := proxy.CutAfter
	if isFrozen {
		intercept = proxy.HoldRequest
	}
	interceptor, ended := intercept(step), make(chan struct{})
	go func() {
		defer close(ended)
		_, _ = w.runPass(t.Context(), false) // it fails, unless go-redis repeats the script
	}()
	testenv.WaitForInterceptor(t, interceptor)
	if !isFrozen {
		<-ended
	}
	f.decrementKey(1, 1)
	f.runTakeoverPass()
	f.requireStock(1, 139)
	interceptor.Release()
	<-ended
	f.decrementKey(1, 1)
	require.Zero(t, f.runTakeoverPass().LastLoss)
	f.requireStock(1, 138)
}

func delaySeed(t *testing.T, f *counterFixture, top topology) {
	_, proxy := top.findServer(f.buildKey(4))
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.executeSQL("INSERT INTO %s VALUES (4, 100)")
	interceptor, ended := proxy.HoldRequest("\r\nset\r\n$3\r\n100\r\n"), make(chan struct{})
	go func() {
		defer close(ended)
		_, _ = w.runPass(t.Context(), false) // the marker refuses its script
	}()
	testenv.WaitForInterceptor(t, interceptor)
	f.runTakeoverPass()
	f.decrementKey(4, 30)
	interceptor.Release()
	<-ended
	require.Zero(t, f.runTakeoverPass().LastLoss)
	f.requireStock(4, 70)
}

func evictUnconfirmedSeed(t *testing.T, f *counterFixture) {
	f.executeSQL("INSERT INTO %s VALUES (4, 100)")
	f.runTakeoverPass()
	// As if the leader had been killed before step 8, which the batch with the summary follows.
	f.DB.MustExec("DELETE FROM "+batchTableName+" WHERE counter = $1 AND sequence >= (SELECT max(sequence) - 1 FROM "+batchTableName+" WHERE counter = $1)",
		buildLogName(f.job.Counter))
	f.decrementKey(4, 30)
	f.Del(t.Context(), f.buildKey(4))
	require.Equal(t, []string{f.buildKey(4)}, f.runTakeoverPass().LostKeys)
}

func injectLoss(t *testing.T, f *counterFixture, top topology, loseKey func(*counterFixture, *redis.Client)) {
	process, _ := top.findServer(f.buildKey(1))
	server := redis.NewClient(&redis.Options{Addr: process.Addr()})
	defer server.Close()
	w := f.openWriterVia(f.DB.URL, f.Client)
	require.NoError(t, server.Save(t.Context()).Err())
	f.decrementKey(1, 60)
	syncedAt := f.requirePass(w, false).SyncedAt
	loseKey(f, server)
	f.decrementKey(1, 1)

	status := f.requirePass(w, false)
	require.Equal(t, syncedAt, status.LastLoss.From)
	require.Positive(t, status.LastLoss.KeyCount)
	if f.job.Counter.AfterLoss == jobs.StopAfterLoss {
		require.Contains(t, f.runTakeoverPass().LostKeys, f.buildKey(1))
		require.Equal(t, 40, f.readColumn(1))
		require.Contains(t, []string{"-1", "(none)"}, f.GetStringValue(f.buildKey(1)), "sold stock is not on sale again")
		status = f.requirePass(f.openWriterVia(f.DB.URL, f.Client), true)
	}
	require.Zero(t, status.LostKeyCount)
	f.requireStock(1, 40)
	f.decrementKey(1, 1)
	f.runTakeoverPass()
	f.requireStock(1, 39)
}

func TestRestartFromACurrentSnapshotStopsStockAndResumesLikes(t *testing.T) {
	t.Parallel()
	db, cache := testenv.CreateDatabase(t), testenv.StartRedis(t)
	stock, likes := newFixture(t, db, cache.Client, "stock", "after_loss: stop"), newFixture(t, db, cache.Client, "likes", "after_loss: resume")
	syncedAt := stock.runTakeoverPass().SyncedAt
	likes.runTakeoverPass()
	require.NoError(t, cache.Save(t.Context()).Err())
	stock.decrementKey(1, 100) // no pass reads this
	restartFromSnapshot(t, cache)

	likes.decrementKey(1, 1)
	status := likes.runTakeoverPass()
	likes.requireStock(1, 99)
	require.Contains(t, describeLoss(status.LastLoss, likes.job), "Redis was restarted or replaced")
	require.NotZero(t, status.LastLoss.To)

	status = stock.runTakeoverPass()
	require.Equal(t, "(none)", stock.GetStringValue("stock:1"), "sold stock is not on sale again")
	require.EqualValues(t, 3, status.LostKeyCount)
	require.Equal(t, syncedAt, status.LastLoss.From)
	stock.executeSQL("UPDATE %s SET stock = 0 WHERE id = 1")
	stock.requirePass(stock.openWriterVia(db.URL, cache.Client), true)
	require.Zero(t, stock.runTakeoverPass().LostKeyCount)
	stock.requireStock(1, 0)
	stock.requireStock(2, 100)
}

func TestPostgresLosesCommits(t *testing.T) {
	t.Parallel()
	server, err := servers.StartPostgres()
	testenv.RequireStarted(t, err)
	t.Cleanup(server.Close)
	db := &testenv.Database{DB: sqlx.MustOpen("postgres", server.URL("postgres")), URL: server.URL("postgres"), Server: server}
	defer db.Close()
	db.SetMaxIdleConns(0)
	f := newFixture(t, db, testenv.StartRedis(t).Client, "stock", "after_loss: stop")
	f.runTakeoverPass()

	// A crash in the middle of a batch.
	db.MustExec(`CREATE FUNCTION block_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_sleep(3600); RETURN NULL; END $$;
		CREATE CONSTRAINT TRIGGER blocker AFTER UPDATE ON stock INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION block_commit()`)
	f.decrementKey(1, 10)
	w := f.openWriterVia(db.URL, f.Client)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go w.runPass(ctx, false) //nolint:errcheck // the crash ends it
	testenv.WaitUntil(t, "the batch is committing", func() (isBlocked bool) {
		return db.Get(&isBlocked, "SELECT true FROM pg_stat_activity WHERE wait_event = 'PgSleep'") == nil
	})
	require.NoError(t, server.Restart())
	cancel()
	db.MustExec("DROP TRIGGER blocker ON stock")
	f.runTakeoverPass()
	f.requireStock(1, 90)

	// A failover to a standby that is missing several batches.
	db.MustExec("CREATE TABLE standby_stock AS TABLE stock; CREATE TABLE standby_batches AS TABLE " + batchTableName)
	w = f.openWriterVia(db.URL, f.Client)
	for range 3 {
		f.decrementKey(1, 10)
		f.requirePass(w, false)
	}
	db.MustExec(fmt.Sprintf("TRUNCATE stock, %s; INSERT INTO stock TABLE standby_stock; INSERT INTO %[1]s TABLE standby_batches", batchTableName))
	_, err = w.runPass(t.Context(), false)
	require.ErrorIs(t, err, errSuperseded)
	require.Zero(t, f.runTakeoverPass().LastLoss)
	f.requireStock(1, 60)
}

func TestPassContinuesWhileAReplacedMasterStaysDown(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, servers.ClusterOptions{Replicas: true})
	f := newFixture(t, testenv.CreateDatabase(t), cluster.Client, "stock", "after_loss: resume")
	f.runTakeoverPass()
	shard := cluster.Servers.FindShard("stock:1")
	stopped := newFixture(t, f.DB, cluster.Client, "stopped", "after_loss: stop")
	stopped.executeSQL("INSERT INTO %s SELECT generate_series(4, 9), 100")
	stopped.runTakeoverPass()
	var expectedLostKeys []string
	for id := 1; id <= 9; id++ {
		if cluster.Servers.FindShard(stopped.buildKey(id)) == shard {
			expectedLostKeys = append(expectedLostKeys, stopped.buildKey(id))
		}
	}
	require.NotEmpty(t, expectedLostKeys)
	// The replica must have all markers, so that only the run_id shows the failover.
	testenv.WaitUntil(t, "the replica has the master's writes", func() bool {
		masterInfo := redisconn.ParseInfo(cluster.Servers.Masters[shard].Client.Info(t.Context(), "replication").Val())
		replicaInfo := redisconn.ParseInfo(cluster.Servers.Replicas[shard].Client.Info(t.Context(), "replication").Val())
		return replicaInfo["master_link_status"] == "up" && replicaInfo["master_repl_offset"] == masterInfo["master_repl_offset"]
	})
	cluster.Servers.Masters[shard].Kill()
	require.NoError(t, cluster.Servers.Replicas[shard].Client.Do(t.Context(), "cluster", "failover", "takeover").Err())
	testenv.WaitUntil(t, "every shard replies", func() bool {
		_, err := f.ReadShardInfo(t.Context(), "server")
		return err == nil && f.Exists(t.Context(), "stock:1").Err() == nil
	})
	f.runTakeoverPass()
	f.decrementKey(1, 1)
	f.runTakeoverPass()
	f.requireStock(1, 99)
	require.Equal(t, expectedLostKeys, stopped.runTakeoverPass().LostKeys, "only the keys of the replaced master stop")
}

func TestFlushReportsItsOwnPeriod(t *testing.T) {
	t.Parallel()
	db, client := testenv.CreateDatabase(t), testenv.StartRedis(t).Client
	for _, afterLoss := range []string{"stop", "resume"} {
		f := newFixture(t, db, client, afterLoss, "after_loss: "+afterLoss)
		requireLossAfterFlush := func(expectedStart time.Time) {
			t.Helper()
			require.NoError(t, f.FlushAll(t.Context()).Err())
			loss := f.runTakeoverPass().LastLoss
			require.Equal(t, expectedStart, loss.From, afterLoss)
			require.EqualValues(t, 3, loss.KeyCount, afterLoss)
		}
		f.runTakeoverPass()
		f.decrementKey(1, 10)
		requireLossAfterFlush(f.runTakeoverPass().SyncedAt)
		requireLossAfterFlush(f.requirePass(f.openWriterVia(db.URL, client), afterLoss == "stop").SyncedAt)
		require.Equal(t, 90, f.readColumn(1))
	}
}

func TestSecondLossKeepsThePeriodOfKeysThatAreStillStopped(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	w := f.openWriterVia(f.DB.URL, f.Client)
	syncedAt := f.requirePass(w, false).SyncedAt
	f.Del(t.Context(), "stock:1")
	f.requirePass(w, false)
	f.requirePass(w, false)
	require.NoError(t, f.FlushAll(t.Context()).Err())
	require.Equal(t, syncedAt, f.requirePass(w, false).LastLoss.From)
}
