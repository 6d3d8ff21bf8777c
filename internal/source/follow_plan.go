package source

import (
	"context"
	"database/sql/driver"
	"encoding/json"
	"fmt"
	"strings"
)

// KeyMarkerPrefix and the index of a key column form the name of the setting that stands for that column's
// value in a plan of ExplainKeyLookup. A parameter would not do: before PostgreSQL 17, subplans' results also print as $n.
const KeyMarkerPrefix = "preheat.key_"

// ExplainedNode is a node of EXPLAIN (VERBOSE, FORMAT JSON).
type ExplainedNode struct {
	Type         string          `json:"Node Type"`
	Relationship string          `json:"Parent Relationship"`
	JoinType     string          `json:"Join Type"`
	Schema       string          `json:"Schema"`
	Relation     string          `json:"Relation Name"`
	Alias        string          `json:"Alias"`
	Filter       string          `json:"Filter"`
	IndexCond    string          `json:"Index Cond"`
	HashCond     string          `json:"Hash Cond"`
	MergeCond    string          `json:"Merge Cond"`
	JoinFilter   string          `json:"Join Filter"`
	Strategy     string          `json:"Strategy"`
	GroupingSets json.RawMessage `json:"Grouping Sets"`
	Children     []ExplainedNode `json:"Plans"`
}

// keyPlanSettings keep join conditions on the joins, and show every partition.
var keyPlanSettings = []string{
	"enable_nestloop = off", "enable_mergejoin = off", "enable_bitmapscan = off", "enable_sort = off", "enable_partition_pruning = off",
	"constraint_exclusion = off", "enable_partitionwise_join = off", "enable_partitionwise_aggregate = off",
	"max_parallel_workers_per_gather = 0", "jit = off", "quote_all_identifiers = off",
}

// KeyColumn is a column of a query that the job's keys are built from.
type KeyColumn struct {
	Column
	// TypeName is SQL for its type, or for the base type of a domain.
	TypeName string
}

// ReadKeyColumns adds the type names to columns of query.
func (db *DB) ReadKeyColumns(ctx context.Context, query Query, columns Columns) (keyColumns []KeyColumn, err error) {
	for _, column := range columns {
		// The outer join gives one row of NULLs with the columns' types. COALESCE resolves a domain.
		typeQuery := query.Select("*", "LIMIT 0")
		typeQuery.SQL = fmt.Sprintf("SELECT format_type(pg_typeof(COALESCE(%s, NULL)), -1) FROM (SELECT) one_row LEFT JOIN (%s) q ON true", column.Ref(), typeQuery.SQL)
		typeName, err := ReadValue[string](ctx, db, typeQuery)
		if err != nil {
			return nil, err
		}
		keyColumns = append(keyColumns, KeyColumn{column, typeName})
	}
	return keyColumns, nil
}

// ExplainKeyLookup returns the plan for the rows of one key, as a tree and as text.
func (db *DB) ExplainKeyLookup(ctx context.Context, query Query, keyColumns []KeyColumn) (root *ExplainedNode, text string, err error) {
	conditions := []string{"true"}
	for i, column := range keyColumns {
		conditions = append(conditions, fmt.Sprintf("%s = current_setting('%s%d', true)::%s", column.Ref(), KeyMarkerPrefix, i, column.TypeName))
	}
	query = query.Select("*", "WHERE "+strings.Join(conditions, " AND "))
	query.SQL = "EXPLAIN (VERBOSE, FORMAT JSON) " + query.SQL
	var plans [1]struct{ Plan ExplainedNode }
	err = db.readWithSettings(ctx, query, keyPlanSettings, func(row []driver.Value) error {
		text = fmt.Sprintf("%s", row[0])
		return json.Unmarshal([]byte(text), &plans)
	})
	return &plans[0].Plan, text, err
}

// ListLockedRelations returns the tables and views that query locks while it is planned and returns rowCount rows.
func (db *DB) ListLockedRelations(ctx context.Context, query Query, rowCount int64) (relationOIDs []uint32, err error) {
	query = query.SelectFirst("pg_column_size(ROW(q.*)) AS size", rowCount)
	// The uncorrelated condition is evaluated before pg_locks is read. OIDs below 16384 are the system's.
	query.SQL = `SELECT DISTINCT relation::int8 FROM pg_catalog.pg_locks JOIN pg_catalog.pg_class c ON c.oid = relation
WHERE pid = pg_backend_pid() AND relation >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'f') AND (SELECT count(size) FROM (` + query.SQL + `) sizes) >= 0`
	var settings []string
	if rowCount == 0 {
		settings = keyPlanSettings
	}
	err = db.readWithSettings(ctx, query, settings, func(row []driver.Value) error {
		relationOIDs = append(relationOIDs, uint32(row[0].(int64)))
		return nil
	})
	return relationOIDs, err
}
