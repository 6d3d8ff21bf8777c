package mapping_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/follow/mapping"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

const schema = `
CREATE TABLE artist (id int PRIMARY KEY, name text, code varchar(8));
CREATE TABLE album (id bigint PRIMARY KEY, artist_id int, title text, slug text GENERATED ALWAYS AS (lower(title)) STORED);
CREATE TABLE track (id int PRIMARY KEY, album_id int, seconds int);
CREATE TABLE play (track_id int, day date) PARTITION BY RANGE (day);
CREATE TABLE play_old PARTITION OF play FOR VALUES FROM (MINVALUE) TO ('2020-01-01');
CREATE TABLE play_new PARTITION OF play DEFAULT;
CREATE TABLE stock (store_id int, album_id int, count int, PRIMARY KEY (store_id, album_id));
CREATE TABLE "Odd ""Name" ("Key (AND) = 1" int PRIMARY KEY);
CREATE UNLOGGED TABLE scratch (id int);
CREATE MATERIALIZED VIEW totals AS SELECT 1 AS id;
CREATE VIEW album_view AS SELECT a.id, a.title, r.name FROM album a JOIN artist r ON r.id = a.artist_id;
CREATE FUNCTION count_tracks(bigint) RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM track WHERE album_id = $1); END';
CREATE FUNCTION wrap_count(bigint) RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN count_tracks($1); END';
CREATE FUNCTION shout(text) RETURNS text LANGUAGE plpgsql AS 'BEGIN RETURN upper($1); END';
CREATE FUNCTION count_dynamic() RETURNS bigint LANGUAGE plpgsql AS $$DECLARE n bigint; BEGIN EXECUTE 'SELECT count(*) FROM tr' || 'ack' INTO n; RETURN n; END$$;
CREATE FUNCTION add_tracks(bigint, bigint) RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN $1 + count_tracks($2); END';
CREATE OPERATOR ### (LEFTARG = bigint, RIGHTARG = bigint, FUNCTION = add_tracks);
CREATE AGGREGATE sum_tracks(bigint) (SFUNC = add_tracks, STYPE = bigint, INITCOND = 0);
CREATE FUNCTION count_folded() RETURNS bigint IMMUTABLE LANGUAGE sql AS 'SELECT count(*) FROM track';
CREATE FUNCTION count_all() RETURNS bigint STABLE LANGUAGE sql AS 'SELECT count(*) FROM track';
CREATE FUNCTION list_albums() RETURNS SETOF album STABLE LANGUAGE sql AS 'SELECT * FROM album';
CREATE TABLE price (cents numeric(8, 2), wide_cents numeric(12, 2), amount numeric);
INSERT INTO album VALUES (1, 1, 'a')`

func analyzeQuery(t *testing.T, db *source.DB, query, follow string, keyNames ...string) (*mapping.Mapping, error) {
	job := testenv.ParseJob(t, query, "refresh: {key: k}, follow: "+follow)
	columns, err := db.Describe(t.Context(), source.NewJobQuery(job))
	require.NoError(t, err)
	var keyColumns source.Columns
	for _, name := range keyNames {
		column, err := columns.Find(name)
		require.NoError(t, err)
		keyColumns = append(keyColumns, column)
	}
	return mapping.AnalyzeQuery(t.Context(), db, job, keyColumns, "preheat")
}

func formatPaths(jobMapping *mapping.Mapping) string {
	var texts []string
	for _, path := range jobMapping.Paths {
		texts = append(texts, fmt.Sprintf("%s:%s(%s)", path.Table.Name, path.Kind, strings.Join(path.Columns, ",")))
	}
	return strings.Join(texts, " ")
}

