package source

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"strings"
)

// Range is the rows of a query whose Column is above Lower and at most Upper. A bound that is not Valid is
// open. The zero value is all rows.
type Range struct {
	Column       Column
	Lower, Upper sql.Null[string]
	// IsNull selects the rows whose Column is NULL instead, which no other range has.
	IsNull bool
}

// IsLast reports whether no range follows.
func (r Range) IsLast() bool { return !r.IsNull && !r.Upper.Valid }

// Narrow returns the query for the rows of a range.
func (q Query) Narrow(r Range) Query {
	if r.Column.Name == "" {
		return q
	}
	if r.IsNull {
		return q.SelectWhereNull("*", r.Column)
	}
	conditions := []string{r.Column.Ref() + " IS NOT NULL"}
	for i, bound := range []sql.Null[string]{r.Lower, r.Upper} {
		if bound.Valid {
			var placeholder string
			q, placeholder = q.Bind(bound.V)
			conditions = append(conditions, r.Column.Ref()+[]string{" > ", " <= "}[i]+placeholder)
		}
	}
	return q.Select("*", "WHERE "+strings.Join(conditions, " AND "))
}

// ReadNextRange returns the range of about rowCount rows that follows previous. The first one follows the
// range of NULLs. Rows with equal values share a range.
func (db *DB) ReadNextRange(ctx context.Context, query Query, previous Range, rowCount int) (Range, error) {
	next := Range{Column: previous.Column, Lower: previous.Upper}
	query = query.Narrow(next).selectInOrder(next.Column, rowCount-1).Select(next.Column.Text(), "")
	// The planner overrates parallel workers here, whose start costs more than the scan.
	settings := []string{"max_parallel_workers_per_gather = 0"}
	err := db.readWithSettings(ctx, query, settings, func(row []driver.Value) error { return next.Upper.Scan(row[0]) })
	return next, err
}

// selectInOrder selects the value of column that follows the offset lowest ones.
func (q Query) selectInOrder(column Column, offset int) Query {
	return q.Select(column.Ref(), fmt.Sprintf("ORDER BY 1 OFFSET %d LIMIT 1", offset))
}
