package source

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/lib/pq"
	"github.com/lib/pq/pqerror"

	"github.com/preheat/preheat/internal/sqltext"
)

// transaction is one read-only transaction. It works on the driver's
// own rows: database/sql would lock and copy for each one.
type transaction struct {
	ctx  context.Context
	db   *DB
	conn driver.Conn
	// backendPID is read in each transaction, since a pooler reports none at login and changes the backend.
	backendPID int64
	// hasSubscriptions is set if the job needs a primary and the database has a table that is a logical replica.
	hasSubscriptions bool
}

// transactionOptions are applied and checked when a transaction begins.
type transactionOptions struct {
	allowsRowSecurity bool
	// settings are the arguments of further SET LOCAL statements.
	settings []string
	// columnCheck may be nil.
	columnCheck *columnCheck
	// catalogRead, if not nil, is sent with BEGIN.
	catalogRead *describeStep
}

// runTransaction calls use in a new transaction, once the server and the columns have passed their checks.
func (db *DB) runTransaction(ctx context.Context, options transactionOptions, use func(*transaction) error) error {
	// A standby's tables are meaningful only after its replay position has been checked.
	canBatch := options.columnCheck != nil && options.columnCheck.isBatchable() && db.primaryStatus.Load() == nil
	err := db.attemptTransaction(ctx, options, canBatch, use)
	if errors.Is(err, errBatchLockTimeout) {
		err = db.attemptTransaction(ctx, options, false, use)
	}
	return db.recheckPrimary(ctx, err)
}

func (db *DB) attemptTransaction(ctx context.Context, options transactionOptions, batchesColumnCheck bool, use func(*transaction) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	ctx, stop := db.startWatchdog(ctx)
	defer stop()
	conn, isInTransaction, err := db.acquireConn(ctx)
	if err != nil {
		return db.wrapError(ctx, err)
	}
	var useErr error
	// Raw drops the connection on ErrBadConn. After a failure that ends the transaction
	// and frees any prepared statement, also on a connection that PgBouncer shares.
	err = conn.Raw(func(raw any) error {
		tx, start := &transaction{ctx: ctx, db: db, conn: raw.(driver.Conn)}, time.Now()
		if useErr = tx.begin(options, isInTransaction, batchesColumnCheck); useErr == nil {
			defer db.monitorLocks(ctx, tx.backendPID, start, cancel)()
			if !batchesColumnCheck {
				useErr = tx.checkColumns(options.columnCheck)
			}
		}
		if useErr == nil {
			useErr = use(tx)
		}
		// WaitForReplay polls, so it keeps the connection. A cancel request could reach the next transaction.
		if useErr != nil && !errors.Is(useErr, errReplayPending) || ctx.Err() != nil {
			return driver.ErrBadConn
		}
		return nil
	})
	if err == nil {
		db.deferRollback(conn)
	} else if !errors.Is(err, driver.ErrBadConn) {
		useErr = err
	}
	return db.wrapError(ctx, useErr)
}

// maxStatementTimeout is below the limit of PostgreSQL's 32-bit count of milliseconds.
const maxStatementTimeout = 24 * 24 * time.Hour

// errBatchLockTimeout means that a column check in the round trip of BEGIN timed out on a lock.
var errBatchLockTimeout = errors.New("the batched column check timed out on a lock")

// batchLockTimeout bounds that wait, which the lockMonitor cannot see: backendPID arrives with the last result.
const batchLockTimeout = 100 * time.Millisecond

// begin ends the previous transaction if isInTransaction is set, opens a new one and checks the server, in one round trip.
// Scans start at the top of a table, so that two reads give one order.
func (tx *transaction) begin(options transactionOptions, isInTransaction, batchesColumnCheck bool) error {
	var statements []string
	if isInTransaction {
		statements = append(statements, "ROLLBACK")
	}
	statements = append(statements, "BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY")
	for _, setting := range tx.listSettings(options) {
		statements = append(statements, "SET LOCAL "+setting)
	}
	server := tx.newServerCheck()
	statements = append(statements, server.buildSQL())
	consumers := []func(driver.Rows) error{server.consumeResult}
	if step := options.catalogRead; step != nil {
		statements, consumers = append(statements, step.query.SQL), append(consumers, step.consume)
	}
	if batchesColumnCheck {
		statements = append(statements, fmt.Sprint("SET LOCAL lock_timeout = ", batchLockTimeout.Milliseconds()))
		for _, step := range options.columnCheck.steps {
			statements, consumers = append(statements, step.query.SQL), append(consumers, step.consume)
		}
		statements = append(statements, "SET LOCAL lock_timeout TO DEFAULT")
	}
	err := tx.runStatements(strings.Join(statements, "; "), consumers...)
	if reply, isReply := errors.AsType[*pq.Error](err); isReply && batchesColumnCheck && reply.Code == pqerror.LockNotAvailable {
		return finalError{errBatchLockTimeout}
	}
	if err != nil {
		return err
	}
	return server.checkReplayPosition()
}

