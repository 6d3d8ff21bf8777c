package source

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lib/pq"

	"github.com/preheat/preheat/jobs"
)

// ErrRolledBack is wrapped by the error of a transaction that the server has refused.
var ErrRolledBack = errors.New("rolled back")

// ConnectToPrimary is Connect to primary_url if that is set. It refuses a replica.
func ConnectToPrimary(ctx context.Context, settings jobs.Postgres) (*DB, error) {
	if settings.PrimaryURL != "" {
		settings.URL, settings.URLFile, settings.PrimaryURL, settings.PrimaryURLFile = settings.PrimaryURL, settings.PrimaryURLFile, "", ""
	}
	db, err := Connect(ctx, settings)
	if err != nil {
		return nil, err
	}
	if err := db.RequirePrimary(ctx); err != nil {
		db.Close()
		return nil, err
	}
	return db, nil
}

// ExecuteTransaction commits statements in a read-write transaction, and returns the first row of the last one, or nil.
// Only package counter calls it. After an error other than ErrRolledBack, the transaction may have committed.
//
// The transaction is a single message, so a process that is suspended during it holds no lock.
func (db *DB) ExecuteTransaction(ctx context.Context, statements ...string) (firstRow []driver.Value, err error) {
	var isRolledBack bool
	err = db.withConn(ctx, func(ctx context.Context, conn *sql.Conn) error {
		begin := "SET TRANSACTION ISOLATION LEVEL READ COMMITTED READ WRITE; "
		if path := db.connector.current.Load().config.SearchPath; path != "" {
			begin += "SELECT set_config('search_path', " + pq.QuoteLiteral(path) + ", true); "
		}
		firstRow, err = readLastResult(ctx, conn, strings.Join(slices.Insert(statements, 0, begin), ""))
		reply, isReply := errors.AsType[*pq.Error](err)
		isRolledBack = isReply && !reply.Fatal() && reply.Code.Class() != "08" && ctx.Err() == nil
		return err
	})
	if isRolledBack {
		return nil, fmt.Errorf("%w: %w", ErrRolledBack, err)
	}
	return firstRow, err
}

// readLastResult reads to the end of the reply, since a deferred constraint fails after the last row.
func readLastResult(ctx context.Context, conn *sql.Conn, statements string) (firstRow []driver.Value, err error) {
	rows, err := conn.QueryContext(ctx, statements)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for hasResult := true; hasResult; hasResult = rows.NextResultSet() {
		for firstRow = nil; rows.Next(); {
			if firstRow != nil {
				continue
			}
			columns, _ := rows.Columns() // Scan reports closed rows
			firstRow = make([]driver.Value, len(columns))
			destinations := make([]any, len(columns))
			for i := range destinations {
				destinations[i] = (*any)(&firstRow[i])
			}
			if err := rows.Scan(destinations...); err != nil {
				return nil, err
			}
		}
	}
	return firstRow, errors.Join(rows.Err(), rows.Close())
}
