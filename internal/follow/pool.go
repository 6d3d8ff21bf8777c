package follow

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// maxPoolSize bounds the connections that the followers of one database share for snapshots, lookups and the catalog.
const maxPoolSize = 4

// connectionPool opens connections as they are needed.
type connectionPool struct {
	settings jobs.Postgres
	permits  *semaphore.Weighted

	mu   sync.Mutex
	idle []*source.DB
}

// withDB calls use, which must be idempotent, and repeats it after a transient error.
func (p *connectionPool) withDB(ctx context.Context, use func(*source.DB) error) error {
	if err := p.permits.Acquire(ctx, 1); err != nil {
		return err
	}
	defer p.permits.Release(1)
	db := p.takeDB()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.idle = append(p.idle, db)
	}()
	return source.Retry(ctx, nil, func() error { return use(db) })
}

func (p *connectionPool) takeDB() (db *source.DB) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == 0 {
		return source.Open(p.settings)
	}
	db, p.idle = p.idle[len(p.idle)-1], p.idle[:len(p.idle)-1]
	return db
}

// closeIdleConnections closes the connections that are not in use. The pool stays usable.
func (p *connectionPool) closeIdleConnections() {
	p.mu.Lock()
	idle := p.idle
	p.idle = nil
	p.mu.Unlock()
	for _, db := range idle {
		db.Close()
	}
}
