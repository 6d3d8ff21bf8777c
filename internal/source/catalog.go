package source

import (
	"context"
	"database/sql/driver"
	"fmt"
)

// readCatalog is Read in one round trip. The lockMonitor does not cover it, so statement must
// be preheat's own SQL, and lock none of the application's tables.
func (db *DB) readCatalog(ctx context.Context, statement string, visit func([]driver.Value) error) error {
	step := &describeStep{Query{SQL: statement}, func(rows driver.Rows) error { return visitRows(rows, visit) }}
	return db.runTransaction(ctx, transactionOptions{catalogRead: step}, func(*transaction) error { return nil })
}

// ReadStorageDigest returns a value that changes when any table is truncated, rewritten, renamed or dropped.
func (db *DB) ReadStorageDigest(ctx context.Context) (digest string, err error) {
	err = db.readCatalog(ctx, `
SELECT coalesce(sum(hashtextextended(concat(relfilenode, ' ', relnamespace, ' ', relname), 0)), 0)::text
FROM pg_class WHERE relkind IN ('r', 'm') AND relpersistence <> 't'`, func(row []driver.Value) error {
		digest = row[0].(string)
		return nil
	})
	return digest, err
}

// TypeInfo describes a column's type, or the base type of a domain.
type TypeInfo struct {
	Name   string
	IsEnum bool
	// NondeterministicCollation is the name of the column's collation if that is nondeterministic.
	NondeterministicCollation string
}

// ReadTypeInfo looks up the type of a column of query in the system catalogs.
func (db *DB) ReadTypeInfo(ctx context.Context, query Query, column Column) (info TypeInfo, err error) {
	// The outer join gives one row of NULLs with the columns' types. COALESCE resolves a domain to its base type.
	query = query.Select("*", "LIMIT 0")
	query.SQL = fmt.Sprintf(`
SELECT t.typname::text, t.typtype = 'e', c.collname::text
FROM (SELECT) one_row LEFT JOIN (%[1]s) q ON true
JOIN pg_type t ON t.oid = pg_typeof(COALESCE(%[2]s, NULL))
LEFT JOIN pg_collation c ON c.oid = pg_collation_for(%[2]s::text)::regcollation AND NOT c.collisdeterministic`, query.SQL, column.Ref())
	err = db.Read(ctx, query, func(row []driver.Value) error {
		info.Name, info.IsEnum = row[0].(string), row[1].(bool)
		info.NondeterministicCollation, _ = row[2].(string)
		return nil
	})
	return info, err
}
