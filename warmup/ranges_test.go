package warmup_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/preheat/preheat/internal/load"
	"github.com/preheat/preheat/internal/ratelimit"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/refresh"
	"github.com/preheat/preheat/warmup"
)

const (
	valueWarmup  = `warmup: {key: "p:{id}", value: v, ttl: 1h}`
	valueRefresh = `refresh: {key: "p:{id}", value: v}`
	// groupedItemsQuery has no tuple versions, so its rows are compared by hash.
	groupedItemsQuery = "SELECT id, max(v) AS v FROM items GROUP BY id"
)

// withSmallRanges makes a run read ranges of 250 rows, one at a time and without waiting.
func withSmallRanges(env *runner.Env) *runner.Env {
	env.RateLimiter = ratelimit.New(rate.NewLimiter(1e9, 10))
	return env
}

func newRangeFixture(t *testing.T) *raceFixture {
	return newRaceFixture(t, buildItemsTableSQL(2000), "ANALYZE items")
}

// runWithHeldBatch runs work, and calls change while the batch that has key is on its way to Redis.
func (r *raceFixture) runWithHeldBatch(work runner.WorkFunc, env *runner.Env, key string, change func()) testenv.RunOutcome {
	interceptor := r.proxy.HoldRequest(key + "\r\n")
	done := r.StartRun(work, env)
	testenv.WaitForInterceptor(r.T, interceptor)
	change()
	interceptor.Release()
	return <-done
}

func TestThePlanDecidesWhetherAQueryIsReadInRanges(t *testing.T) {
	t.Parallel()
	fixture := testenv.NewJobFixture(t, buildItemsTableSQL(6000),
		"CREATE TABLE unindexed AS TABLE items; CREATE TABLE tags AS SELECT id AS item_id, v FROM items",
		"CREATE TABLE offers AS SELECT md5(id::text)::uuid AS id, id % 3 AS shop, v FROM items ORDER BY 1; ALTER TABLE offers ADD PRIMARY KEY (id)",
		"CREATE TABLE details AS TABLE items; ALTER TABLE details ADD PRIMARY KEY (id); ANALYZE")
	for _, test := range []struct{ query, key, expectedPath string }{
		{allItemsQuery, "{id}", `in ranges of "id"`},
		{"SELECT id, max(v) AS v FROM items GROUP BY id ORDER BY id", "{id}", `in ranges of "id"`},
		{"SELECT i.id, (SELECT v FROM details d WHERE d.id = i.id) AS v FROM items i", "{id}", `in ranges of "id"`},
		{"TABLE offers", "{shop}:{id}", `in ranges of "id"`},
		{"TABLE unindexed", "{id}", "one on unindexed (id) may help"},
		{"SELECT id, t.v FROM items JOIN (SELECT item_id, max(v) AS v FROM tags GROUP BY 1) t ON item_id = id", "{id}", "whole"},
		{"SELECT id, (SELECT max(v) FROM tags WHERE item_id = id AND id = 1) AS v, lag(v) OVER (ORDER BY id) FROM items", "{id}", "would run all"},
		{"SELECT id, (SELECT max(v) FROM tags WHERE item_id = id AND id = 1) AS v FROM (TABLE items ORDER BY id LIMIT 5000) top", "{id}", "whole"},
		{"SELECT id, v, rank() OVER (ORDER BY v) FROM items", "{id}", "window function"},
		{"SELECT id, max(t.v) AS v FROM items JOIN tags t ON item_id = id GROUP BY id", "{id}", "joined"},
		{"TABLE items ORDER BY id LIMIT 5000", "{id}", "ranks its rows"},
		{"TABLE items ORDER BY v, id", "{id}", "ORDER BY"},
		{"SELECT id, v FROM items WHERE id < 100", "{id}", "few rows"},
	} {
		env := withSmallRanges(fixture.NewEnv(test.query, fmt.Sprintf(`warmup: {key: "p:%s", value: v, ttl: 1h}`, test.key)))
		estimate, err := warmup.Kind{}.EstimateRun(t.Context(), env)
		require.NoError(t, err, test.query)
		assert.Contains(t, estimate.ReadPath, test.expectedPath, test.query)
	}
}

