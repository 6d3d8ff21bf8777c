package counter

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

// addPrimaryKey makes id, which is in the key, an ordinary unique column.
func (f *counterFixture) addPrimaryKey() {
	f.executeSQL("ALTER TABLE %s DROP CONSTRAINT %[1]s_pkey, ADD UNIQUE (id), ADD serial_number serial PRIMARY KEY")
}

func TestChangeFollowsARowWhoseKeyChanges(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.addPrimaryKey()
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	f.decrementKey(1, 5)
	f.decrementKey(2, 7)
	f.executeSQL("UPDATE %s SET id = 10 WHERE id = 1; UPDATE %[1]s SET id = 20, is_listed = false WHERE id = 2")
	require.Zero(t, f.requirePass(w, false).LastLoss)
	f.requireStock(10, 95)
	require.Equal(t, 93, f.readColumn(20))
	require.Equal(t, []string{"stock:10", "stock:3"}, f.ListMatchingKeys("stock:*"))

	// The new key is not seeded while the earlier one has a change that the row refuses.
	f.decrementKey(3, 101)
	f.executeSQL("UPDATE %s SET id = 30 WHERE id = 3")
	status := f.requirePass(w, false)
	require.Contains(t, status.BlockedRows["stock:3"], "stock_stock_check")
	require.Contains(t, status.BlockedRows["stock:30"], "earlier key stock:3")
	require.Equal(t, "(none)", f.GetStringValue("stock:30"))
	f.decrementKey(3, -2)
	require.Zero(t, f.runTakeoverPass().LastLoss)
	f.requireStock(30, 1)
	f.requireStock(10, 95)
}

func TestChangeDoesNotFollowAReassignedID(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: resume")
	f.addPrimaryKey()
	f.runTakeoverPass()
	f.decrementKey(1, 5)
	f.decrementKey(3, 7)
	f.executeSQL("TRUNCATE %s RESTART IDENTITY; INSERT INTO %[1]s VALUES (9, 100), (3, 100)")
	result, status, err := runSinglePass(t.Context(), testenv.NewEnv(t, f.DB.URL, f.Client, f.job))
	require.NoError(t, err)
	require.EqualValues(t, 1, status.LastLoss.DiscardedCount)
	require.Contains(t, result.Warnings, `a change of -5 to stock:1 is discarded, because the table may have been reloaded, and the ID {"serial_number": 1} now has another key`)
	require.Contains(t, result.Warnings, "a change of -7 to stock:3 applies to the row that has this key now, which another row had before")
	f.requireStock(9, 100)
	f.requireStock(3, 93)
}

func TestPassReadsOnlyChangedRows(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: resume")
	f.executeSQL("ALTER TABLE %s DROP CONSTRAINT stock_stock_check, ALTER stock TYPE bigint; INSERT INTO %[1]s SELECT generate_series(4, 300), 0")
	f.DB.MustExec("UPDATE stock SET stock = $1 WHERE id = 300", math.MinInt64+1000)
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	w.rows.fullReadAt = time.Now().Add(time.Hour)
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 10 {
		id, amount := 1+random.IntN(100), []int64{1, -1, math.MaxInt32, 1 << 32, -1 << 40}[round%5]
		f.decrementKey(300, 1)
		f.decrementKey(id, amount)
		readCount := w.rows.readCount
		f.requirePass(w, false)
		f.requirePass(w, false)
		require.Equal(t, readCount, w.rows.readCount, "the writer's own changes need no read")

		expected := f.readColumn(id) + int(amount)
		f.executeSQL(fmt.Sprintf("UPDATE %%s SET stock = stock + %d WHERE id = %d; INSERT INTO %%[1]s VALUES (%d, 0); DELETE FROM %%[1]s WHERE id = %d",
			amount, id, 1000+round, 200+round))
		require.EqualValues(t, 300, f.requirePass(w, false).KeyCount)
		f.requireStock(id, expected)
		f.requireStock(1000+round, 0)
		require.Equal(t, "(none)", f.GetStringValue(f.buildKey(200+round)))
		require.Equal(t, 1, w.rows.byName["stock:300"].readCount, "an unchanged bucket is not read again")
	}
}

