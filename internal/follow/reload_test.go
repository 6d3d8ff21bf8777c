package follow_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/testenv"
)

// A negative count would make the daemon's counter of written keys panic.
func TestClaimedKeysDoNotReduceTheWrittenCount(t *testing.T) {
	t.Parallel()
	f := followItems(t, itemsJob)
	finishRun := f.startHeldRun(itemsJob, "item:10")
	f.DB.MustExec("UPDATE items SET price = 2 WHERE id <= 6")
	f.waitForValue("item:6", "2")
	finishRun().RequireExit(0, " 0 written")
}

func TestReloadOfAWarmUpDeletesKeysWithoutARow(t *testing.T) {
	t.Parallel()
	f := followItems(t, `
- {name: unsettled, query: "SELECT id FROM items ORDER BY price, id LIMIT 3", follow: true, warmup: {key: "unsettled:{id}", ttl: 1h, settle: false}}
- {name: emptied, query: "SELECT id FROM items WHERE price = 1 ORDER BY id LIMIT 3", follow: true, warmup: {key: "emptied:{id}", ttl: 1h}}`)
	f.DB.MustExec("UPDATE items SET price = 100 - id")
	f.waitForValue("unsettled:1", missingKey)
	f.waitForValue("emptied:1", missingKey)
}

func TestShrinkGuardDiscountsKeysThatTheFollowerDeleted(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, itemsTable+"; INSERT INTO items SELECT id, 1 FROM generate_series(11, 500) id")
	f.startFollowing(itemsJob)
	f.DB.MustExec("DELETE FROM items WHERE id > 200")
	f.waitForStatuses("the keys are deleted", func(status state.FollowStatus) bool { return status.KeyCount == 300 })
	f.RunCommand("verify", "items").RequireExit(0)

	f.pauseJobs()
	f.DB.MustExec("DELETE FROM items WHERE id > 50")
	f.RunCommand("run", "items").RequireExit(1, "shrink guard", "50 rows, and 200")
	f.DB.MustExec("INSERT INTO items SELECT id, 1 FROM generate_series(51, 150) id")
	f.RunCommand("run", "items").RequireExit(0, "50 pruned")
}

// The follower appends a chunk to the key list for each batch, so a sample of the chunks misses most removals.
func TestJobStaysReadyWhileRowsAreInsertedAndDeleted(t *testing.T) {
	t.Parallel()
	f := followItems(t, itemsJob)
	f.DB.MustExec(`DO $$BEGIN FOR i IN 105..400 LOOP
  INSERT INTO items VALUES (i, 1); DELETE FROM items WHERE id = i - 1; COMMIT; PERFORM pg_sleep(0.005);
END LOOP; DELETE FROM items WHERE id > 10; UPDATE items SET price = 2; END$$`)
	f.waitForValue("item:1", "2")
	f.waitForValue("item:400", missingKey)
	for range 5 {
		assessment := f.readReadiness()
		assert.Equal(t, readiness.Ready, assessment.Status, assessment.Reason)
	}
}

// The daemon keeps its sample of the key list between reports.
func TestDaemonDoesNotCountDeletedRowsAsMissingKeys(t *testing.T) {
	t.Parallel()
	f := followItems(t, itemsJob)
	waitForStatusPage := func(text string) {
		testenv.WaitUntil(t, "the status page has "+text, func() bool { return strings.Contains(f.readHTTPBody("/"), text) })
	}
	waitForStatusPage("the keys of the last good run are in the cache")
	f.DB.MustExec("DELETE FROM items WHERE id > 4")
	f.waitForStatuses("the keys are deleted", func(status state.FollowStatus) bool { return status.KeyCount == 6 })
	require.NoError(t, f.Del(t.Context(), "item:1").Err())
	waitForStatusPage("about 25% of the keys")
}

func TestDDLOutsideThePlanReloadsTheJob(t *testing.T) {
	t.Parallel()
	const schema = `CREATE SCHEMA live; CREATE TABLE live.items AS SELECT 1 AS id, 1 AS price;
CREATE SCHEMA staged; CREATE TABLE staged.items AS SELECT 1 AS id, 5 AS price;
CREATE FUNCTION add_tax(int) RETURNS int LANGUAGE sql AS 'SELECT $1 * 2'; CREATE VIEW taxed AS SELECT id, add_tax(price) AS price FROM live.items`
	for name, c := range map[string]struct{ relation, statement string }{
		"inlined function": {"taxed", "CREATE OR REPLACE FUNCTION add_tax(int) RETURNS int LANGUAGE sql AS 'SELECT $1 * 5'"},
		"schema swap":      {"live.items", "ALTER SCHEMA live RENAME TO retired; ALTER SCHEMA staged RENAME TO live"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFollowFixture(t, schema)
			f.startFollowing(`[{name: items, query: "SELECT id, price FROM ` + c.relation + `", follow: true, refresh: {key: "item:{id}", value: price}}]`)
			f.DB.MustExec(c.statement)
			f.waitForValue("item:1", "5")
		})
	}
}

func TestValueOutsideTheRangeOfTheKeyTypeAffectsNoKey(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, itemsTable+"; CREATE TABLE sales (item_id bigint)")
	f.startFollowing(`[{name: items, query: "SELECT id, (SELECT count(*) FROM sales WHERE item_id = id) FROM items", follow: true,
  refresh: {key: "item:{id}", value: count}}]`)
	f.DB.MustExec("INSERT INTO sales VALUES (1), (5000000000)")
	f.waitForValue("item:1", "1")
	assert.Equal(t, map[string]int64{"start": 1}, f.waitForState(state.Following).ReloadCounts)
}

func TestShrinkGuardDiscountsRowsThatTheFollowerRemovedFromCollections(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, itemsTable+"; INSERT INTO items SELECT id, id % 2 FROM generate_series(11, 500) id")
	f.startFollowing(`
- {name: lists, query: &items "SELECT id, price FROM items ORDER BY id", follow: true, refresh: {key: "list:{price}", type: list, value: id}}
- {name: arrays, query: *items, follow: true, refresh: {key: "array:{price}", type: array}}`)
	f.DB.MustExec("DELETE FROM items WHERE id > 200")
	f.waitForStatuses("the keys are updated", func(status state.FollowStatus) bool { return status.KeyCount == 2 })
	f.RunCommand("verify", "--all").RequireExit(0)

	f.pauseJobs()
	f.DB.MustExec("DELETE FROM items WHERE id > 50")
	for _, jobName := range []string{"lists", "arrays"} {
		f.RunCommand("run", jobName).RequireExit(1, "shrink guard", "50 rows, and 200")
	}
	f.DB.MustExec("INSERT INTO items SELECT id, 1 FROM generate_series(51, 150) id")
	f.RunCommand("run", "--all").RequireExit(0)
}

func TestRepairDeletesTheKeysOfAnEmptyFollowedWarmUp(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, itemsTable)
	f.WriteJobs(`[{name: items, query: "SELECT id, price FROM items", follow: true, warmup: {key: "item:{id}", value: price, ttl: 1h}}]`)
	f.RunCommand("run", "items").RequireExit(0)
	f.DB.MustExec("DELETE FROM items")
	f.RunCommand("verify", "items", "--repair").RequireExit(1, "no daemon follows")
	assert.Empty(t, f.ListMatchingKeys("item:*"))
}
