package load

import (
	"context"
	"sync"

	"github.com/preheat/preheat/internal/source"
)

// connectionPool holds a loader's connections to PostgreSQL, each of which is acquired for one transaction.
type connectionPool struct {
	first *source.DB
	idle  chan *source.DB

	// cancelGrowth is nil until openConnections is called.
	cancelGrowth context.CancelFunc
	growth       sync.WaitGroup
}

func newConnectionPool(db *source.DB) *connectionPool {
	p := &connectionPool{first: db, idle: make(chan *source.DB, maxConcurrentParts)}
	p.idle <- db
	return p
}

// openConnections opens the other connections in the background. One that the server refuses only makes the run slower.
func (p *connectionPool) openConnections(ctx context.Context) {
	if p.cancelGrowth != nil {
		return
	}
	ctx, p.cancelGrowth = context.WithCancel(ctx)
	for range maxConcurrentParts - 1 {
		db := p.first.Clone()
		p.growth.Go(func() {
			if db.Ping(ctx) != nil {
				db.Close()
				return
			}
			p.idle <- db
		})
	}
}

// withConnection calls use with an idle connection.
func (p *connectionPool) withConnection(ctx context.Context, use func(*source.DB) error) error {
	select {
	case db := <-p.idle:
		defer func() { p.idle <- db }()
		return use(db)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// close must follow the last use.
func (p *connectionPool) close() {
	if p.cancelGrowth != nil {
		p.cancelGrowth()
	}
	p.growth.Wait()
	for len(p.idle) > 0 {
		(<-p.idle).Close()
	}
}

// queryWithRetry calls use with a connection that has seen every earlier commit, again after a transient error.
func (l *Loader) queryWithRetry(ctx context.Context, use func(*source.DB) error) error {
	return source.Retry(ctx, l.Log, func() error { return l.queryOnce(ctx, use) })
}

func (l *Loader) queryOnce(ctx context.Context, use func(*source.DB) error) error {
	return l.connections.withConnection(ctx, func(db *source.DB) error {
		if err := db.WaitForReplay(ctx); err != nil {
			return err
		}
		return use(db)
	})
}
