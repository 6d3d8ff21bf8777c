package warmup_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/warmup"
)

func TestRowVersionsChangeWithInputsThatThePlanDoesNotName(t *testing.T) {
	t.Parallel()
	const (
		insertNote = "INSERT INTO notes VALUES (1002, 'v2')"
		readNote   = "coalesce((SELECT v FROM notes WHERE id = $1), 'v1')"
	)
	for name, test := range map[string]struct{ schema, query, statement string }{
		"operator": {
			`CREATE FUNCTION read_note(int) RETURNS text STABLE LANGUAGE sql AS $$SELECT ` + readNote + `$$;
			CREATE OPERATOR ### (rightarg = int, function = read_note)`,
			"SELECT id, ### id AS v FROM items", insertNote,
		},
		"cast": {
			`CREATE TYPE note AS (v text); CREATE FUNCTION read_note(int) RETURNS note STABLE LANGUAGE sql AS $$SELECT ROW(` + readNote + `)$$;
			CREATE CAST (int AS note) WITH FUNCTION read_note`,
			"SELECT id, (id::note).v FROM items", insertNote,
		},
		// The planner removes the join, so the subquery's scan has its alias.
		"subquery with the alias of a join": {
			"", "SELECT i.id, coalesce((SELECT v FROM notes WHERE id = i.id), i.v) AS v FROM items i LEFT JOIN notes ON notes.id = -i.id", insertNote,
		},
		"inlined function": {
			"CREATE FUNCTION get_label() RETURNS text LANGUAGE sql RETURN 'v1'",
			"SELECT id, get_label() AS v FROM items", "CREATE OR REPLACE FUNCTION get_label() RETURNS text LANGUAGE sql RETURN 'v2'",
		},
		"view of constants": {
			"CREATE VIEW labels AS SELECT 'v1' AS v",
			"SELECT id, labels.v FROM items, labels", "CREATE OR REPLACE VIEW labels AS SELECT 'v2' AS v",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRaceFixture(t, buildItemsTableSQL(2000), "CREATE TABLE notes (id int PRIMARY KEY, v text); ANALYZE items, notes;"+test.schema)
			outcome := r.runWithHeldBatch(warmup.Kind{}.Run, withSmallRanges(r.proxied.NewEnv(test.query, valueWarmup)), "p:1002", func() {
				r.DB.MustExec(test.statement)
			})
			require.NoError(t, outcome.Err)
			assert.Equal(t, "v2", r.GetStringValue("p:1002"))
		})
	}
}

func TestARunRestartsWhenAMigrationReplacesATableOfItsPlan(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct{ query, migration string }{
		"versions": {allItemsQuery, "ALTER TABLE items RENAME TO products; CREATE VIEW items AS TABLE products"},
		"bounds":   {"TABLE joined", "ALTER TABLE items RENAME TO products"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRaceFixture(t, buildItemsTableSQL(2000), `CREATE TABLE details AS TABLE items; ALTER TABLE details ADD PRIMARY KEY (id);
				CREATE VIEW joined AS SELECT items.id, details.v FROM items JOIN details USING (id); ANALYZE items, details`)
			outcome := r.runWithHeldBatch(warmup.Kind{}.Run, withSmallRanges(r.proxied.NewEnv(test.query, valueWarmup)), "p:1002", func() {
				r.DB.MustExec(test.migration)
			})
			require.ErrorIs(t, outcome.Err, source.ErrSchemaChanged)
			assert.EqualValues(t, 2000, r.RequireRun(warmup.Kind{}.Run, withSmallRanges(r.NewEnv(test.query, valueWarmup))).KeyCount)
		})
	}
}