func TestARangeIsSettledByItsVersions(t *testing.T) {
	t.Parallel()
	for _, query := range []string{allItemsQuery, groupedItemsQuery, "SELECT id, lower(b.v) AS v FROM items a JOIN items b USING (id)"} {
		r := newRangeFixture(t)
		outcome := r.runWithHeldBatch(warmup.Kind{}.Run, withSmallRanges(r.proxied.NewEnv(query, valueWarmup)), "p:1001", func() {
			r.updateRow(1002, "v2")
			r.DB.MustExec("DELETE FROM items WHERE id = 1003")
			assert.Equal(t, "(none)", r.GetStringValue("p:1500"), "a later range is not loaded yet")
		})
		require.NoError(t, outcome.Err)
		assert.Equal(t, []string{"v2", "(none)"}, []string{r.GetStringValue("p:1002"), r.GetStringValue("p:1003")}, query)
		assert.Equal(t, []int64{1999, 2000, 1, 1}, []int64{outcome.KeyCount, outcome.WrittenCount, outcome.RewrittenCount, outcome.DroppedCount}, query)
	}
}

func TestRowVersionsChangeWithEachTableThatAValueDependsOn(t *testing.T) {
	t.Parallel()
	const insertNote = "INSERT INTO notes VALUES (1002, 'v2')"
	for name, test := range map[string]struct{ query, statement string }{
		"join":       {"SELECT i.id, d.v FROM items i JOIN details d USING (id)", "UPDATE details SET v = 'v2' WHERE id = 1002"},
		"outer join": {"SELECT i.id, coalesce(n.v, i.v) AS v FROM items i LEFT JOIN notes n USING (id)", insertNote},
		"subquery":   {"SELECT id, coalesce((SELECT v FROM notes WHERE id = items.id), v) AS v FROM items", insertNote},
		"function":   {"SELECT id, coalesce(read_note(id), v) AS v FROM items", insertNote},
		"view":       {"SELECT id, v FROM annotated items, (SELECT) notes", insertNote},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRaceFixture(t, buildItemsTableSQL(2000), `CREATE TABLE details AS TABLE items; ALTER TABLE details ADD PRIMARY KEY (id);
				CREATE TABLE notes (id int PRIMARY KEY, v text);
				CREATE FUNCTION read_note(int) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT v FROM notes WHERE id = $1';
				CREATE VIEW annotated AS SELECT id, coalesce(notes.v, items.v) AS v FROM items LEFT JOIN notes USING (id); ANALYZE`)
			outcome := r.runWithHeldBatch(warmup.Kind{}.Run, withSmallRanges(r.proxied.NewEnv(test.query, valueWarmup)), "p:1002", func() {
				r.DB.MustExec(test.statement)
			})
			require.NoError(t, outcome.Err)
			assert.Equal(t, "v2", r.GetStringValue("p:1002"))
			assert.Equal(t, []int64{2000, 1}, []int64{outcome.KeyCount, outcome.RewrittenCount})
		})
	}
}

func TestRowVersionsChangeWithTheTablesStorageAndCatalog(t *testing.T) {
	t.Parallel()
	for name, statements := range map[string][]string{
		// The rewrite gives row 1003, which the same transaction inserted, the position of row 1002.
		"rewrite":         {"UPDATE items SET v = 'v2' WHERE id = 1002", "VACUUM FULL items"},
		"renamed columns": {"ALTER TABLE items RENAME v TO old_v", "ALTER TABLE items RENAME new_v TO v"},
		"renamed label":   {"ALTER TYPE label RENAME VALUE 'v2' TO 'v3'", "ALTER TYPE label RENAME VALUE 'v1' TO 'v2'"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRaceFixture(t, `CREATE TYPE label AS ENUM ('v1', 'v2');
				CREATE TABLE items AS SELECT g AS id, 'v1'::label AS v, 'v2'::label AS new_v FROM generate_series(1, 2000) g; ANALYZE items`)
			outcome := r.runWithHeldBatch(warmup.Kind{}.Run, r.proxied.NewEnv("SELECT id, v FROM items", valueWarmup), "p:1002", func() {
				for _, statement := range statements {
					r.DB.MustExec(statement)
				}
			})
			require.NoError(t, outcome.Err)
			assert.Equal(t, "v2", r.GetStringValue("p:1002"))
		})
	}
}

