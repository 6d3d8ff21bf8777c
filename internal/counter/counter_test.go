package counter

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

func TestChangesFlowBothWays(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.addPrimaryKey()
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	f.requireStock(1, 100)

	f.decrementKey(1, 7)
	f.decrementKey(2, 5)
	f.decrementKey(3, 1)
	f.decrementKey(5, 1) // before its row is seeded
	f.executeSQL(`UPDATE %s SET stock = stock + 50 WHERE id = 1; UPDATE %[1]s SET is_listed = false WHERE id = 2;
		DELETE FROM %[1]s WHERE id = 3; INSERT INTO %[1]s VALUES (4, NULL), (5, 9)`)
	status := f.requirePass(w, false)
	f.requireStock(1, 143)
	f.requireStock(5, 9)
	require.Equal(t, 95, f.readColumn(2), "a row that leaves the query gets its last change")
	require.Equal(t, []string{"stock:1", "stock:4", "stock:5"}, f.ListMatchingKeys("stock:*"))
	require.Zero(t, status.LastLoss.KeyCount)

	f.decrementKey(4, -2)
	f.requirePass(w, false)
	f.requireStock(4, 2)
	sequence := w.state.sequence
	f.requirePass(w, false)
	require.Equal(t, sequence, w.state.sequence, "a pass with no change writes nothing")
}

func TestBlockedRowsHoldUpNoOthers(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.executeSQL(`INSERT INTO %s VALUES (4, 100), (5, 100);
		CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused at commit'; END $$;
		CREATE CONSTRAINT TRIGGER refusal AFTER UPDATE ON %[1]s INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.id = 4) EXECUTE FUNCTION refuse_change()`)
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	lockHolder := f.DB.MustBegin()
	lockHolder.MustExec("UPDATE stock SET stock = stock + 10 WHERE id = 2")
	f.Do(t.Context(), "set", "stock:5", math.MinInt64, "keepttl")
	for range 2 {
		f.decrementKey(1, 101)
		f.decrementKey(2, 1)
		f.decrementKey(3, 1)
		f.decrementKey(4, 1)
		status := f.requirePass(w, false)
		require.EqualValues(t, 4, status.Backlog)
		require.Contains(t, status.BlockedRows["stock:1"], "stock_stock_check")
		require.Contains(t, status.BlockedRows["stock:2"], "locked")
		require.Contains(t, status.BlockedRows["stock:4"], "refused at commit")
		require.Contains(t, status.BlockedRows["stock:5"], "overflows")
	}
	f.requireStock(3, 98)

	require.NoError(t, lockHolder.Commit())
	f.executeSQL("DROP TRIGGER refusal ON %s; UPDATE %[1]s SET stock = stock + 200 WHERE id = 1; DELETE FROM %[1]s WHERE id = 5")
	f.Del(t.Context(), "stock:5")
	require.Zero(t, f.requirePass(w, false).Backlog)
	f.runTakeoverPass()
	f.requireStock(1, 98)
	f.requireStock(2, 108)
	f.requireStock(4, 98)
}

func TestShardCountChangesWithoutLoss(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: resume")
	f.runTakeoverPass()
	f.decrementKey(1, -1)
	f.setJob("stock", "after_loss: resume, shards: 3")
	f.runTakeoverPass()
	f.IncrBy(t.Context(), "stock:1:1", 10)
	f.IncrBy(t.Context(), "stock:1:2", 100)
	f.runTakeoverPass()
	require.Equal(t, 211, f.readColumn(1))
	require.Equal(t, []any{"101", "10", "100", nil}, f.MGet(t.Context(), "stock:1:0", "stock:1:1", "stock:1:2", "stock:1").Val())

	f.IncrBy(t.Context(), "stock:1:2", 1000)
	f.setJob("stock", "after_loss: resume")
	f.runTakeoverPass()
	require.Zero(t, f.runTakeoverPass().LastLoss)
	f.requireStock(1, 1211)
	require.Len(t, f.ListMatchingKeys("stock:*"), 3)
}

func TestFirstPassKeepsLiveStock(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.MSet(t.Context(), "stock:1", 100, "stock:2", 0)
	f.HSet(t.Context(), "stock:3", "field", "value")
	require.Equal(t, []string{"stock:2", "stock:3"}, f.runTakeoverPass().LostKeys)
	f.decrementKey(1, 1)
	f.runTakeoverPass()
	f.requireStock(1, 99)
	require.Equal(t, "0", f.GetStringValue("stock:2"))

	status := f.requirePass(f.openWriterVia(f.DB.URL, f.Client), true)
	f.requireStock(2, 100)
	require.Equal(t, map[string]string{"stock:3": "the key is not a string"}, status.BlockedRows)
}

