package bloomrebuild

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/filter"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

// scanItems returns the items that a full scan sends, sorted.
func scanItems(t *testing.T, s *session, knownRanges []segment) (items []string, counts scanCounts) {
	request := s.buildFullScan()
	request.knownRanges = knownRanges
	counts, err := s.scanItems(t.Context(), request, func(_ context.Context, b *itemBatch) error {
		items = b.appendTo(items)
		return nil
	})
	require.NoError(t, err)
	slices.Sort(items)
	return items, counts
}

func TestRangesGiveTheSameItemsAsTheQuery(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	for name, test := range map[string]struct{ id, template, expectedItem string }{
		"integer":      {"g - 100", "p:{id}:x", "'p:' || id || ':x'"},
		"uuid":         {"md5(g::text)::uuid", "{id}", "id::text"},
		"text":         {`CASE g WHEN 1 THEN '' WHEN 5000 THEN E'é5\n' ELSE 'é' || g END`, "{id}", "id"},
		"duplicates":   {"CASE WHEN g BETWEEN 3000 AND 11500 THEN 3000 ELSE g END", "{id}", "id::text"},
		"short ties":   {"g / 7", "{id}", "id::text"},
		"text ties":    {"'a,\"' || g / 7", "{id}", "id"},
		"date":         {"date '2000-01-01' + g", "{id}", "id::text"},
		"many columns": {"g / 3", "{id}:{g}", "id || ':' || g"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := testenv.CreateDatabase(t, fmt.Sprintf(`CREATE TABLE t AS SELECT %s AS id, g FROM generate_series(1, 12000) g;
				INSERT INTO t VALUES (NULL), (NULL); CREATE INDEX ON t (id)`, test.id), "VACUUM ANALYZE t")
			job := testenv.ParseJob(t, "SELECT * FROM t", fmt.Sprintf("bloom: {key: bf, format: bitmap, item: %q}", test.template))
			s, err := openSession(t.Context(), testenv.NewEnv(t, db.URL, server.Client, job))
			require.NoError(t, err)
			defer s.close()
			var expected []string
			require.NoError(t, db.Select(&expected, "SELECT "+test.expectedItem+" FROM t WHERE id IS NOT NULL"))
			slices.Sort(expected)

			segments, err := s.planSegments(t.Context())
			require.NoError(t, err)
			require.Greater(t, len(segments), 3)
			// A column without statistics has one segment besides that of the NULLs.
			for _, s.segments = range [][]segment{segments, {segments[0], {Range: source.Range{Column: segments[0].Column}}}} {
				actual, counts := scanItems(t, s, nil)
				require.True(t, slices.Equal(expected, actual), "%d items, expected %d", len(actual), len(expected))
				require.Greater(t, len(counts.ranges), 3)
				require.Equal(t, []int64{12000, 2}, []int64{counts.itemCount, counts.nullCount})
			}
		})
	}
}

func newRangeFixture(t *testing.T) *bloomFixture {
	s := newBitmapFixture(t)
	s.insertProducts(1001, 10_500)
	s.db.MustExec("VACUUM ANALYZE products")
	return s
}

func TestSecondScanSendsOnlyChangedRanges(t *testing.T) {
	fixture := newRangeFixture(t)
	s, err := openSession(t.Context(), fixture.newEnv())
	require.NoError(t, err)
	defer s.close()
	_, first := scanItems(t, s, nil)
	fixture.db.MustExec("UPDATE products SET id = 700 WHERE id = 7") // the row count of its range stays the same
	items, second := scanItems(t, s, first.ranges)
	require.Contains(t, items, "700")
	require.LessOrEqual(t, len(items), rowsPerRange)
	require.Equal(t, first.itemCount, second.itemCount)
}

func TestRowsThatMoveDuringTheScanAreReadOnce(t *testing.T) {
	fixture := newRangeFixture(t)
	s, err := openSession(t.Context(), fixture.newEnv())
	require.NoError(t, err)
	defer s.close()
	// These rows are missing from the statistics, and are more than the scan buffers.
	fixture.insertProducts(10_501, 40_000)
	var expected, actual []string
	require.NoError(t, fixture.db.Select(&expected, "SELECT id::text FROM products"))
	_, err = s.scanItems(t.Context(), s.buildFullScan(), func(_ context.Context, b *itemBatch) (err error) {
		if actual == nil { // the last rows take the positions of the first
			for _, statement := range []string{"UPDATE products SET id = id WHERE id < 9000", "VACUUM products", "UPDATE products SET id = id WHERE id > 35000"} {
				if _, err := fixture.db.Exec(statement); err != nil {
					return err
				}
			}
		}
		actual = b.appendTo(actual)
		return nil
	})
	require.NoError(t, err)
	slices.Sort(expected)
	slices.Sort(actual)
	require.True(t, slices.Equal(expected, actual), "%d items, expected %d", len(actual), len(expected))
}

func TestCatchUpFindsIDsInRangesThatWereRead(t *testing.T) {
	s := newRangeFixture(t)
	run, swap := s.startRunUntilSwap()
	s.db.MustExec("UPDATE products SET id = -1 WHERE id = 9000; INSERT INTO products (id) VALUES (700)")
	swap()
	require.NoError(t, <-run.done)
	s.requireAnswer(filter.Present, append(listIDs(1001, 10_500), "-1", "700")...)
}

func TestRangesAreReadOnOneConnectionIfASecondIsRefused(t *testing.T) {
	t.Parallel()
	s := newFixture(t, testenv.StartRedis(t), jobs.Bitmap)
	s.insertProducts(501, 10_000)
	s.db.MustExec("ANALYZE products; ALTER ROLE reads_" + s.db.Name + " CONNECTION LIMIT 1")
	require.EqualValues(t, 10_000, s.mustRun().RowCount)
}
