package follow_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/state"
)

func TestReloadAfterAGapDeletesOnlyTheApplicationsFillsWithoutARow(t *testing.T) {
	t.Parallel()
	f := followItems(t, `
- {name: items, query: "SELECT id, price FROM items", follow: true, refresh: {key: "item:{id}", value: price}}
- {name: names, query: "SELECT 'n' || id AS name, price FROM items", follow: true, warmup: {key: "name:{name}", value: price, ttl: 1h}}
- {name: top, query: "SELECT id, price FROM items ORDER BY id LIMIT 2", follow: true, warmup: {key: "top:{id}", value: price, ttl: 1h}}
- {name: subset, query: "SELECT id, price FROM items", follow: true, warmup: {key: "subset:{id}", value: price, ttl: 1h}}`)
	otherFile := f.WithNewFile()
	otherFile.WriteJobs(`[{name: other, query: "SELECT 500 AS id, 1 AS price", refresh: {key: "item:{id}", value: price}}]`)
	otherFile.RunCommand("run", "other").RequireExit(0)
	f.pauseJobs()

	// The rows of these fills were inserted and deleted in the gap.
	fills := []string{"item:11", "top:11"}
	neighbours := []string{"item:count", "item:11:reviews", "item:011", "name:lock", "top:5"}
	for id := range 1001 {
		neighbours = append(neighbours, fmt.Sprint("subset:", 100+id))
	}
	pipe := f.Pipeline()
	for _, key := range append(fills, neighbours...) {
		pipe.Set(t.Context(), key, "1", time.Hour)
	}
	pipe.Set(t.Context(), "name:online", "1", 0)
	pipe.Set(t.Context(), "item:13", "1", 0)
	pipe.SAdd(t.Context(), "item:12", "1")
	_, err := pipe.Exec(t.Context())
	require.NoError(t, err)

	f.resumeJobs()
	assert.Zero(t, f.Exists(t.Context(), fills...).Val())
	for _, key := range append(neighbours, "name:online", "item:12", "item:13", "item:500", "item:1") {
		assert.EqualValues(t, 1, f.Exists(t.Context(), key).Val(), key)
	}
	assert.EqualValues(t, 1001, f.waitForState(state.Following).UncheckedKeyCount) // of the last job
}

func TestFollowerKeepsTheKeysOfAnotherJobWithItsTemplate(t *testing.T) {
	t.Parallel()
	f := followItems(t, `[{name: items, query: "SELECT id, price FROM items WHERE id <= 5", follow: true, refresh: {key: "item:{id}", value: price}}]`)
	otherFile := f.WithNewFile()
	otherFile.WriteJobs(`[{name: other, query: "SELECT id, price FROM items WHERE id >= 5", refresh: {key: "item:{id}", value: price}}]`)
	otherFile.RunCommand("run", "other").RequireExit(0)
	f.DB.MustExec("UPDATE items SET price = price WHERE id = 6; DELETE FROM items WHERE id = 5")
	f.waitForStatuses("both keys are handled", func(status state.FollowStatus) bool { return status.KeyCount == 2 })
	assert.Equal(t, []string{missingKey, "1"}, []string{f.GetStringValue("item:5"), f.GetStringValue("item:6")})
}
