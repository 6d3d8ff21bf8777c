package source

import (
	"context"
	"database/sql/driver"
)

// catalogDigestQuery hashes the catalog rows that decide whether a query can be planned. xmin changes with each update of a row.
// pg_class is hashed by content, since TRUNCATE updates its rows. Temporary tables, and the types of all tables, are left out.
const catalogDigestQuery = `
WITH relation AS (
  SELECT oid, concat_ws(' ', oid, relname, relnamespace, relowner, relacl, relrowsecurity, relforcerowsecurity, relispopulated, reloptions) AS content
  FROM pg_catalog.pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'f', 'c') AND relpersistence <> 't')
SELECT sum(hashtextextended(content, 0))::text FROM (
  SELECT content FROM relation
  UNION ALL SELECT xmin::text FROM pg_catalog.pg_attribute WHERE attnum > 0 AND attrelid IN (SELECT oid FROM relation)
  UNION ALL SELECT xmin::text FROM pg_catalog.pg_rewrite WHERE ev_class IN (SELECT oid FROM relation)
  UNION ALL SELECT xmin::text FROM pg_catalog.pg_type WHERE typrelid = 0 AND typelem = 0
  UNION ALL SELECT xmin::text FROM pg_catalog.pg_enum
  UNION ALL SELECT xmin::text FROM pg_catalog.pg_proc
  UNION ALL SELECT xmin::text FROM pg_catalog.pg_operator
  UNION ALL SELECT xmin::text FROM pg_catalog.pg_cast
  UNION ALL SELECT xmin::text FROM pg_catalog.pg_namespace WHERE nspname !~ '^pg_(toast_)?temp_'
  UNION ALL SELECT concat_ws(' ', oid, rolsuper, rolbypassrls) FROM pg_catalog.pg_roles WHERE pg_has_role(oid, 'USAGE')
  UNION ALL SELECT current_setting('search_path')) catalog_row`

// ReadCatalogDigest returns a value that changes when any table, view, column, type, function or privilege does.
// It locks none of the application's tables.
func (db *DB) ReadCatalogDigest(ctx context.Context) (digest string, err error) {
	err = db.readCatalog(ctx, catalogDigestQuery, func(row []driver.Value) error {
		digest = row[0].(string)
		return nil
	})
	return digest, err
}