func TestRowsThatMoveBetweenRangesAreNotLost(t *testing.T) {
	t.Parallel()
	r := newRangeFixture(t)
	r.RequireRun(refresh.Kind{}.Run, r.NewEnv(allItemsQuery, valueRefresh))
	outcome := r.runWithHeldBatch(refresh.Kind{}.Run, withSmallRanges(r.proxied.NewEnv(allItemsQuery, valueRefresh)), "p:1001", func() {
		// The first range loses one row and gains one, so its count stays the same.
		r.DB.MustExec("UPDATE items SET id = -1 WHERE id = 1900; UPDATE items SET id = 3000 WHERE id = 5")
	})
	require.NoError(t, outcome.Err)
	assert.Equal(t, []string{"v1", "v1", "(none)"}, []string{r.GetStringValue("p:-1"), r.GetStringValue("p:3000"), r.GetStringValue("p:1900")})
}

func TestATruncateDuringARunMeetsTheShrinkGuard(t *testing.T) {
	t.Parallel()
	r := newRangeFixture(t)
	r.RequireRun(refresh.Kind{}.Run, r.NewEnv(allItemsQuery, valueRefresh))
	r.DB.MustExec("UPDATE items SET v = 'v2'")
	outcome := r.runWithHeldBatch(refresh.Kind{}.Run, withSmallRanges(r.proxied.NewEnv(allItemsQuery, valueRefresh)), "p:1751", func() {
		r.DB.MustExec("TRUNCATE items")
	})
	require.ErrorContains(t, outcome.Err, "shrink guard")
	assert.Len(t, r.ListMatchingKeys("p:*"), 2000)
}

func TestRowsOfTwoRangesThatGiveOneKeyConflict(t *testing.T) {
	t.Parallel()
	fixture := testenv.NewJobFixture(t, buildItemsTableSQL(2000), "ALTER TABLE items ADD suffix text DEFAULT 'x'",
		"UPDATE items SET suffix = '500x', v = 'other' WHERE id = 1; ANALYZE items")
	_, err := warmup.Kind{}.Run(t.Context(), withSmallRanges(fixture.NewEnv("TABLE items", `warmup: {key: "p:{id}{suffix}", value: v, ttl: 1h}`)))
	require.ErrorAs(t, err, new(*load.ConflictError))
	assert.Equal(t, "(none)", fixture.GetStringValue("p:1500x"))
}

func TestAnInterruptedRunIsResumedOnlyUnderItsToken(t *testing.T) {
	t.Parallel()
	for token, expectedWrittenCount := range map[string]int64{"slot 1": 1001, "slot 2": 1999, "": 1999} {
		r := newRangeFixture(t)
		r.RequireRun(warmup.Kind{}.Run, r.NewEnv(allItemsQuery, valueWarmup))
		env := withSmallRanges(r.proxied.NewEnv(allItemsQuery, valueWarmup))
		env.ResumeToken = "slot 1"
		// A successor's term ends the run before the range from 1001 is written.
		var successor *runner.Env
		outcome := r.runWithHeldBatch(warmup.Kind{}.Run, env, "p:1001", func() { successor = withSmallRanges(r.NewEnv(allItemsQuery, valueWarmup)) })
		require.Error(t, outcome.Err)
		r.Del(t.Context(), "p:7")
		r.DB.MustExec("DELETE FROM items WHERE id = 8")

		successor.ResumeToken = token
		result := r.RequireRun(warmup.Kind{}.Run, successor)
		assert.Equal(t, []int64{1999, 1999, expectedWrittenCount}, []int64{result.RowCount, result.KeyCount, result.WrittenCount}, token)
		assert.Equal(t, []string{"v1", "(none)"}, []string{r.GetStringValue("p:7"), r.GetStringValue("p:8")}, token)
	}
}