func TestPathsFollowFromThePlan(t *testing.T) {
	t.Parallel()
	db := source.Open(jobs.Postgres{URL: testenv.CreateDatabase(t, schema).URL})
	defer db.Close()
	for _, c := range []struct{ key, query, expected string }{
		{"id", "SELECT * FROM artist", "artist:direct(id)"},
		{"code", "SELECT * FROM artist WHERE name <> ') AND (id = 1'", "artist:direct(code)"},
		{"id", "SELECT id::text FROM artist", "artist:direct(id)"},
		{"id", `SELECT "Key (AND) = 1" AS id FROM "Odd ""Name"`, `Odd "Name:direct(Key (AND) = 1)`},
		{"id", "SELECT * FROM album_view", "album:direct(id) artist:lookup(id)"},
		{"id", "SELECT a.id, n FROM album a LEFT JOIN (SELECT album_id, count(*) n FROM track GROUP BY 1) t ON album_id = a.id", "album:direct(id) track:direct(album_id)"},
		{"id", "SELECT id, (SELECT count(*) FROM track WHERE album_id = a.id) FROM album a", "album:direct(id) track:direct(album_id)"},
		{"id", "SELECT id FROM album a WHERE NOT EXISTS (SELECT FROM track WHERE album_id = a.id)", "album:direct(id) track:direct(album_id)"},
		{"id", "SELECT r.id, sum(seconds) FROM artist r JOIN album a ON artist_id = r.id LEFT JOIN track ON album_id = a.id GROUP BY 1",
			"album:direct(artist_id) artist:direct(id) track:lookup(album_id)"},
		{"id", "SELECT a.id, t.* FROM album a, LATERAL (SELECT seconds FROM track WHERE album_id = a.id ORDER BY 1 LIMIT 3) t", "album:direct(id) track:direct(album_id)"},
		{"id", "SELECT a.id, b.title FROM album a JOIN album b USING (artist_id)", "album:direct(id) album:lookup(artist_id)"},
		{"id", "SELECT album_id AS id, count(*) FROM track t JOIN play p ON p.track_id = t.id GROUP BY 1",
			"play_new:lookup(track_id) play_old:lookup(track_id) track:direct(album_id)"},
		{"day", "SELECT day, sum(seconds) FROM play p JOIN track t ON p.track_id = t.id GROUP BY 1", "play_new:direct(day) play_old:direct(day) track:lookup(id)"},
		{"id", "SELECT id FROM artist UNION ALL SELECT id FROM track", "artist:direct(id) track:direct(id)"},
		{"album_id", "SELECT album_id, rank() OVER (PARTITION BY album_id ORDER BY seconds) FROM track", "track:direct(album_id)"},
		{"store_id album_id", "SELECT s.*, title FROM stock s JOIN album a ON a.id = album_id", "album:lookup(id) stock:direct(store_id,album_id)"},
		{"id", "SELECT id, shout(name) FROM artist", "artist:direct(id)"},

		{"id", "SELECT id FROM track ORDER BY seconds LIMIT 10", "track:reload()"},
		{"id", "SELECT id, rank() OVER (ORDER BY seconds) FROM track", "track:reload()"},
		{"id", "WITH c AS (SELECT * FROM track) SELECT a.id FROM c a JOIN c b ON a.seconds = b.id", "track:reload()"},
		{"id", "SELECT id, (SELECT max(seconds) FROM track) FROM artist", "artist:direct(id) track:reload()"},
		{"id", "SELECT a.id FROM album a JOIN (SELECT id FROM artist ORDER BY name LIMIT 3) r ON r.id = artist_id", "album:direct(id) artist:reload()"},
		{"id", "SELECT a.id FROM album a JOIN (SELECT DISTINCT ON (name) id FROM artist ORDER BY name) r ON r.id = artist_id", "album:direct(id) artist:reload()"},
		{"id", "SELECT a.id FROM album a JOIN artist r ON r.id = artist_id OR r.name = title", "album:direct(id) artist:reload()"},
		{"id", "SELECT a.id FROM album a JOIN artist r ON r.id < artist_id", "album:direct(id) artist:reload()"},
		{"id", "SELECT id FROM album WHERE artist_id NOT IN (SELECT id FROM artist)", "album:direct(id) artist:reload()"},
		{"id", "SELECT u.id, name FROM (SELECT album_id AS id, count AS artist_id FROM stock UNION ALL SELECT id, seconds FROM track) u LEFT JOIN artist r ON r.id = u.artist_id",
			"artist:reload() stock:direct(album_id) track:direct(id)"},
		{"id", "SELECT lower(name) AS id FROM artist", "artist:reload()"},
		{"slug", "SELECT slug FROM album", "album:reload()"},
		{"id", "SELECT id, wrap_count(id) FROM album", "album:direct(id) track:reload()"},
		{"id", "SELECT id, count_dynamic() FROM album", "album:reload() track:reload()"},
		{"id", "SELECT id, 1 ### id FROM album", "album:direct(id) track:reload()"},
		{"id", "SELECT artist_id AS id, sum_tracks(id) FROM album GROUP BY 1", "album:direct(artist_id) track:reload()"},
		{"id", "SELECT id, count_all() FROM album", "album:direct(id) track:reload()"},
		{"id", "SELECT id, COUNT_FOLDED () FROM album", "album:direct(id) track:reload()"},
		{"id", "SELECT id FROM list_albums()", "album:direct(id)"},
		{"amount", "SELECT amount FROM price", "price:direct(amount)"},
		{"cents", "SELECT a.cents FROM price a JOIN price b ON b.wide_cents = a.cents", "price:direct(cents) price:direct(wide_cents)"},
		{"cents", "SELECT a.cents FROM price a JOIN price b ON b.amount = a.cents", "price:reload()"},
		// stock has no row for some keys, so it cannot list the keys of an album.
		{"store_id id", "SELECT r.id AS store_id, a.id, count FROM artist r CROSS JOIN album a LEFT JOIN stock s ON (store_id, album_id) = (r.id, a.id)",
			"album:reload() artist:reload() stock:direct(store_id,album_id)"},
		{"", "SELECT count(*) FROM artist", "artist:reload()"},
	} {
		jobMapping, err := analyzeQuery(t, db, c.query, "true", strings.Fields(c.key)...)
		if assert.NoError(t, err, c.query) {
			assert.Equal(t, c.expected, formatPaths(jobMapping), c.query)
		}
	}

	jobMapping, err := analyzeQuery(t, db, "SELECT id, wrap_count(id) FROM album", `{tables: {track: "SELECT {album_id}", play: reload}}`, "id")
	require.NoError(t, err)
	assert.Equal(t, "album:direct(id) play_new:reload() play_old:reload() track:lookup(album_id)", formatPaths(jobMapping))

	for _, c := range []struct{ query, follow, expectedError string }{
		{"SELECT id FROM scratch", "true", "public.scratch, and PostgreSQL's log has no changes"},
		{"SELECT id FROM totals", "true", "public.totals, and PostgreSQL's log has no changes"},
		{"SELECT oid::int AS id FROM pg_class", "true", "pg_catalog.pg_class, whose changes are not in"},
		{"SELECT id FROM album", `{tables: {missing: reload}}`, "follow.tables: missing: the table does not exist"},
		{"SELECT id FROM album", `{tables: {album_view: reload}}`, "it is a view"},
		{"SELECT id FROM album", `{tables: {track: "SELECT {album}"}}`, `the table has no column "album"`},
		{"SELECT id FROM album", `{tables: {track: "SELECT '{id}'"}}`, "{id} is in quotes"},
		{"SELECT id FROM album", `{tables: {track: "SELECT 1 a, {id} b"}}`, `the query has no column "id"`},
	} {
		_, err := analyzeQuery(t, db, c.query, c.follow, "id")
		assert.ErrorContains(t, err, c.expectedError, c.query)
	}
}

func TestQueryThatReadsTheClockIsRecognized(t *testing.T) {
	t.Parallel()
	database := testenv.CreateDatabase(t, `CREATE TABLE sale (id int, day date); CREATE VIEW open_sale AS SELECT * FROM sale WHERE day = CURRENT_DATE;
CREATE FUNCTION is_past(date) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN $1 < now(); END'`)
	db := source.Open(jobs.Postgres{URL: database.URL})
	defer db.Close()
	for query, expected := range map[string]bool{
		"SELECT id AS now FROM sale": false, "SELECT id FROM sale WHERE day < NOW()": true, "SELECT id FROM open_sale": true, "SELECT is_past(day) FROM sale": true,
	} {
		jobMapping, err := analyzeQuery(t, db, query, "true")
		require.NoError(t, err)
		require.Equal(t, expected, jobMapping.ReadsClock, query)
	}
}
