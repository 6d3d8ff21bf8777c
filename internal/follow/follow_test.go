package follow_test

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/testenv"
)

func TestEachKindFollowsItsRows(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, itemsTable)
	windowStart := time.Now().Add(30 * time.Minute).UTC()
	f.startFollowing(`
- {name: items, query: &items "SELECT id, price FROM items", follow: true, refresh: {key: "item:{id}", value: price}}
- {name: warm, query: *items, follow: true, event: {start: "` + windowStart.Format(time.RFC3339) + `", duration: 5h},
   warmup: {key: "warm:{id}", value: price, ttl: 1h, backup: {key: "backup:{id}", ttl: 1d}}}
- {name: invalidated, query: *items, follow: {action: delete}, warmup: {key: "invalidated:{id}", value: price, ttl: 1h}}
- {name: ids, query: SELECT id FROM items, follow: true, bloom: {key: ids, format: bitmap, capacity: 1000, error_rate: 0.00001}}
- {name: chosen, query: "SELECT id, (SELECT sum(price) FROM items b WHERE b.id <= a.id) FROM items a",
   follow: {tables: {items: "SELECT id FROM items WHERE id >= {id} UNION SELECT {id}"}}, refresh: {key: "sum:{id}", value: sum}}`)
	require.Equal(t, "1", f.GetStringValue("invalidated:1"), "a followed job loads at the start")

	f.DB.MustExec("UPDATE items SET price = 2 WHERE id = 1; DELETE FROM items WHERE id = 2; UPDATE items SET id = 77 WHERE id = 3")
	for _, prefix := range []string{"item:", "warm:", "backup:"} {
		for id, expected := range map[string]string{"1": "2", "2": missingKey, "3": missingKey, "77": "1"} {
			f.waitForValue(prefix+id, expected)
		}
	}
	f.waitForValue("invalidated:1", missingKey)
	f.waitForValue("sum:10", "9")
	status := f.waitForStatuses("every job has counted its keys", func(status state.FollowStatus) bool { return status.KeyCount > 0 })
	assert.Equal(t, map[string]int64{"start": 1}, status.ReloadCounts)
	assert.Equal(t, []string{missingKey, "1"}, []string{f.GetStringValue("invalidated:77"), f.GetStringValue("invalidated:4")})
	assert.Equal(t, time.Duration(-1), f.TTL(t.Context(), "item:77").Val())
	assert.Greater(t, f.TTL(t.Context(), "warm:77").Val(), 5*time.Hour, "the key outlives the window")
	f.RunCommand("bloom", "check", "ids", "77").RequireExit(0, "present")
	f.RunCommand("verify", "items", "warm", "ids").RequireExit(0)
	assert.Equal(t, readiness.Ready, f.readReadiness().Status, "deleted rows do not count as missing keys")

	metrics := f.readHTTPBody("/metrics")
	for _, series := range []string{`up{job_name="items"} 1`, `changes_total{job_name="items"} 3`, `reloads_total{job_name="items",reason="start"} 1`} {
		assert.Contains(t, metrics, "preheat_follow_"+series)
	}

	// The key list has the key that the follower created, so a run prunes it.
	f.RunCommand("pause", "items").RequireExit(0)
	testenv.WaitUntil(t, "the follower stops", func() bool { return len(f.ListMatchingKeys("preheat:{items/follow/*}:status")) == 0 })
	f.DB.MustExec("DELETE FROM items WHERE id = 77")
	f.RunCommand("resume", "items").RequireExit(0)
	f.waitForValue("item:77", missingKey)
}

func TestLateCacheAsideFillIsCorrected(t *testing.T) {
	t.Parallel()
	f := followItems(t, itemsJob)
	f.DB.MustExec("UPDATE items SET price = 2 WHERE id = 1")
	f.waitForValue("item:1", "2")
	require.NoError(t, f.Set(t.Context(), "item:1", "1", 0).Err())
	f.waitForValue("item:1", "2")
}

