package bloomrebuild

import (
	"context"
	"database/sql/driver"

	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/source"
)

// idLoader adds the new IDs of a followed job as an application does, through the journal, so that no rebuild loses them.
type idLoader struct {
	*session
	keyQuery *source.KeyQuery
}

// OpenKeyLoader lets the daemon add single IDs of a followed job. A tuple has the columns of an item, in their order.
func (Kind) OpenKeyLoader(ctx context.Context, env *runner.Env) (runner.KeyLoader, error) {
	s, err := openSession(ctx, env)
	if err != nil {
		return nil, err
	}
	keyQuery, err := s.db.NewKeyQuery(ctx, s.query, s.itemTemplate.buildSelectList(), s.itemTemplate.columns)
	if err != nil {
		s.close()
		return nil, err
	}
	return idLoader{s, keyQuery}, nil
}

func (l idLoader) Close()                     { l.close() }
func (idLoader) ListKeys([][]string) []string { return nil }
func (idLoader) CountListEntries() int64      { return 0 }

func (l idLoader) ApplyKeys(ctx context.Context, env *runner.Env, tuples [][]string) error {
	var batch itemBatch
	err := l.retry(ctx, func() error {
		query, err := l.keyQuery.BuildQuery(ctx, l.db, env.Job.Params, tuples)
		if err != nil {
			return err
		}
		batch.reset()
		return l.db.Read(ctx, query, func(row []driver.Value) error {
			batch.addRow(&l.itemTemplate, row)
			return nil
		})
	})
	if err != nil {
		return err
	}
	return l.env.Cache.Retry(ctx, func() error { return l.live.Add(ctx, batch.appendTo(nil)...) })
}
