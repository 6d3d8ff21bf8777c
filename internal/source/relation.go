package source

import (
	"context"
	"database/sql/driver"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/lib/pq"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/retry"
)

// ErrNoRelation means that a name matches no table or view, or several.
var ErrNoRelation = errors.New("no table or view")

// Relation is a table or a view, as the connected role sees it.
type Relation struct {
	// SQLName is quoted where needed, and has the schema unless IsInSearchPath.
	SQLName, Schema, Name string
	IsInSearchPath        bool
	// IsTable is false for a view, a materialized view and a foreign table, which cannot have a primary key.
	IsTable bool
	// SQLRole and SQLSchema are quoted where needed.
	SQLRole, SQLSchema string
	HasSchemaUsage     bool
	// EstimatedRowCount is 0 or less if the planner has no statistics.
	EstimatedRowCount int64
	Columns           []RelationColumn
	// UniqueKeys are the column names of each unique index on plain columns of all rows: the primary key, then by column count.
	UniqueKeys [][]string
}

// RelationColumn is a column of a Relation.
type RelationColumn struct {
	Name, SQLName string
	// TypeName is the name in pg_type of its type, or of the base type of a domain.
	TypeName               string
	IsNullable, IsReadable bool
	// AllowsDecimals is true for a numeric column, unless its scale is declared as 0.
	AllowsDecimals bool
}

const isUserRelation = `relkind IN ('r', 'p', 'v', 'm', 'f') AND relpersistence <> 't'`

const relationQuery = `SELECT to_json(r)::text FROM (
  SELECT c.oid::regclass::text AS "SQLName", nspname AS "Schema", relname AS "Name", pg_table_is_visible(c.oid) AS "IsInSearchPath",
    relkind IN ('r', 'p') AS "IsTable", quote_ident(current_user) AS "SQLRole", quote_ident(nspname) AS "SQLSchema",
    has_schema_privilege(n.oid, 'USAGE') AS "HasSchemaUsage",
    greatest(reltuples, (SELECT sum(greatest(p.reltuples, 0)) FROM pg_catalog.pg_inherits
      JOIN pg_catalog.pg_class p ON p.oid = inhrelid WHERE inhparent = c.oid))::int8 AS "EstimatedRowCount",
    (SELECT json_agg(json_build_object(
       'Name', attname, 'SQLName', quote_ident(attname), 'TypeName', base.typname, 'IsNullable', NOT (attnotnull OR y.typnotnull),
       'IsReadable', has_column_privilege(c.oid, attnum, 'SELECT'),
       'AllowsDecimals', base.oid = 'numeric'::regtype AND (greatest(atttypmod, y.typtypmod) - 4) & 2047 <> 0) ORDER BY attnum)
     FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type y ON y.oid = atttypid
     JOIN pg_catalog.pg_type base ON base.oid = coalesce(nullif(y.typbasetype, 0), y.oid)
     WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS "Columns",
    (SELECT json_agg((SELECT json_agg(attname ORDER BY i) FROM generate_series(0, indnkeyatts - 1) i
       JOIN pg_catalog.pg_attribute ON attrelid = c.oid AND attnum = indkey[i]) ORDER BY NOT indisprimary, indnkeyatts, indexrelid)
     FROM pg_catalog.pg_index WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL) AS "UniqueKeys"
  FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace WHERE c.oid = $1::oid AND ` + isUserRelation + `) r`

// FindRelation reads a table or view from the catalogs. The name is SQL, or else the table's exact or case-insensitive
// name, with or without its schema, since a shell removes the quotes of "Orders".
func (db *DB) FindRelation(ctx context.Context, name string) (*Relation, error) {
	oid, err := db.ResolveRelation(ctx, name)
	// The server rejects a name that is not valid SQL, or whose schema the role cannot use.
	if err != nil && (!hasType[serverError](err) || retry.IsTransient(err)) {
		return nil, err
	}
	if oid == 0 {
		if oid, err = db.searchRelation(ctx, name); err != nil {
			return nil, err
		}
	}
	text, err := ReadValue[string](ctx, db, Query{SQL: relationQuery, Args: []string{strconv.FormatUint(uint64(oid), 10)}})
	if err != nil {
		return nil, err
	}
	if text == "" {
		return nil, fmt.Errorf("%w is named %q: it is an index, a sequence or a type", ErrNoRelation, name)
	}
	var relation Relation
	return &relation, json.Unmarshal([]byte(text), &relation)
}

