package source

import (
	"context"
	"log/slog"

	"github.com/preheat/preheat/jobs"
)

// OpenQuery connects, and returns the columns of query. requiresPrimary has the effect of RequirePrimary.
func OpenQuery(ctx context.Context, settings jobs.Postgres, query Query, requiresPrimary bool, log *slog.Logger) (*DB, Columns, error) {
	db, err := Connect(ctx, settings)
	if err != nil {
		return nil, nil, err
	}
	// Without primary_url, the transaction of Describe checks the server.
	db.requiresPrimary.Store(requiresPrimary)
	var columns Columns
	err = Retry(ctx, log, func() (err error) {
		if requiresPrimary && db.primary != nil {
			if err := db.RequirePrimary(ctx); err != nil {
				return err
			}
		}
		columns, err = db.Describe(ctx, query)
		return err
	})
	if err != nil {
		db.Close()
		return nil, nil, err
	}
	return db, columns, nil
}
