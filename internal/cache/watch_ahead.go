package cache

import (
	"context"

	"github.com/preheat/preheat/internal/redisconn"
)

// WatchTermAhead leaves an idle connection that watches the term, which saves the first batch a round trip.
// After a failure, that batch sets its own watch.
func (t *Target) WatchTermAhead(ctx context.Context) {
	if w, isServerWriter := t.topology.(*serverWriter); isServerWriter {
		_ = w.WithConnection(ctx, w.watch, w.ensureWatch)
	}
}

// ensureWatch makes conn watch the term, unless it does.
func (w *serverWriter) ensureWatch(ctx context.Context, conn *redisconn.DedicatedConnection) error {
	if conn.Watched.Key != "" && conn.Watched == w.watch {
		return nil
	}
	pipe := conn.Pipeline()
	pipe.Do(ctx, "unwatch")
	return w.execAndWatch(ctx, conn, pipe)
}
