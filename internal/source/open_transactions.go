package source

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
)

// These queries list transactions of the job's database, by an ID and a name for
// the operator. They use only what PostgreSQL shows to every role. A snapshot's
// own list is not sufficient: it omits what began after the newest commit.
//
// A transaction that has written is listed under both its IDs. The virtual ID is
// constant from BEGIN to the end, also through PREPARE TRANSACTION. The xid
// survives a restart of the server, and is the only ID in older records.
const (
	writingTransactionsQuery = `
SELECT virtualtransaction, coalesce('pid ' || pid, 'prepared transaction ' || transactionid)
FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock' AND (datname = current_database() AND usesysid IS NOT NULL
  OR transactionid IN (SELECT transaction FROM pg_prepared_xacts WHERE database = current_database()))
UNION ALL
SELECT backend_xid::text, 'pid ' || pid FROM pg_stat_activity
WHERE datname = current_database() AND backend_xid IS NOT NULL AND usesysid IS NOT NULL
UNION ALL
SELECT transaction::text, 'prepared transaction ' || transaction FROM pg_prepared_xacts WHERE database = current_database()`

	// openTransactionsQuery also has those that have not written yet. preheat's own never write.
	openTransactionsQuery = `
SELECT virtualxid, 'pid ' || pid FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'virtualxid' AND mode = 'ExclusiveLock' AND datname = current_database()
  AND usesysid IS NOT NULL AND pid <> pg_backend_pid() AND application_name <> 'preheat'
UNION ALL` + writingTransactionsQuery
)

// ListWritingTransactions maps the IDs of the open transactions that have written to their names.
func (db *DB) ListWritingTransactions(ctx context.Context) (map[string]string, error) {
	return db.listTransactions(ctx, writingTransactionsQuery)
}

// ListOpenTransactions is ListWritingTransactions plus the transactions that have not written yet.
func (db *DB) ListOpenTransactions(ctx context.Context) (map[string]string, error) {
	return db.listTransactions(ctx, openTransactionsQuery)
}

// ListTableWriters is ListWritingTransactions for the transactions that hold a write
// lock on a table of query. Planning query locks its tables, which identifies them.
func (db *DB) ListTableWriters(ctx context.Context, query Query) (map[string]string, error) {
	query = query.Select("", "LIMIT 0")
	query.SQL = `
SELECT virtualtransaction, coalesce('pid ' || pid, 'a prepared transaction') FROM pg_locks
WHERE mode NOT IN ('AccessShareLock', 'RowShareLock')
  AND (database, relation) IN (SELECT database, relation FROM pg_locks WHERE pid = pg_backend_pid())
  AND NOT EXISTS (` + query.SQL + `)`
	namesByID := transactionNames{}
	return namesByID, db.getPrimary().Read(ctx, query, namesByID.addRow)
}

// CheckTransactionViews calls ListOpenTransactions. An ErrPermissionDenied includes the GRANT statement that resolves it.
func (db *DB) CheckTransactionViews(ctx context.Context) error {
	_, err := db.ListOpenTransactions(ctx)
	if !errors.Is(err, ErrPermissionDenied) {
		return err
	}
	role, roleErr := ReadValue[string](ctx, db.getPrimary(), Query{SQL: "SELECT quote_ident(current_user)"})
	if roleErr != nil {
		return errors.Join(err, roleErr)
	}
	return fmt.Errorf("a bloom job must list open transactions: %w; "+
		"run GRANT SELECT ON pg_stat_activity, pg_locks, pg_prepared_xacts TO %s", err, role)
}

// listTransactions queries the primary, since a standby does not show the primary's transactions.
func (db *DB) listTransactions(ctx context.Context, statement string) (map[string]string, error) {
	namesByID := transactionNames{}
	return namesByID, db.getPrimary().readCatalog(ctx, statement, namesByID.addRow)
}

// transactionNames maps the IDs of transactions to their names.
type transactionNames map[string]string

func (n transactionNames) addRow(row []driver.Value) error {
	n[row[0].(string)] = row[1].(string)
	return nil
}
