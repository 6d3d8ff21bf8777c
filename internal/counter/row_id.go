package counter

import (
	"cmp"
	"context"
	"database/sql/driver"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/lib/pq"

	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// idColumnsQuery gives the columns that identify a row after a change of the key's columns ($2), and whether the role
// may read them. They are the primary key, or else a unique index on generated values.
const idColumnsQuery = `SELECT array_agg(attname::text ORDER BY attnum)::text, bool_and(has_column_privilege(attrelid, attnum, 'SELECT'))
FROM pg_catalog.pg_index JOIN pg_catalog.pg_attribute ON attrelid = indrelid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
WHERE indrelid = to_regclass($1) AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
GROUP BY indexrelid, indisprimary
HAVING NOT array_agg(attname) @> $2::name[] AND (indisprimary OR bool_and(attnotnull AND (atthasdef OR attidentity <> '')))
ORDER BY indisprimary DESC, indexrelid LIMIT 1`

func (t *table) findIDColumns(ctx context.Context, keyNames []string) (names pq.StringArray, isReadable bool, err error) {
	err = t.db.Read(ctx, source.Query{SQL: idColumnsQuery, Args: []string{t.name, jobs.FormatArray(keyNames)}}, func(row []driver.Value) error {
		isReadable = row[1].(bool)
		return names.Scan(row[0])
	})
	return names, isReadable, err
}

// hasStableID reports whether a row keeps its RowID through every change of its key's columns.
func (t *table) hasStableID() bool {
	return len(t.idColumns) > 0 && !slices.ContainsFunc(t.keyColumns, func(column keyColumn) bool {
		return slices.ContainsFunc(t.idColumns, func(name string) bool { return pq.QuoteIdentifier(name) == column.quotedName })
	})
}

// buildRowID is SQL for the RowID of the row t. It names the columns, so it matches no row if another index replaces them.
func (t *table) buildRowID() string {
	if len(t.idColumns) == 0 {
		return "''::text"
	}
	var arguments []string
	for _, name := range t.idColumns {
		arguments = append(arguments, pq.QuoteLiteral(name), "t."+pq.QuoteIdentifier(name))
	}
	return "jsonb_build_object(" + strings.Join(arguments, ", ") + ")::text"
}

// buildIDHash is SQL that, appended to a key's hash, changes its upper 32 bits with the RowID of the row t.
func (t *table) buildIDHash() (expression string) {
	for i, name := range t.idColumns {
		expression += fmt.Sprintf(` # (hashtextextended(t.%s::text COLLATE "C", %d) << 32)`, pq.QuoteIdentifier(name), i)
	}
	return expression
}

// rowMatch is the SQL that joins counters, as the rows d of an unnest, with their rows t.
type rowMatch struct {
	// arrays are the arguments of unnest, and aliases the names of its columns.
	arrays, aliases []string
	condition       string
}

func (t *table) matchByKey(counters []*counter) (match rowMatch) {
	var conditions []string
	texts := make([]string, len(counters))
	for columnIndex, column := range t.keyColumns {
		for i, c := range counters {
			texts[i] = c.Row[columnIndex]
		}
		alias, array := fmt.Sprint("key", columnIndex), "'{"+strings.Join(texts, ",")+"}'::int8[]"
		if !column.isInteger || slices.ContainsFunc(texts, isNotInteger) { // a recorded text may be from before a change of the type
			array = pq.QuoteLiteral(jobs.FormatArray(texts)) + "::text[]"
		}
		match.arrays, match.aliases = append(match.arrays, array), append(match.aliases, alias)
		conditions = append(conditions, "t."+column.quotedName+" = d."+alias+"::"+column.sqlType)
	}
	match.condition = strings.Join(conditions, " AND ")
	return match
}

func isNotInteger(text string) bool {
	_, err := strconv.ParseInt(text, 10, 64)
	return err != nil
}

// matchByID matches no row for a counter with hasNoRow or without a RowID, or in a table without idColumns.
func (t *table) matchByID(counters []*counter) rowMatch {
	texts := make([]string, len(counters))
	for i, c := range counters {
		if texts[i] = c.RowID; c.RowID == "" || c.displacement != nil && c.hasNoRow {
			texts[i] = "{}"
		}
	}
	var conditions []string
	for _, name := range t.idColumns {
		conditions = append(conditions, fmt.Sprintf("t.%s = (d.row_id ->> %s)::%s", pq.QuoteIdentifier(name), pq.QuoteLiteral(name), t.columns[name].sqlType))
	}
	return rowMatch{
		arrays: []string{pq.QuoteLiteral(jobs.FormatArray(texts)) + "::jsonb[]"}, aliases: []string{"row_id"},
		condition: cmp.Or(strings.Join(conditions, " AND "), "false"),
	}
}

type candidateRow struct {
	rowID string
	value int64
}

// rowCandidates are the rows that now have a counter's RowID and its key. Each is nil if there is no such row.
type rowCandidates struct{ byID, byKey *candidateRow }

// showsReload reports whether the counter's last written value has stayed with its key and not with its RowID. Only in
// that does a reload that reorders the IDs differ from a swap of the keys.
func (c rowCandidates) showsReload(writtenValue int64) bool {
	return c.byID != nil && c.byKey != nil && c.byKey.value == writtenValue && c.byID.value != writtenValue
}

// findRows returns the candidates of each of counters, in their order.
func (t *table) findRows(ctx context.Context, counters []*counter) (candidates []rowCandidates, err error) {
	if len(counters) == 0 {
		return nil, nil
	}
	byID, byKey := t.matchByID(counters), t.matchByKey(counters)
	query := source.NewJobQuery(&jobs.Job{RowSecurity: t.job.RowSecurity})
	query.SQL = fmt.Sprintf(`SELECT by_id.*, by_key.* FROM unnest(%[6]s) WITH ORDINALITY d(%[7]s, ordinal)
LEFT JOIN LATERAL (SELECT %[1]s, coalesce(t.%[2]s, 0)::int8 FROM %[3]s t WHERE %[4]s) by_id ON true
LEFT JOIN LATERAL (SELECT %[1]s, coalesce(t.%[2]s, 0)::int8 FROM %[3]s t WHERE %[5]s) by_key ON true ORDER BY ordinal`,
		t.buildRowID(), t.valueColumn, t.name, byID.condition, byKey.condition,
		strings.Join(slices.Concat(byID.arrays, byKey.arrays), ", "), strings.Join(slices.Concat(byID.aliases, byKey.aliases), ", "))
	parseCandidate := func(rowID, value driver.Value) *candidateRow {
		if rowID == nil {
			return nil
		}
		return &candidateRow{rowID.(string), value.(int64)}
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	err = t.db.Read(ctx, query, func(values []driver.Value) error {
		candidates = append(candidates, rowCandidates{parseCandidate(values[0], values[1]), parseCandidate(values[2], values[3])})
		return nil
	})
	return candidates, err
}
