// Package source reads rows from PostgreSQL, and builds all of preheat's read-only SQL. Every query is prepared, which rules
// out a second statement, and runs in its own read-only transaction, which also pins it to one server connection behind
// PgBouncer.
package source

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/preheat/preheat/internal/source/pgconfig"
	"github.com/preheat/preheat/jobs"
)

// DB is one connection, which reconnects after a failure. It is not safe for concurrent use.
type DB struct {
	pool      *sql.DB
	connector *connector
	sockets   *socketSet
	// primary is nil without primary_url.
	primary *DB
	// isLockMonitor exempts the reads of a lockMonitor from monitoring.
	isLockMonitor bool

	// descriptions maps the SQL of each query that was passed to Describe to its Columns.
	descriptions *sync.Map
	// requiresPrimary makes each transaction fail on a replica whose lag cannot be waited out.
	requiresPrimary atomic.Bool
	// primaryStatus is what primary last reported; each transaction is checked against it.
	primaryStatus atomic.Pointer[serverStatus]
	// hasSeenPrimary is set if the latest transaction ran on a server that is not in recovery.
	hasSeenPrimary atomic.Bool
	// pendingRollback ends the latest transaction; nil once the next one has begun.
	pendingRollback atomic.Pointer[deferredRollback]
}

// Open returns a database that connects when it is first used.
func Open(settings jobs.Postgres) *DB {
	db := newDB(settings.LoadConfig)
	if settings.PrimaryURL != "" {
		db.primary = newDB(settings.LoadPrimaryConfig)
		db.primary.connector.isForPrimaryURL = true
		db.primary.requiresPrimary.Store(true)
	}
	return db
}

// Connect opens a database and logs in.
func Connect(ctx context.Context, settings jobs.Postgres) (*DB, error) {
	db := Open(settings)
	if err := Retry(ctx, nil, func() error { return db.Ping(ctx) }); err != nil {
		db.Close()
		return nil, err
	}
	return db, nil
}

// Clone returns another connection to the database, which connects when it is first used and must be closed. It shares the
// results of Describe, and inherits RequirePrimary and the position of WaitForReplay. db may be in use during the call.
func (db *DB) Clone() *DB {
	clone := newDB(db.connector.loadConfig)
	clone.descriptions, clone.connector.isForPrimaryURL = db.descriptions, db.connector.isForPrimaryURL
	clone.requiresPrimary.Store(db.requiresPrimary.Load())
	clone.primaryStatus.Store(db.primaryStatus.Load())
	if db.primary != nil {
		clone.primary = db.primary.Clone()
	}
	return clone
}

// Ping makes one attempt to log in, unless db is connected already.
func (db *DB) Ping(ctx context.Context) error {
	return db.withConn(ctx, func(context.Context, *sql.Conn) error { return nil })
}

// CheckConnection logs in to url and to primary_url, and checks that the latter is a primary.
func CheckConnection(ctx context.Context, settings jobs.Postgres) error {
	db, err := Connect(ctx, settings)
	if err != nil {
		return err
	}
	defer db.Close()
	if db.primary == nil {
		return nil
	}
	return Retry(ctx, nil, func() error { return db.primary.checkServer(ctx) })
}

func newDB(loadConfig func() (*pgconfig.Config, error)) *DB {
	db := &DB{sockets: &socketSet{}, descriptions: &sync.Map{}}
	db.connector = &connector{loadConfig: loadConfig, sockets: db.sockets}
	db.pool = sql.OpenDB(db.connector)
	return db
}

// Close ends the connection.
func (db *DB) Close() {
	db.releaseLockMonitors()
	db.finishRollbackBeforeClose()
	db.pool.Close()
	db.sockets.closeAll() // lib/pq leaves a socket open under sslmode=allow
	if db.primary != nil {
		db.primary.Close()
	}
}

// Read streams the rows of a query from a new snapshot. The values are valid only during visit.
// An error of visit cancels the query, and is returned as it is. If the query derives from one that was
// passed to Describe, and that one's columns have changed since, the error is ErrSchemaChanged.
// A read that blocks another session releases its locks, even while visit is blocked, and returns ErrBlockedSession.
func (db *DB) Read(ctx context.Context, query Query, visit func([]driver.Value) error) error {
	return db.readWithSettings(ctx, query, nil, visit)
}

// readWithSettings is Read after SET LOCAL of each of settings, which are SQL such as "enable_nestloop = off".
func (db *DB) readWithSettings(ctx context.Context, query Query, settings []string, visit func([]driver.Value) error) error {
	options := transactionOptions{allowsRowSecurity: query.allowsRowSecurity, settings: settings, columnCheck: db.newColumnCheck(*query.getOrigin())}
	err := db.runTransaction(ctx, options, func(tx *transaction) error {
		// Tables that only a function reads are not locked until the query has run.
		if err := tx.checkSubscribedTables(); err != nil {
			return err
		}
		err := tx.readRows(query, func(row []driver.Value) error {
			if err := visit(row); err != nil {
				return finalError{err}
			}
			return nil
		})
		if err != nil {
			return err
		}
		return tx.checkSubscribedTables()
	})
	if query.dependsOnPlan && isUndefinedName(err) {
		return fmt.Errorf("%w: %w", ErrSchemaChanged, err)
	}
	return err
}

// ReadValue returns the first value of a query's only row.
func ReadValue[T bool | int64 | string](ctx context.Context, db *DB, query Query) (T, error) {
	var value sql.Null[T]
	err := db.Read(ctx, query, func(row []driver.Value) error { return value.Scan(row[0]) })
	return value.V, err
}

// withConn calls use with the connection, and ensures that it returns even if the server is unresponsive.
func (db *DB) withConn(ctx context.Context, use func(context.Context, *sql.Conn) error) error {
	ctx, stop := db.startWatchdog(ctx)
	defer stop()
	if pending := db.pendingRollback.Swap(nil); pending != nil {
		pending.finish()
	}
	conn, err := db.pool.Conn(ctx)
	if err == nil {
		err = use(ctx, conn)
		conn.Close()
	}
	return db.wrapError(ctx, err)
}

// getAddress names the host in use, for messages.
func (db *DB) getAddress() string {
	if current := db.connector.current.Load(); current != nil {
		return current.host.Address
	}
	return "an unknown address"
}