func TestSkippedRowIsWrittenOnceItsLockIsReleased(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.runTakeoverPass()
	databaseURL, proxy := f.DB.ConnectViaProxy(t)
	w := f.openWriterVia(databaseURL, f.Client)
	lockHolder := f.DB.MustBegin()
	lockHolder.MustExec("SELECT FROM stock WHERE id = 1 FOR UPDATE")
	f.decrementKey(1, 5)
	f.decrementKey(2, 7)
	interceptor, ended := proxy.HoldRequest("FOR NO KEY UPDATE OF t )"), make(chan passResult)
	go func() {
		result, _ := w.runPass(t.Context(), false) // the column shows a failure
		ended <- result
	}()
	testenv.WaitForInterceptor(t, interceptor)
	f.requireStock(2, 93)
	require.NoError(t, lockHolder.Rollback())
	interceptor.Release()
	require.Empty(t, (<-ended).blockedRows)
	f.requireStock(1, 95)
}

func TestSnapshotBoundsTheLog(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	f.decrementKey(1, 1)
	w.state.batchCount = maxLogBatches
	f.requirePass(w, false)
	var batchCount int
	require.NoError(t, f.DB.Get(&batchCount, "SELECT count(*) FROM "+batchTableName))
	require.Equal(t, 1, batchCount)
	f.decrementKey(1, 1)
	require.Zero(t, f.runTakeoverPass().LastLoss)
	f.requireStock(1, 98)
}

func TestSnapshotInPartsKeepsTheChangesBetweenThem(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: resume")
	f.executeSQL(fmt.Sprintf("INSERT INTO %%s SELECT generate_series(4, %d), 100", minSnapshotPartKeys+500))
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	w.state.batchCount = math.MaxInt32
	for partIndex := range 2 {
		for id := 1; id <= 200; id++ { // the order of the keys is random, so both parts have some of these
			f.decrementKey(id, 1)
		}
		f.executeSQL(fmt.Sprintf("DELETE FROM %%s WHERE id %%%% 100 = %d AND id > 200; INSERT INTO %%[1]s VALUES (-%[1]d, 7)", partIndex))
		f.requirePass(w, false)
		require.Equal(t, partIndex == 0, w.snapshot != nil)
		replayed, err := w.readLog(t.Context())
		require.NoError(t, err)
		require.Equal(t, w.state.keys, replayed.keys)
		require.Equal(t, w.state.tokens, replayed.tokens)
	}
	var firstSequence int
	require.NoError(t, f.DB.Get(&firstSequence, "SELECT min(sequence) FROM "+batchTableName))
	require.Greater(t, firstSequence, 1)
	f.DB.MustExec("DELETE FROM "+batchTableName+" WHERE sequence = $1", firstSequence)
	_, err := w.readLog(t.Context())
	require.ErrorContains(t, err, "earlier batches were deleted")
}

func TestKeyColumnsStayText(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: resume")
	f.DB.MustExec(`CREATE TABLE "Odd ""Name" (region char(4), day date, "Title" text, "Views" bigint, UNIQUE (region, day, "Title"));
		INSERT INTO "Odd ""Name" SELECT 'eu', '2027-11-26', title, 9007199254740993 FROM unnest(ARRAY[$$'); --$$, $$\"{,}%s$$, 'NULL', '', 'é']) title`)
	f.job = testenv.ParseJob(t, `SELECT * FROM "Odd ""Name"`,
		`counter: {key: "views:{region}:{day}:{title}", value: views, table: 'public."Odd ""Name"', after_loss: resume}`)
	f.runTakeoverPass()
	keys := f.ListMatchingKeys("views:eu:2027-11-26:*")
	require.Len(t, keys, 5)
	for _, key := range keys {
		f.IncrBy(t.Context(), key, 2)
	}
	f.runTakeoverPass()
	var values []int64
	require.NoError(t, f.DB.Select(&values, `SELECT DISTINCT "Views" FROM "Odd ""Name"`))
	require.Equal(t, []int64{9007199254740995}, values)
}

func TestCheckJobNamesTheCause(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.DB.MustExec("CREATE TABLE prices (id int PRIMARY KEY, category int, price numeric, views int)")
	for settings, expected := range map[string]string{
		`key: "p:{id}", value: price, table: prices`:       "needs smallint, integer or bigint",
		`key: "p:{category}", value: views, table: prices`: "no primary key or unique index on (category)",
		`key: "p:{id}", value: id, table: prices`:          "also a column of the key",
		`key: "p:{id}", value: views, table: stock`:        `has no column "views"`,
		`key: "p:{id}", value: views, table: price`:        "does not exist",
	} {
		require.ErrorContains(t, Kind{}.CheckJob(t.Context(), f.NewEnv("SELECT * FROM prices", "counter: {after_loss: stop, "+settings+"}")), expected)
	}
	f.DB.MustExec("DROP TABLE " + batchTableName)
	require.ErrorContains(t, Kind{}.CheckJob(t.Context(), testenv.NewEnv(t, f.DB.URL, f.Client, f.job)), "preheat setup")
}

func TestVerifyFindsLostKeys(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: resume")
	env := testenv.NewEnv(t, f.DB.URL, f.Client, f.job)
	verifyJob := func(isRepair bool) *jobs.Check {
		result, err := Kind{}.Verify(t.Context(), env, runner.VerifyOptions{Repair: isRepair})
		require.NoError(t, err)
		return result.Check
	}
	f.RequireRun(Kind{}.Run, env)
	require.Equal(t, &jobs.Check{Checked: 3}, verifyJob(false))
	f.Del(t.Context(), "stock:1", "stock:2")
	f.decrementKey(2, -100)
	require.Equal(t, map[jobs.Fault]int64{jobs.Missing: 1, jobs.NoTTL: 1}, verifyJob(false).Faults)
	require.EqualValues(t, 2, verifyJob(true).Repaired)
	require.Equal(t, &jobs.Check{Checked: 3}, verifyJob(false))
}

