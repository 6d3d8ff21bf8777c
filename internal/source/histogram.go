package source

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"slices"
)

// histogramQuery takes a schema, a table and a quoted column name.
const histogramQuery = `SELECT unnest(histogram_bounds::text::text[]) FROM pg_catalog.pg_stats
WHERE schemaname = $1 AND tablename = $2 AND quote_ident(attname) = $3 AND NOT inherited`

// SplitByHistogram returns up to maxRangeCount ranges that have every row of plan's query in which column is not NULL.
// columns are all of the query's. The bounds are from the planner's statistics, so no row is read, and a range may have
// any number of rows. There is one range if column is computed or has no statistics.
func (db *DB) SplitByHistogram(ctx context.Context, plan Plan, columns Columns, column Column, maxRangeCount int) ([]Range, error) {
	var bounds []string
	if scan, name, isFound := plan.findTableColumn(slices.Index(columns, column)); isFound {
		err := db.Read(ctx, Query{SQL: histogramQuery, Args: []string{scan.Schema, scan.Table, name}}, func(row []driver.Value) error {
			bounds = append(bounds, row[0].(string))
			return nil
		})
		if err != nil && !errors.Is(err, ErrPermissionDenied) {
			return nil, err
		}
	}
	ranges := []Range{{Column: column}}
	bucketCount := len(bounds) - 1
	rangeCount := min(bucketCount, maxRangeCount)
	for i := 1; i < rangeCount; i++ {
		bound := sql.Null[string]{V: bounds[i*bucketCount/rangeCount], Valid: true}
		ranges[i-1].Upper = bound
		ranges = append(ranges, Range{Column: column, Lower: bound})
	}
	return ranges, nil
}