func (tx *transaction) listSettings(options transactionOptions) []string {
	settings := append([]string{"synchronize_seqscans = off"}, options.settings...)
	if !options.allowsRowSecurity {
		settings = append(settings, "row_security = off")
	}
	if deadline, ok := tx.ctx.Deadline(); ok {
		// The server's own limit ends the query even if preheat is killed.
		timeout := min(max(time.Until(deadline), 0)+time.Second, maxStatementTimeout)
		settings = append(settings, fmt.Sprint("statement_timeout = ", timeout.Milliseconds()))
	}
	return settings
}

// runStatements sends statements in one round trip, and passes each result that has columns to the next consumer. The first
// such result must have a row, unless it is the only one. The simple protocol accepts any number of statements, so SQL of
// the user's must have passed runQuery before.
func (tx *transaction) runStatements(statements string, consumers ...func(driver.Rows) error) error {
	return tx.consumeRows(func(ctx context.Context) (driver.Rows, error) {
		return tx.conn.(driver.QueryerContext).QueryContext(ctx, statements, nil)
	}, func(rows driver.Rows) error {
		for i, consume := range consumers {
			if i > 0 {
				if err := rows.(driver.RowsNextResultSet).NextResultSet(); err != nil {
					return err
				}
			}
			if err := consume(rows); err != nil {
				return err
			}
		}
		return nil
	})
}

// readRows calls visit for each row of query.
func (tx *transaction) readRows(query Query, visit func([]driver.Value) error) error {
	return tx.runQuery(query, func(rows driver.Rows) error { return visitRows(rows, visit) })
}

func ignoreRow([]driver.Value) error { return nil }

func visitRows(rows driver.Rows, visit func([]driver.Value) error) error {
	values := make([]driver.Value, len(rows.Columns()))
	for {
		if err := rows.Next(values); err == io.EOF { //nolint:errorlint // a wrapped EOF is a broken connection
			return nil
		} else if err != nil {
			return err
		}
		if err := visit(values); err != nil {
			return err
		}
	}
}

// runQuery uses the extended protocol, which refuses a second statement. It prefers the unnamed statement: PgBouncer
// caches named ones by their text, with the result types and the value of 'today' from when they were first parsed.
// lib/pq uses the unnamed statement only for a query with parameters, so one is added if there is none.
func (tx *transaction) runQuery(query Query, consume func(driver.Rows) error) error {
	if len(query.Args) == 0 && strings.HasPrefix(query.SQL, "SELECT ") && len(sqltext.ListParams(query.SQL)) == 0 {
		query.SQL, query.Args = "WITH preheat_parameter AS (SELECT $1::int) "+query.SQL, []string{"0"}
	}
	if len(query.Args) == 0 {
		statement, err := tx.conn.Prepare(query.SQL)
		if err != nil {
			return err
		}
		defer statement.Close()
		return tx.consumeRows(func(ctx context.Context) (driver.Rows, error) {
			return statement.(driver.StmtQueryContext).QueryContext(ctx, nil)
		}, consume)
	}
	args := make([]driver.NamedValue, len(query.Args))
	for i, arg := range query.Args {
		args[i] = driver.NamedValue{Ordinal: i + 1, Value: arg}
	}
	return tx.consumeRows(func(ctx context.Context) (driver.Rows, error) {
		return tx.conn.(driver.QueryerContext).QueryContext(ctx, query.SQL, args)
	}, consume)
}

// consumeRows starts a query, and cancels it on the server if consume fails.
func (tx *transaction) consumeRows(start func(context.Context) (driver.Rows, error), consume func(driver.Rows) error) error {
	ctx, cancel := context.WithCancel(tx.ctx)
	defer cancel()
	closedBefore := tx.db.sockets.getClosedCount()
	rows, err := start(ctx)
	if err != nil {
		return err
	}
	// Close reads all remaining rows unless the query is cancelled first. After the
	// last row its error does not matter: the next statement detects a broken connection.
	defer rows.Close()
	if err = consume(rows); err != nil {
		cancel()
		tx.db.sockets.waitForCancelRequest(closedBefore)
	}
	return err
}
