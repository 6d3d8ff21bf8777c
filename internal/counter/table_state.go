package counter

import (
	"context"
	"database/sql/driver"
	"fmt"

	"github.com/lib/pq"

	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/source"
)

// tableState is what a migration can change while a writer is open. It is read before the rows of each pass.
type tableState struct {
	// No batch commits once generation is outdated.
	generation int64
	// hasRowTrigger is true if a BEFORE UPDATE trigger can change the value.
	hasRowTrigger bool
	// uniqueIndexes lists their OIDs. It is empty only before the first read.
	uniqueIndexes string
}

func (t *table) buildRegclass() string { return pq.QuoteLiteral(t.name) + "::regclass" }

// buildRelationsQuery gives the table and its partitions.
func (t *table) buildRelationsQuery() string {
	return fmt.Sprintf("SELECT relid FROM pg_partition_tree(%[1]s) UNION SELECT %[1]s", t.buildRegclass())
}

// buildGeneration is SQL for a number that changes when the table is truncated, replaced or rewritten, or one of its
// sequences is restarted, after which a RowID may be that of another row. It is 0 for a table without idColumns.
func (t *table) buildGeneration() string {
	if len(t.idColumns) == 0 {
		return "0::int8"
	}
	return fmt.Sprintf(`(SELECT sum(pg_relation_filenode(relid)::int8)::int8 FROM (%s UNION
SELECT objid FROM pg_catalog.pg_depend JOIN pg_catalog.pg_sequence ON seqrelid = objid AND classid = 'pg_class'::regclass
WHERE refclassid = 'pg_class'::regclass AND refobjid = %s) r)`, t.buildRelationsQuery(), t.buildRegclass())
}

// tableStateQuery takes the generation, the relations and the table. The bits 19 of tgtype are ROW, BEFORE and UPDATE.
const tableStateQuery = `SELECT coalesce(%s, 0), EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid IN (%s) AND tgtype & 19 = 19),
  (SELECT min(relname::text) FROM pg_catalog.pg_inherits JOIN pg_catalog.pg_class c ON c.oid = inhrelid WHERE inhparent = %[3]s AND NOT relispartition),
  ARRAY(SELECT indexrelid FROM pg_catalog.pg_index WHERE indrelid = %[3]s AND indisunique AND indisvalid ORDER BY 1)::text`

// updateTableState refuses a table with inheritance children, whose rows its unique indexes do not cover. After a
// change of those indexes it returns errSuperseded, since the table must be opened again to choose its idColumns.
func (t *table) updateTableState(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	query := source.Query{SQL: fmt.Sprintf(tableStateQuery, t.buildGeneration(), t.buildRelationsQuery(), t.buildRegclass())}
	return t.db.Read(ctx, query, func(row []driver.Value) error {
		if t.uniqueIndexes != "" && t.uniqueIndexes != row[3] {
			return errSuperseded
		}
		t.tableState = tableState{row[0].(int64), row[1].(bool), row[3].(string)}
		if childName, hasChild := row[2].(string); hasChild {
			return fmt.Errorf("%w: table %q inherits from %s, whose unique indexes do not cover it, so a key could update several rows; use a job for each child table, or declarative partitions",
				runner.ErrRefused, childName, t.name)
		}
		return nil
	})
}
