package source

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/lib/pq"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/sqltext"
)

// tupleVersionFormat identifies one version of a table's row without reading its columns. It takes the table's alias, its
// name, and a seed that tells the sides of a self-join apart. The difference of the ages is xmin as a number, which is
// otherwise available only through text. The missing side of an outer join gives 0.
//
// The subquery, which runs once, covers what a row's position and xmin do not. A rewrite such as VACUUM FULL
// keeps xmin and gives the position to another row. Renaming a column or an enum's label changes no row, nor does
// replacing a SQL function or a view that the planner inlines. The OIDs of built-in objects are below 16384.
const tupleVersionFormat = `coalesce(hashtidextended(%[1]s.ctid,
	((%[1]s.tableoid::int8 << 32) | ((age('3'::xid)::int8 - age(%[1]s.xmin)) & 4294967295)) # (
	SELECT hashtextextended(concat_ws(' ', pg_relation_filenode(to_regclass(%[2]s)),
		(SELECT sum(a.xmin::text::int8) FROM pg_catalog.pg_attribute a WHERE a.attrelid = to_regclass(%[2]s)),
		(SELECT sum(e.xmin::text::int8) FROM pg_catalog.pg_enum e),
		(SELECT sum(p.xmin::text::int8) FROM pg_catalog.pg_proc p WHERE p.oid >= 16384),
		(SELECT sum(r.xmin::text::int8) FROM pg_catalog.pg_rewrite r WHERE r.oid >= 16384)), %[3]d))), 0)`

// rowwiseNodeTypes compute each of their rows from at most one row of each input.
var rowwiseNodeTypes = []string{
	"Seq Scan", "Index Scan", "Index Only Scan", "Bitmap Heap Scan", "Bitmap Index Scan", "BitmapOr", "BitmapAnd",
	"Sort", "Incremental Sort", "Gather", "Gather Merge", "Hash Join", "Merge Join", "Nested Loop", "Hash", "Materialize", "Memoize",
}

// isRowwise is false for a subquery's plan too: the select list cannot refer to its tables, even by an equal alias.
func (n planNode) isRowwise() bool {
	return slices.Contains(rowwiseNodeTypes, n.Type) && n.SubplanName == ""
}

// addTupleVersion returns plan's query with the column preheat_version, which combines the versions of the
// table rows that each row is computed from. It reports false if a row can change while those stay the same.
func (db *DB) addTupleVersion(ctx context.Context, plan Plan) (query Query, isAdded bool, err error) {
	nodes := plan.root.listNodes()
	if slices.ContainsFunc(nodes, func(node planNode) bool { return !node.isRowwise() }) {
		return query, false, nil
	}
	var aliases, versions []string
	for i, scan := range plan.root.listScans() {
		aliases = append(aliases, scan.Alias)
		versions = append(versions, fmt.Sprintf(tupleVersionFormat, pq.QuoteIdentifier(scan.Alias), pq.QuoteLiteral(scan.quoteTable()), i))
	}
	query = plan.query
	query.origin = query.getOrigin()
	if query.SQL, isAdded = sqltext.AppendToSelectList(query.SQL, aliases, strings.Join(versions, " # ")+" AS preheat_version"); !isAdded {
		return query, false, nil
	}
	if hasOtherInputs, err := db.callsOpaqueFunction(ctx, nodes); err != nil || hasOtherInputs {
		return query, false, err
	}
	// A view or a subquery has no system columns, and a role with privileges on only some columns cannot read them.
	if _, err = db.readPlan(ctx, query.Select("q.preheat_version", "")); retry.IsTransient(err) {
		return query, false, err
	}
	query.dependsOnPlan = true
	return query, err == nil, nil
}

// callPattern finds the name of a function or an operator in a plan. A quoted name is captured by its closing quote alone.
var callPattern = regexp.MustCompile(`(\w+|")\(|([-+*/<>=~!@#%^&|?\x60]+)[ )]`)

// opaqueFunctionQuery takes the names of functions and operators. A plan does not name a cast's function, and omits some
// implicit casts, so all casts count. Extensions overload built-in operators with immutable C functions, which read no rows.
const opaqueFunctionQuery = `SELECT EXISTS (
  SELECT FROM pg_catalog.pg_proc WHERE proname = ANY($1::name[]) AND (provolatile = 'v' OR oid >= 16384)
) OR EXISTS (
  SELECT FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = p.prolang
  WHERE p.oid >= 16384 AND NOT (p.provolatile = 'i' AND l.lanname IN ('c', 'internal')) AND p.oid IN (
    SELECT oprcode::oid FROM pg_catalog.pg_operator WHERE oprname = ANY($1::name[]) UNION ALL SELECT castfunc FROM pg_catalog.pg_cast))`

// callsOpaqueFunction reports whether the output of a node calls a function that may read other rows, by name or through
// an operator or a cast: one that is volatile or not built in. A function with a quoted name is assumed to.
func (db *DB) callsOpaqueFunction(ctx context.Context, nodes []planNode) (bool, error) {
	var outputs string
	for _, node := range nodes {
		outputs += strings.Join(node.Outputs, " ") + " "
	}
	if !strings.Contains(outputs, "(") { // only columns and constants
		return false, nil
	}
	var names []string
	for _, match := range callPattern.FindAllStringSubmatch(outputs, -1) {
		names = append(names, match[1]+match[2])
	}
	if slices.Contains(names, `"`) {
		return true, nil
	}
	return ReadValue[bool](ctx, db, Query{SQL: opaqueFunctionQuery, Args: []string{formatArray(names)}})
}
