package follow_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/state"
)

const limitedJob = `[{name: top, query: "SELECT id, price FROM items ORDER BY id LIMIT $1", params: {size: 2}, follow: true, warmup: {key: "top:{id}", value: price, ttl: 1h}}]`

func TestChangeDeletesTheFillOfARowOutsideTheLimit(t *testing.T) {
	t.Parallel()
	f := followItems(t, limitedJob)
	f.Set(t.Context(), "top:5", "1", time.Hour)
	f.Set(t.Context(), "top:6", "1", time.Hour)
	f.SAdd(t.Context(), "top:7", "1")

	f.DB.MustExec("UPDATE items SET price = 2 WHERE id IN (1, 5, 7)")
	f.waitForValue("top:5", missingKey)
	f.waitForValue("top:1", "2")
	assert.EqualValues(t, 2, f.Exists(t.Context(), "top:6", "top:7").Val())

	f.Set(t.Context(), "top:5", "1", time.Hour) // a late fill
	f.waitForValue("top:5", missingKey)
}

func TestReloadAfterAGapDeletesOnlyStaleFillsOutsideTheLimit(t *testing.T) {
	t.Parallel()
	f := followItems(t, limitedJob)
	f.pauseJobs()
	f.Set(t.Context(), "top:5", "1", time.Hour)
	f.Set(t.Context(), "top:6", "1", time.Hour)
	f.DB.MustExec("UPDATE items SET price = 2 WHERE id = 5")

	f.resumeJobs()
	assert.Equal(t, []string{missingKey, "1"}, []string{f.GetStringValue("top:5"), f.GetStringValue("top:6")})
}

func (f *followFixture) waitForUncheckedKeys(expectedCount int64) state.FollowStatus {
	f.T.Helper()
	return f.waitForStatuses(fmt.Sprint(expectedCount, " keys are unchecked"), func(status state.FollowStatus) bool {
		return status.State == state.Following && status.UncheckedKeyCount == expectedCount
	})
}

func TestFillThatMustNotBeDeletedPreventsGo(t *testing.T) {
	t.Parallel()
	f := followItems(t, `[{name: items, query: "SELECT 'n' || id AS name, price FROM items", follow: {ignore_keys: "user:lock{n}"}, refresh: {key: "user:{name}"}}]`)
	f.pauseJobs()
	const row = `{"name": "n11", "price": 1}`
	neighbours := map[string]string{"user:count": "10", "user:n1:cart": row, "user:lock7": row}
	require.NoError(t, f.MSet(t.Context(), neighbours).Err())
	f.Set(t.Context(), "user:n11", row, 0)

	f.resumeJobs()
	assert.Equal(t, []string{"user:n11"}, f.waitForUncheckedKeys(1).UncheckedKeys)
	assert.Contains(t, f.RunCommand("verify", "items").RequireExit(1).Stdout, "UNCHECKED")
	assert.Contains(t, f.RunCommand("status").Stdout, `"user:n11"`)
	assert.Equal(t, readiness.Unchecked, f.readReadiness().Status)
	assert.NotContains(t, f.readHTTPBody("/jobs/items"), "user:n11")

	f.RunCommand("invalidate", "user:n11").RequireExit(0)
	f.waitForUncheckedKeys(0)
	f.RunCommand("verify", "items").RequireExit(0)
	assert.EqualValues(t, len(neighbours), f.Exists(t.Context(), slices.Collect(maps.Keys(neighbours))...).Val())
}

func TestFillOutsideARankingInASubqueryIsUncheckedWhileItExists(t *testing.T) {
	t.Parallel()
	f := newFollowFixture(t, itemsTable)
	f.Set(t.Context(), "top:5", "1", time.Hour)
	f.startFollowing(`[{name: top, query: "SELECT * FROM (SELECT id, price FROM items ORDER BY id LIMIT 2) q", follow: true, warmup: {key: "top:{id}", value: price, ttl: 1h}}]`)
	f.waitForUncheckedKeys(1)
	f.Expire(t.Context(), "top:5", 2*time.Hour) // a sliding expiry
	f.Set(t.Context(), "top:6", "1", time.Hour)
	f.waitForUncheckedKeys(2)
	f.Del(t.Context(), "top:5", "top:6")
	f.waitForUncheckedKeys(0)
}