func TestFillThatLandsAfterAReloadIsCorrected(t *testing.T) {
	t.Parallel()
	f := followItems(t, `[{name: items, query: "SELECT id, price FROM items ORDER BY id LIMIT 3", follow: true, refresh: {key: "item:{id}", value: price}}]`)
	f.DB.MustExec("UPDATE items SET price = 2 WHERE id = 1")
	f.waitForValue("item:1", "2")
	testenv.WaitUntil(t, "the reload ends", func() bool { return len(f.ListMatchingKeys("preheat:{items/[^f]*}:lease")) == 0 })
	require.NoError(t, f.Set(t.Context(), "item:1", "1", 0).Err())
	f.waitForValue("item:1", "2")
}

func TestTableThatKeepsItsPrimaryKeyAsIdentity(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, `CREATE TABLE items (id int PRIMARY KEY, parent_id int, body text);
ALTER TABLE items ALTER body SET STORAGE EXTERNAL;
INSERT INTO items SELECT id, 1, repeat('x', 9000) FROM generate_series(1, 3) id; CREATE PUBLICATION preheat FOR TABLE items`)
	f.WriteJobs(`
- {name: parents, query: "SELECT parent_id, count(*) FROM items GROUP BY 1", follow: true, refresh: {key: "parent:{parent_id}", value: count}}
- {name: items, query: "SELECT id, parent_id || body AS text FROM items", follow: true, refresh: {key: "item:{id}", value: text}}`)
	f.RunCommand("plan", "--connect").RequireExit(0, "the key is in id", "an UPDATE or DELETE reloads the job", "cheaper: REPLICA IDENTITY FULL")
	f.startDaemon()

	// The stream has neither the old parent nor the unchanged TOAST value.
	f.DB.MustExec("UPDATE items SET parent_id = 2 WHERE id = 1")
	f.waitForValue("parent:1", "2")
	f.waitForValue("parent:2", "1")
	f.waitForValue("item:1", "2"+strings.Repeat("x", 9000))
	f.DB.MustExec("UPDATE items SET id = 9 WHERE id = 2")
	f.waitForValue("item:2", missingKey)
	status := f.waitForStatuses("both changes are counted", func(status state.FollowStatus) bool { return status.ChangeCount == 2 })
	assert.Equal(t, map[string]int64{"start": 1}, status.ReloadCounts)
}

func TestBulkUpdateAndTruncateReloadTheJob(t *testing.T) {
	t.Parallel()
	f := followItems(t, itemsJob)
	f.DB.MustExec("INSERT INTO items SELECT id, 5 FROM generate_series(11, 4000) id")
	f.waitForValue("item:4000", "5")
	status := f.waitForStatuses("the reload ends", func(status state.FollowStatus) bool {
		return status.State == state.Following && status.ReloadCounts["bulk"] > 0
	})
	assert.Equal(t, map[string]int64{"start": 1, "bulk": 1}, status.ReloadCounts)

	// The shrink guard refuses this reload, so the stale keys stay and must not be GO.
	f.DB.MustExec("TRUNCATE items")
	f.waitForState(state.FollowReloading)
	assert.Equal(t, readiness.NotReady, f.readReadiness().Status)
}

func TestDDLThatTheStreamOmitsReloadsTheJob(t *testing.T) {
	t.Parallel()
	const schema = `CREATE TABLE items (id int PRIMARY KEY, price int) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (10); CREATE TABLE middle PARTITION OF items FOR VALUES FROM (10) TO (20);
CREATE TABLE high (id int PRIMARY KEY, price int); INSERT INTO high VALUES (21, 1);
INSERT INTO items SELECT id, 1 FROM generate_series(1, 11) id; CREATE VIEW priced AS SELECT id, price::text FROM items`
	for name, c := range map[string]struct{ statement, key, expected string }{
		"retype":  {"DROP VIEW priced; ALTER TABLE items ALTER price TYPE int USING price + 1; CREATE VIEW priced AS TABLE items", "item:1", "2"},
		"attach":  {"ALTER TABLE items ATTACH PARTITION high FOR VALUES FROM (20) TO (30)", "item:21", "1"},
		"detach":  {"ALTER TABLE items DETACH PARTITION middle", "item:11", missingKey},
		"replace": {"CREATE OR REPLACE VIEW priced AS SELECT id, (price * 3)::text AS price FROM items", "item:1", "3"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFollowFixture(t, schema)
			f.startFollowing(strings.Replace(itemsJob, "FROM items", "FROM priced", 1))
			f.DB.MustExec(c.statement)
			f.waitForValue(c.key, c.expected)
			f.waitForState(state.Following)
			f.DB.MustExec("DELETE FROM items WHERE id IN (2, 21)")
			f.waitForValue("item:2", missingKey)
			f.waitForValue("item:21", missingKey)
		})
	}
}