func TestARunIsNotResumedAfterAnotherRunHasWrittenItsKeys(t *testing.T) {
	t.Parallel()
	r := newRangeFixture(t)
	interruptRun := func(query, resumeToken, heldKey string) {
		env := withSmallRanges(r.proxied.NewEnv(query, valueWarmup))
		env.ResumeToken = resumeToken
		require.Error(t, r.runWithHeldBatch(warmup.Kind{}.Run, env, heldKey, func() { r.NewEnv(query, valueWarmup) }).Err)
	}
	interruptRun(allItemsQuery, "slot 1", "p:1001")
	interruptRun("SELECT id, upper(v) AS v FROM items", "", "p:501")
	require.Equal(t, "V1", r.GetStringValue("p:7"))

	env := withSmallRanges(r.NewEnv(allItemsQuery, valueWarmup))
	env.ResumeToken = "slot 1"
	r.RequireRun(warmup.Kind{}.Run, env)
	assert.Equal(t, "v1", r.GetStringValue("p:7"))
}

func TestCollectionsBeyondOnePartAreSettledByOneRead(t *testing.T) {
	t.Parallel()
	r := newRaceFixture(t, "CREATE TABLE items AS SELECT g AS id, repeat('x', 10000) AS v FROM generate_series(1, 3000) g")
	const query, settings = "SELECT id % 300 AS bucket, id, v FROM items", `warmup: {key: "p:{bucket}", type: hash, field: id, value: v, ttl: 1h}`
	interceptor, done := r.startBlockedRun(r.proxied.NewEnv(query, settings))
	r.DB.MustExec("UPDATE items SET v = 'v2' WHERE id <= 150; DELETE FROM items WHERE id % 300 = 200")
	interceptor.Release()
	outcome := <-done
	require.NoError(t, outcome.Err)
	assert.Equal(t, []int64{299, 150, 1}, []int64{outcome.KeyCount, outcome.RewrittenCount, outcome.DroppedCount})
	assert.Equal(t, jobs.Check{Checked: 299}, *r.RequireRun(newVerifyFunc(runner.VerifyOptions{}), r.NewEnv(query, settings)).Check)
}

func TestARangeOfEqualValuesIsSplitIntoParts(t *testing.T) {
	t.Parallel()
	fixture := testenv.NewJobFixture(t, `CREATE TABLE items AS SELECT greatest(g - 150000, 0) AS shop, g AS id, nullif(g % 100 = 0, false) AS v
		FROM generate_series(1, 151000) g; CREATE INDEX ON items (shop); ANALYZE items`)
	result := fixture.RequireRun(warmup.Kind{}.Run, fixture.NewEnv("TABLE items", `warmup: {key: "p:{shop}:{id}", value: v, ttl: 1h}`))
	assert.Equal(t, []int64{151000, 1510, 1510}, []int64{result.RowCount, result.KeyCount, result.WrittenCount})
}

func TestASampleFromTheDatabaseFindsMissingKeysAndOrphans(t *testing.T) {
	t.Parallel()
	r := newRangeFixture(t)
	verifySample := func() jobs.Result {
		return r.RequireRun(newVerifyFunc(runner.VerifyOptions{Sample: 50}), withSmallRanges(r.NewEnv(allItemsQuery, valueWarmup)))
	}
	r.RequireRun(warmup.Kind{}.Run, r.NewEnv(allItemsQuery, valueWarmup))
	result := verifySample()
	assert.Equal(t, jobs.Check{Checked: 50}, *result.Check)
	assert.EqualValues(t, 2000, result.KeyCount)

	r.DB.MustExec("UPDATE items SET id = -id WHERE id % 2 = 0")
	faults := verifySample().Check.Faults
	assert.Positive(t, faults[jobs.Missing])
	assert.Positive(t, faults[jobs.Orphaned])
}
