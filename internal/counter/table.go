package counter

import (
	"context"
	"database/sql/driver"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/lib/pq"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

const (
	batchTableName = "preheat_counter_batches"
	// readTimeout bounds each read of PostgreSQL.
	readTimeout = time.Minute
	// maxKeyCount bounds the memory of a job, and the size of a snapshot.
	maxKeyCount = 1_000_000
)

// table is a connection to the primary, with a job's table checked against its query.
type table struct {
	db  *source.DB
	job *jobs.Job
	// name, batchTable and valueColumn are quoted for SQL.
	name, batchTable, valueColumn string
	columns                       map[string]tableColumn
	// keyColumns are in the order of the key template's placeholders.
	keyColumns []keyColumn
	// idColumns make up a RowID.
	idColumns []string
	tableState
	rowQueries
	// lockConflictAt is when a batch last met a locked row.
	lockConflictAt time.Time
}

type keyColumn struct {
	quotedName string
	tableColumn
}

// openTable fails unless the role can write the job back.
func openTable(ctx context.Context, settings jobs.Postgres, job *jobs.Job) (*table, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	db, err := source.ConnectToPrimary(ctx, settings)
	if err != nil {
		return nil, err
	}
	t, err := findTable(ctx, db, job)
	if err == nil {
		err = t.updateTableState(ctx)
	}
	if err == nil {
		err = t.describeQuery(ctx)
	}
	if err != nil {
		db.Close()
		return nil, err
	}
	return t, nil
}

// tableColumnsQuery gives each column's name and type, whether it is an integer, whether the role may update it, and the quoted schema.
const tableColumnsQuery = `SELECT attname::text, format_type(atttypid, -1),
  coalesce(nullif(typbasetype, 0), atttypid) = ANY ('{int2,int4,int8}'::regtype[]), has_column_privilege(attrelid, attnum, 'UPDATE'),
  relnamespace::regnamespace::text
FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON t.oid = atttypid JOIN pg_catalog.pg_class c ON c.oid = attrelid
WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped`

const uniqueIndexQuery = `SELECT EXISTS (SELECT FROM pg_catalog.pg_index
WHERE indrelid = to_regclass($1) AND indisunique AND indisvalid AND indpred IS NULL
  AND (indkey::int2[])[0:indnkeyatts - 1] <@ ARRAY(SELECT attnum FROM pg_catalog.pg_attribute WHERE attrelid = indrelid AND attname = ANY ($2::name[])))`

const batchRightsQuery = `SELECT coalesce(bool_and(has_table_privilege(to_regclass($1), privilege)), false)
FROM unnest('{SELECT,INSERT,DELETE}'::text[]) privilege`

type tableColumn struct {
	sqlType                string
	isInteger, isUpdatable bool
}

// findTable reads the job's table from the catalog. The batch table is in the same schema.
func findTable(ctx context.Context, db *source.DB, job *jobs.Job) (*table, error) {
	name := pq.QuoteIdentifier(job.Counter.Table.Name)
	t := &table{db: db, job: job, name: name, columns: map[string]tableColumn{}}
	if schema := job.Counter.Table.Schema; schema != "" {
		t.name = pq.QuoteIdentifier(schema) + "." + name
	}
	err := db.Read(ctx, source.Query{SQL: tableColumnsQuery, Args: []string{t.name}}, func(row []driver.Value) error {
		t.columns[row[0].(string)] = tableColumn{row[1].(string), row[2].(bool), row[3].(bool)}
		t.name, t.batchTable = row[4].(string)+"."+name, row[4].(string)+"."+batchTableName
		return nil
	})
	if err == nil && len(t.columns) == 0 {
		err = fmt.Errorf("table: %s does not exist, or is not on the role's search path", t.name)
	}
	return t, err
}

// findColumnNames returns the table's names of the key's columns, and then of the value.
func (t *table) findColumnNames() (names []string, err error) {
	var columns source.Columns
	for _, name := range slices.Sorted(maps.Keys(t.columns)) {
		columns = append(columns, source.Column{Name: name})
	}
	for _, name := range t.listJobColumns() {
		column, err := columns.Find(name)
		if err != nil {
			return nil, fmt.Errorf("table %s has no column %q; %s", t.name, name, human.SuggestName(name, columns.ListNames()))
		}
		names = append(names, column.Name)
	}
	return names, nil
}

func (t *table) listJobColumns() []string {
	return append(slices.Clone(t.job.Counter.Key.Columns), t.job.Counter.Value)
}

func joinIdentifiers(names []string) string {
	var quotedNames []string
	for _, name := range names {
		if quotedName := pq.QuoteIdentifier(name); !slices.Contains(quotedNames, quotedName) {
			quotedNames = append(quotedNames, quotedName)
		}
	}
	return strings.Join(quotedNames, ", ")
}

func (t *table) describeQuery(ctx context.Context) error {
	query := source.NewJobQuery(t.job)
	if t.isPruning() {
		names, err := t.findColumnNames()
		if err != nil {
			return err
		}
		query.SQL = "SELECT " + joinIdentifiers(names) + " FROM " + t.name + " WHERE false"
	}
	queryColumns, err := t.db.Describe(ctx, query)
	if err != nil {
		return err
	}
	var columns source.Columns
	for _, name := range t.listJobColumns() {
		column, err := queryColumns.Find(name)
		if err != nil {
			return err
		}
		if _, exists := t.columns[column.Name]; !exists {
			return fmt.Errorf("table %s has no column %q; the query must give the key's columns and the value under their names in the table", t.name, column.Name)
		}
		columns = append(columns, column)
	}
	keyColumns, value := columns[:len(columns)-1], columns[len(columns)-1]
	for _, column := range keyColumns {
		t.keyColumns = append(t.keyColumns, keyColumn{pq.QuoteIdentifier(column.Name), t.columns[column.Name]})
	}
	idColumns, isReadable, err := t.findIDColumns(ctx, keyColumns.ListNames())
	if err != nil {
		return err
	}
	if t.valueColumn = pq.QuoteIdentifier(value.Name); isReadable {
		t.idColumns = idColumns
	}
	t.rowQueries = t.buildRowQueries(query, keyColumns, value)
	return t.checkTable(ctx, keyColumns.ListNames(), value.Name, t.columns[value.Name])
}

func (t *table) checkTable(ctx context.Context, keyNames []string, valueName string, value tableColumn) error {
	switch {
	case slices.Contains(keyNames, valueName):
		return fmt.Errorf("value: %q is also a column of the key", valueName)
	case !value.isInteger:
		return fmt.Errorf("value: column %q has the type %s; a counter needs smallint, integer or bigint", valueName, value.sqlType)
	}
	isUnique, err := source.ReadValue[bool](ctx, t.db, source.Query{SQL: uniqueIndexQuery, Args: []string{t.name, jobs.FormatArray(keyNames)}})
	if err != nil {
		return err
	}
	if !isUnique {
		return fmt.Errorf("table %s has no primary key or unique index on (%s), so a key could update several rows", t.name, strings.Join(keyNames, ", "))
	}
	canWriteBatches, err := source.ReadValue[bool](ctx, t.db, source.Query{SQL: batchRightsQuery, Args: []string{t.batchTable}})
	switch {
	case err != nil:
		return err
	case !canWriteBatches:
		return fmt.Errorf("%w: table %s is missing, or the role may not write it; run the SQL that `preheat setup` prints", source.ErrPermissionDenied, t.batchTable)
	case !value.isUpdatable:
		return fmt.Errorf("%w: the role may not update column %q of %s; run the SQL that `preheat setup` prints", source.ErrPermissionDenied, valueName, t.name)
	}
	return nil
}
