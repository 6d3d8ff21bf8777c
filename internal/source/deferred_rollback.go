package source

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"time"
)

// rollbackDelay is how long a finished transaction stays open, so that its ROLLBACK can share a round trip with the next BEGIN.
const rollbackDelay = 2 * time.Millisecond

// deferredRollback ends a transaction in the background. A rollback also undoes any setting that the query changed.
type deferredRollback struct {
	conn  *sql.Conn
	timer *time.Timer
	// done is closed when conn has been returned to the pool.
	done chan struct{}
}

func (db *DB) deferRollback(conn *sql.Conn) {
	pending := &deferredRollback{conn: conn, done: make(chan struct{})}
	pending.timer = time.AfterFunc(rollbackDelay, pending.execute)
	db.pendingRollback.Store(pending)
}

func (r *deferredRollback) execute() {
	defer close(r.done)
	defer r.conn.Close()
	_ = r.conn.Raw(func(raw any) error { // ErrBadConn drops the connection, which ends the transaction too
		if _, err := raw.(driver.ExecerContext).ExecContext(context.Background(), "ROLLBACK", nil); err != nil {
			return driver.ErrBadConn
		}
		return nil
	})
}

// finish returns once the transaction has ended. The caller must close the sockets if the server is unresponsive.
func (r *deferredRollback) finish() {
	if r.timer.Stop() {
		r.execute()
	}
	<-r.done
}

// acquireConn returns the connection. If isInTransaction is set, the caller must roll the previous transaction back.
func (db *DB) acquireConn(ctx context.Context) (conn *sql.Conn, isInTransaction bool, err error) {
	if err := ctx.Err(); err != nil {
		return nil, false, err
	}
	if pending := db.pendingRollback.Swap(nil); pending != nil {
		if pending.timer.Stop() {
			return pending.conn, true, nil
		}
		<-pending.done
	}
	conn, err = db.pool.Conn(ctx)
	return conn, false, err
}

// finishRollbackBeforeClose lets a pooler keep its server connection, which it drops if a client leaves in a transaction.
func (db *DB) finishRollbackBeforeClose() {
	if pending := db.pendingRollback.Swap(nil); pending != nil {
		defer time.AfterFunc(cancelTimeout, db.sockets.closeAll).Stop()
		pending.finish()
	}
}