func TestRunDoesNotOverwriteANewerValue(t *testing.T) {
	t.Parallel()
	const job = `[{name: items, query: "SELECT id, price FROM items", follow: true, warmup: {key: "item:{id}", value: price, ttl: 1h, settle: false}}]`
	f := followItems(t, job)

	// The run has read the old rows, and its batch is delayed until the follower has applied the new ones.
	finishRun := f.startHeldRun(job, "item:10")
	f.DB.MustExec("UPDATE items SET price = 2 WHERE id = 1; DELETE FROM items WHERE id = 2")
	f.waitForValue("item:1", "2")
	f.waitForValue("item:2", missingKey)
	f.daemon.Kill() // so that no recheck hides the outcome
	finishRun().RequireExit(0)
	assert.Equal(t, []string{"2", missingKey}, []string{f.GetStringValue("item:1"), f.GetStringValue("item:2")})
}

func TestRunDoesNotSwapInAnOlderLargeCollection(t *testing.T) {
	t.Parallel()
	const job = `[{name: items, query: "SELECT price, generate_series(id * 1000, id * 1000 + 199) AS code FROM items", follow: true,
  refresh: {key: "codes:{price}", type: list, value: code}}]`
	f := followItems(t, job)
	require.NoError(t, f.Del(t.Context(), "codes:1").Err())
	finishRun := f.startHeldRun(job, "staging:")
	f.DB.MustExec("DELETE FROM items WHERE id = 1")
	testenv.WaitUntil(t, "the follower has written the list", func() bool { return f.LLen(t.Context(), "codes:1").Val() == 1800 })
	f.daemon.Kill()
	renameCalls := f.readCommandStatistics("rename")
	finishRun().RequireExit(0)
	assert.Equal(t, renameCalls, f.readCommandStatistics("rename"), "the run has swapped no staging key in")
}

func TestFormerLeaderDoesNotOverwriteANewerValue(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, itemsTable)
	successor := &followFixture{CLIFixture: f.WithNewFile()}
	proxiedCache, proxy := f.RedisServer.ConnectViaProxy(t)
	f.RedisSettings = proxiedCache.Settings
	f.startFollowing(itemsJob)

	write := proxy.HoldRequest("222222")
	f.DB.MustExec("UPDATE items SET price = 222222 WHERE id = 1")
	testenv.WaitForInterceptor(t, write)
	f.daemon.Signal(syscall.SIGSTOP)
	require.NoError(t, f.Del(t.Context(), f.ListMatchingKeys("preheat:{items/follow/*}:lease")...).Err())
	f.DB.MustExec("UPDATE items SET price = 3 WHERE id = 1")
	successor.WriteJobs(itemsJob)
	successor.StartDaemon()
	f.waitForValue("item:1", "3")

	execCalls := f.readCommandStatistics("exec")
	write.Release()
	testenv.WaitUntil(t, "Redis has received the late batch", func() bool { return f.readCommandStatistics("exec") != execCalls })
	assert.Equal(t, "3", f.GetStringValue("item:1"))
}

func (f *followFixture) readCommandStatistics(command string) string {
	return f.InfoMap(f.T.Context(), "commandstats").Item("Commandstats", "cmdstat_"+command)
}