func TestLockedRowHoldsUpNoLargeBatch(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.DB.MustExec("INSERT INTO stock SELECT generate_series(4, $1::int), 100", minOptimisticRows)
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	for id := range minOptimisticRows {
		f.decrementKey(id+1, 1)
	}
	lockHolder := f.DB.MustBegin()
	lockHolder.MustExec("UPDATE stock SET stock = stock + 10 WHERE id = 50")
	status := f.requirePass(w, false)
	require.NoError(t, lockHolder.Commit())
	require.EqualValues(t, 1, status.Backlog)
	require.Contains(t, status.BlockedRows["stock:50"], "locked")
	f.requireStock(1, 99)
	f.requirePass(w, false)
	f.requireStock(50, 109)
}

func TestPassSeedsNothingWhileTheQueryGivesAnotherValue(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.executeSQL("ALTER TABLE %s ADD reserved int DEFAULT 1")
	f.job.Query = "SELECT id, stock - reserved AS stock FROM stock"
	w := f.openWriterVia(f.DB.URL, f.Client)
	requireRefusal := func() {
		result, err := w.runPass(t.Context(), false)
		require.NoError(t, err)
		require.ErrorContains(t, result.refusal, "select the column itself")
	}
	requireRefusal()
	require.Empty(t, f.ListMatchingKeys("stock:*"))

	f.executeSQL("UPDATE %s SET reserved = 0")
	f.requirePass(w, false)
	f.decrementKey(1, 5)
	f.executeSQL("UPDATE %s SET reserved = 1 WHERE id = 2")
	requireRefusal()
	f.requireStock(1, 95)
}

func TestSecondRedisDeploymentStopsTheFirst(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: resume")
	first, second := testenv.NewEnv(t, f.DB.URL, f.Client, f.job), testenv.NewEnv(t, f.DB.URL, testenv.StartRedis(t).Client, f.job)
	f.RequireRun(Kind{}.Run, first)
	f.RequireRun(Kind{}.Run, second)
	_, err := Kind{}.Run(t.Context(), first)
	require.ErrorContains(t, err, "another Redis deployment")
	require.NoError(t, second.Cache.Decr(t.Context(), "stock:1").Err())
	f.RequireRun(Kind{}.Run, second)

	first.Reseed = true
	f.RequireRun(Kind{}.Run, first)
	f.requireStock(1, 99)
}

func TestPruneWritesChangesBackFirst(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: resume")
	f.runTakeoverPass()
	env := testenv.NewEnv(t, f.DB.URL, f.Client, f.job)
	pruneKeys := func(options runner.PruneOptions) (int64, error) {
		result, err := Kind{}.Prune(t.Context(), env, options)
		return result.PrunedCount, err
	}
	requirePruned := func(options runner.PruneOptions, expected int64) {
		t.Helper()
		actual, err := pruneKeys(options)
		require.NoError(t, err)
		require.Equal(t, expected, actual)
	}
	renamedJob := *f.job
	renamedJob.Name = "renamed"
	env.Config.Jobs = []*jobs.Job{f.job}
	requirePruned(runner.PruneOptions{RetiredOnly: true}, 0)
	env.Job, env.Config.Jobs = &jobs.Job{Name: f.job.Name}, []*jobs.Job{&renamedJob}
	requirePruned(runner.PruneOptions{}, 0)
	env.Config.Jobs = nil
	requirePruned(runner.PruneOptions{DryRun: true}, 3)
	_, err := pruneKeys(runner.PruneOptions{LiveTemplates: []string{"stock:{id}"}})
	require.ErrorContains(t, err, "a live daemon")

	f.decrementKey(1, 5)
	f.decrementKey(2, 101)
	f.decrementKey(3, 7)
	f.executeSQL("DELETE FROM %s WHERE id = 3")
	_, err = pruneKeys(runner.PruneOptions{})
	require.ErrorContains(t, err, "stock_stock_check")
	require.ErrorContains(t, err, "no row can receive its change of -7")
	require.Equal(t, []string{"stock:2", "stock:3"}, f.ListMatchingKeys("stock:*"))

	f.executeSQL("UPDATE %s SET stock = 200 WHERE id = 2; INSERT INTO %[1]s VALUES (3, 10)")
	requirePruned(runner.PruneOptions{}, 2)
	require.Empty(t, f.ListMatchingKeys("*counter*"))
	require.Empty(t, f.ListMatchingKeys("stock:*"))
	require.Zero(t, f.runTakeoverPass().LastLoss)
	for id, expected := range map[int]int{1: 95, 2: 99, 3: 3} {
		f.requireStock(id, expected)
	}
}
