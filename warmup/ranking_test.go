package warmup_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSlowRankingIsSettledWithoutItsLimit(t *testing.T) {
	t.Parallel()
	r := newRaceFixture(t, buildItemsTableSQL(5000), `CREATE TABLE ranks AS SELECT id, id AS rank, v AS label FROM items;
		INSERT INTO ranks VALUES (6, 9003, 'outside the top N'); CREATE INDEX ON ranks (id); ANALYZE`)
	const query = "SELECT id, label FROM ranks WHERE (SELECT pg_sleep(0.1)) IS NOT NULL ORDER BY rank LIMIT 6"
	interceptor, done := r.startBlockedRun(r.proxied.NewEnv(query, `warmup: {key: "p:{id}", value: label, ttl: 1h}`))
	r.DB.MustExec(`UPDATE ranks SET label = 'changed' WHERE id = 1; DELETE FROM ranks WHERE id = 2;
		INSERT INTO ranks VALUES (3, 9000, 'low rank'); UPDATE ranks SET rank = 9001 WHERE id = 4;
		UPDATE ranks SET rank = 9002, label = 'changed' WHERE id = 5; DELETE FROM ranks WHERE id = 6 AND rank = 6`)
	interceptor.Release()
	require.NoError(t, (<-done).Err)
	// Only a look-up without the LIMIT keeps p:4. It finds a row for p:6 too, whose value the query has never returned.
	for key, expected := range map[string]string{
		"p:1": "changed", "p:2": "(none)", "p:3": "v1", "p:4": "v1", "p:5": "(none)", "p:6": "(none)", "p:7": "(none)",
	} {
		assert.Equal(t, expected, r.GetStringValue(key), key)
	}
}