func TestPreloadedKeyIsUncheckedAfterAGapUntilItIsPreloadedAgain(t *testing.T) {
	t.Parallel()
	f := followItems(t, `[{name: items, query: "SELECT id, price FROM items WHERE id = $1", params: {id: 1}, follow: true, warmup: {key: "item:{id}", value: price, ttl: 1h, jitter: 0%}}]`)
	f.RunCommand("run", "items", "--param", "id=5", "--wait").RequireExit(0)
	f.pauseJobs()
	f.resumeJobs()
	f.waitForUncheckedKeys(1)
	f.RunCommand("run", "items", "--param", "id=5", "--wait").RequireExit(0)
	f.waitForUncheckedKeys(0)
}

func TestKeyThatTheApplicationCreatedIsListedAtItsFirstChange(t *testing.T) {
	t.Parallel()
	f := followItems(t, itemsJob)
	f.Set(t.Context(), "item:11", "1", 0)
	f.DB.MustExec("INSERT INTO items VALUES (11, 2)")
	f.waitForValue("item:11", "2")
	f.pauseJobs()
	f.DB.MustExec("DELETE FROM items WHERE id = 11")

	f.resumeJobs()
	assert.Equal(t, missingKey, f.GetStringValue("item:11"))
}

func TestGapUnderAnEventsParamsLeavesNoStaleKey(t *testing.T) {
	t.Parallel()
	f := followItems(t, `[{name: items, query: "SELECT id, price FROM items WHERE id >= $1", params: {first: 1}, follow: true, refresh: {key: "item:{id}", value: price}}]`)
	f.RunCommand("schedule", "add", "items", "--name", "sale", "--start", time.Now().Add(time.Hour).Format(time.RFC3339),
		"--duration", "1h", "--lead", "2h", "--param", "first=8").RequireExit(0)
	f.pauseJobs()
	f.DB.MustExec("DELETE FROM items WHERE id IN (1, 8); UPDATE items SET price = 2 WHERE id IN (2, 9)")

	f.resumeJobs()
	for key, expected := range map[string]string{"item:1": missingKey, "item:2": missingKey, "item:3": "1", "item:8": missingKey, "item:9": "2"} {
		assert.Equal(t, expected, f.GetStringValue(key), key)
	}
}

func TestChangeDeletesAFillIfTheLimitIsNotTheLastParam(t *testing.T) {
	t.Parallel()
	f := followItems(t, `[{name: top, query: "SELECT id, price FROM items WHERE id >= $2 ORDER BY id LIMIT $1", params: {size: 2, first: 3},
  follow: true, warmup: {key: "top:{id}", value: price, ttl: 1h}}]`)
	f.Set(t.Context(), "top:7", "1", time.Hour)
	f.DB.MustExec("UPDATE items SET price = 2 WHERE id = 7")
	f.waitForValue("top:7", missingKey)
}

func TestStalePreloadedKeyOutsideTheLimitIsDeleted(t *testing.T) {
	t.Parallel()
	f := followItems(t, limitedJob)
	f.RunCommand("run", "top", "--param", "size=10").RequireExit(0)
	f.DB.MustExec("UPDATE items SET price = 2 WHERE id = 5")
	f.waitForValue("top:5", missingKey)

	f.pauseJobs()
	f.DB.MustExec("UPDATE items SET price = 2 WHERE id = 6; DELETE FROM items WHERE id = 7")
	f.resumeJobs()
	assert.Equal(t, []string{"top:7"}, f.waitForUncheckedKeys(1).UncheckedKeys)
	assert.Equal(t, []string{missingKey, "1"}, []string{f.GetStringValue("top:6"), f.GetStringValue("top:8")})
}

func TestDeletedRowOfAnEventsRankingLosesItsKey(t *testing.T) {
	t.Parallel()
	f := followItems(t, limitedJob)
	f.RunCommand("schedule", "add", "top", "--name", "sale", "--start", time.Now().Add(time.Hour).Format(time.RFC3339),
		"--duration", "1h", "--lead", "2h", "--param", "size=8").RequireExit(0)
	f.waitForValue("top:8", "1")
	f.DB.MustExec("DELETE FROM items WHERE id = 5; UPDATE items SET price = 2 WHERE id = 6")
	f.waitForValue("top:5", missingKey)
	f.waitForValue("top:6", "2")
}

func TestChangeKeepsAnIgnoredKeyThatTheJobDidNotWrite(t *testing.T) {
	t.Parallel()
	f := followItems(t, `[{name: items, query: "SELECT id, price FROM items WHERE price > 0", follow: {ignore_keys: ["item:1", "item:11"]},
  refresh: {key: "item:{id}", value: price}}]`)
	f.Set(t.Context(), "item:11", "another application's", 0)
	f.DB.MustExec("INSERT INTO items VALUES (11, 0); DELETE FROM items WHERE id = 1")
	f.waitForValue("item:1", missingKey)
	assert.Equal(t, "another application's", f.GetStringValue("item:11"))
}