// relationSearchQuery ranks each match of $1: the exact name, the name in another letter case, and the name outside the search path.
const relationSearchQuery = `SELECT c.oid::int8, c.oid::regclass::text, CASE
    WHEN $1::text IN (nspname || '.' || relname, format('%I.%I', nspname, relname)) OR $1 = relname::text AND pg_table_is_visible(c.oid) THEN 1
    WHEN lower($1) = lower(nspname || '.' || relname) OR lower($1) = lower(relname) AND pg_table_is_visible(c.oid) THEN 2
    WHEN lower($1) IN (lower(relname), lower(quote_ident(relname))) THEN 3 ELSE 0 END
  FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
  WHERE c.oid >= 16384 AND ` + isUserRelation + ` ORDER BY 2`

func (db *DB) searchRelation(ctx context.Context, name string) (oid uint32, err error) {
	var allNames, matchingNames []string
	var bestRank int64
	err = db.Read(ctx, Query{SQL: relationSearchQuery, Args: []string{name}}, func(row []driver.Value) error {
		sqlName, rank := row[1].(string), row[2].(int64)
		allNames = append(allNames, sqlName)
		if rank > 0 && (bestRank == 0 || rank < bestRank) {
			oid, bestRank, matchingNames = uint32(row[0].(int64)), rank, nil
		}
		if rank > 0 && rank == bestRank {
			matchingNames = append(matchingNames, sqlName)
		}
		return nil
	})
	switch {
	case err != nil || len(matchingNames) == 1:
		return oid, err
	case len(matchingNames) > 1:
		return 0, fmt.Errorf("%w has the exact name %q; choose from %s", ErrNoRelation, name, strings.Join(matchingNames, ", "))
	case len(allNames) == 0:
		return 0, fmt.Errorf("%w is named %q: the database has none; check the database's name in the URL", ErrNoRelation, name)
	}
	return 0, fmt.Errorf("%w is named %q; %s", ErrNoRelation, name, human.SuggestName(name, allNames))
}

// FindColumn returns the column with that name as SQL or as plain text. Letter case counts only where it tells two columns apart.
func (r *Relation) FindColumn(name string) (RelationColumn, error) {
	columns := make(Columns, len(r.Columns))
	for i, column := range r.Columns {
		if column.Name == name || pq.QuoteIdentifier(column.Name) == name {
			return column, nil
		}
		columns[i].Name = column.Name
	}
	match, err := columns.Find(strings.TrimSpace(name))
	if err != nil {
		return RelationColumn{}, fmt.Errorf("there is no column %q; %s", name, human.SuggestName(name, columns.ListNames()))
	}
	return r.Columns[slices.Index(columns, match)], nil
}

// CountDistinctKeys counts the first rowLimit rows of query, and the different texts that keyColumns give when separator joins them.
func (db *DB) CountDistinctKeys(ctx context.Context, query Query, keyColumns Columns, separator string, rowLimit int64) (rowCount, keyCount int64, err error) {
	arguments := []string{pq.QuoteLiteral(separator)}
	for _, column := range keyColumns {
		arguments = append(arguments, column.Ref())
	}
	query = query.SelectFirst("concat_ws("+strings.Join(arguments, ", ")+`) COLLATE "C" AS key`, rowLimit)
	err = db.Read(ctx, query.Select("count(*), count(DISTINCT q.key)", ""), func(row []driver.Value) error {
		rowCount, keyCount = row[0].(int64), row[1].(int64)
		return nil
	})
	return rowCount, keyCount, err
}
