package source

import (
	"cmp"
	"context"
	"database/sql/driver"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/lib/pq"

	"github.com/preheat/preheat/jobs"
)

// Query is one statement and its parameters.
type Query struct {
	SQL  string
	Args []string
	// origin is the query that Select or Bind was first called on, or nil.
	origin *Query
	// allowsRowSecurity lets row-level security policies filter the rows.
	allowsRowSecurity bool
	// dependsOnPlan is set if SQL names a table or a system column that was taken from a plan, which a migration can remove.
	dependsOnPlan bool
}

// NewJobQuery returns a job's query with its params.
func NewJobQuery(job *jobs.Job) Query {
	query := Query{SQL: job.Query, allowsRowSecurity: job.RowSecurity}
	for _, param := range job.Params {
		query.Args = append(query.Args, param.Value)
	}
	return query
}

// Select returns `SELECT list FROM (query) q tail`. The query's order is kept.
func (q Query) Select(list, tail string) Query {
	q.origin = q.getOrigin()
	// The line breaks end a comment on the query's last line.
	q.SQL = "SELECT " + list + " FROM (\n" + q.SQL + "\n) q " + tail
	return q
}

func (q Query) getOrigin() *Query { return cmp.Or(q.origin, &q) }

// Bind returns the query with one more parameter, and that parameter's placeholder.
func (q Query) Bind(value string) (Query, string) {
	q.origin = q.getOrigin()
	q.Args = append(slices.Clip(q.Args), value)
	return q, fmt.Sprintf("$%d", len(q.Args))
}

// SelectFirst is Select for the first rowCount rows.
func (q Query) SelectFirst(list string, rowCount int64) Query {
	return q.Select(list, fmt.Sprint("LIMIT ", rowCount))
}

// SelectAfter is Select for the rows after the first rowCount.
func (q Query) SelectAfter(list string, rowCount int64) Query {
	return q.Select(list, fmt.Sprint("OFFSET ", rowCount))
}

// SelectSample is Select for rowCount random rows.
func (q Query) SelectSample(list string, rowCount int) Query {
	return q.Select(list, fmt.Sprint("ORDER BY random() LIMIT ", rowCount))
}

// SelectWhereNull is Select for the rows in which column is NULL.
func (q Query) SelectWhereNull(list string, column Column) Query {
	return q.Select(list, "WHERE "+column.Ref()+" IS NULL")
}

// SelectWhereIn is Select for the rows in which column equals one of values. Each value must be valid input for column.Type.
func (q Query) SelectWhereIn(list string, column Column, values []string) Query {
	array, _ := append(pq.StringArray{}, values...).Value() // never fails; a nil slice would encode as NULL
	q, placeholder := q.Bind(array.(string))
	return q.Select(list, "WHERE "+column.Ref()+" = ANY("+placeholder+"::"+column.Type+"[])")
}

// ReadRandomValues counts the rows of query, and returns column's value for each with the given probability. Its
// hash, unlike random(), lets parallel workers share the scan.
func (db *DB) ReadRandomValues(ctx context.Context, query Query, column Column, probability float64) (values []string, rowCount int64, err error) {
	const hashRange = 1 << 30
	isSelected := fmt.Sprintf("hashint4(%s # %d) & %d < %d", Range{Column: column}.buildHash(), rand.Int32(), hashRange-1, int(probability*hashRange))
	list := "count(*), coalesce(array_agg(" + column.CastToText() + ") FILTER (WHERE " + isSelected + "), '{}')"
	err = db.Read(ctx, query.Select(list, ""), func(row []driver.Value) error {
		rowCount = row[0].(int64)
		return (*pq.StringArray)(&values).Scan(row[1])
	})
	return values, rowCount, err
}

// CountRows has the server count the rows of query.
func (db *DB) CountRows(ctx context.Context, query Query) (int64, error) {
	return ReadValue[int64](ctx, db, query.Select("count(*)", ""))
}