func TestChangeWithoutAnIdentifiableRowIsReportedAsLost(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: resume")
	f.runTakeoverPass()
	f.executeSQL("DELETE FROM %s WHERE id = 2")
	require.Zero(t, f.runTakeoverPass().LastLoss, "a row with no change loses nothing")

	f.decrementKey(1, 5)
	f.executeSQL("UPDATE %s SET id = 10 WHERE id = 1")
	result, _, err := runSinglePass(t.Context(), testenv.NewEnv(t, f.DB.URL, f.Client, f.job))
	require.NoError(t, err)
	require.Contains(t, result.Warnings, "a change of -5 to stock:1 is discarded, because its row was deleted or has another key")
	warnings := f.runTakeoverPass().listWarnings(f.job, time.Now())
	require.Len(t, warnings, 1)
	require.Contains(t, warnings[0], "may be lost: 1 counter had changes and no row")
}

func TestRefusedWriteAtMaxmemoryHoldsUpNoLaterChunk(t *testing.T) {
	t.Parallel()
	const rowCount = chunkKeyCount + 10
	f := newStandaloneFixture(t, "after_loss: stop")
	f.DB.MustExec("INSERT INTO stock SELECT generate_series(4, $1::int), 100", rowCount)
	f.runTakeoverPass()
	require.NoError(t, f.Eval(t.Context(), "for id = 1, ARGV[1] do redis.call('DECR', 'stock:' .. id) end return 1", nil, rowCount).Err())
	f.executeSQL("UPDATE %s SET stock = stock + 50; INSERT INTO %[1]s VALUES (0, 149)")
	require.NoError(t, f.ConfigSet(t.Context(), "maxmemory", "1").Err())
	result, err := f.openWriterVia(f.DB.URL, f.Client).runPass(t.Context(), false)
	require.NoError(t, err)
	require.ErrorIs(t, result.redisErr, redisconn.ErrOutOfMemory)
	var values []int
	require.NoError(t, f.DB.Select(&values, "SELECT DISTINCT stock FROM stock"))
	require.Equal(t, []int{149}, values)

	require.NoError(t, f.ConfigSet(t.Context(), "maxmemory", "0").Err())
	require.Zero(t, f.runTakeoverPass().LastLoss)
	for _, id := range []int{0, 1, rowCount} {
		f.requireStock(id, 149)
	}
}

func TestQueryValueThatDiffersFromTheColumnIsRefused(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.executeSQL("UPDATE %s SET stock = NULL WHERE id = 1")
	f.runTakeoverPass()
	const settings = `counter: {key: "stock:{id}", value: stock, table: stock, after_loss: stop}`
	require.NoError(t, Kind{}.CheckJob(t.Context(), f.NewEnv("SELECT id, coalesce(stock, 0) AS stock FROM stock", settings)))
	env := f.NewEnv("SELECT id, stock - 10 AS stock FROM stock", settings)
	require.ErrorContains(t, Kind{}.CheckJob(t.Context(), env), "select the column itself")
	_, err := Kind{}.Verify(t.Context(), env, runner.VerifyOptions{})
	require.ErrorIs(t, err, runner.ErrRefused)
}

func TestIncrementsOfANewRowCountBeforeItIsSeeded(t *testing.T) {
	t.Parallel()
	cache, proxy := testenv.StartRedis(t).ConnectViaProxy(t)
	f := newFixture(t, testenv.CreateDatabase(t), cache.Client, "likes", "after_loss: resume")
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	f.executeSQL("INSERT INTO %s VALUES (4, 0), (5, 0)")
	f.decrementKey(4, -3)
	interceptor, ended := proxy.HoldRequest("\r\n-2\r\n"), make(chan struct{}) // the expected expiry of a missing key
	go func() {
		defer close(ended)
		_, _ = w.runPass(t.Context(), false) // the next pass shows its result
	}()
	testenv.WaitForInterceptor(t, interceptor)
	f.decrementKey(5, -1)
	interceptor.Release()
	<-ended
	require.Zero(t, f.requirePass(w, false).LastLoss)
	f.requireStock(4, 3)
	f.requireStock(5, 1)
}

func TestDefinitionIsWrittenOnlyIfMissing(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: resume")
	f.executeSQL("DELETE FROM %s") // the key index would need HSET too
	w := f.openWriterVia(f.DB.URL, f.Client)
	for _, expected := range []string{"cmdstat_hset:calls=1,", "cmdstat_hset:calls=2,"} {
		f.requirePass(w, false)
		f.requirePass(w, false)
		require.Contains(t, f.Info(t.Context(), "commandstats").Val(), expected)
		require.NoError(t, f.FlushAll(t.Context()).Err())
	}
}
