package follow

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/preheat/preheat/jobs"
)

// unusedStreamTimeout keeps a stream while its only session restarts, since a new slot must wait for open transactions.
const unusedStreamTimeout = 3 * time.Second

// streamSet holds this process's one stream and one connection pool for each database.
type streamSet struct {
	ctx        context.Context
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	mu      sync.Mutex
	streams map[jobs.Postgres]*sharedStream
	pools   map[jobs.Postgres]*connectionPool
}

func newStreamSet(ctx context.Context) *streamSet {
	set := &streamSet{streams: map[jobs.Postgres]*sharedStream{}, pools: map[jobs.Postgres]*connectionPool{}}
	set.ctx, set.cancel = context.WithCancel(ctx)
	return set
}

// closeStreams must follow the end of all sessions.
func (set *streamSet) closeStreams() {
	set.cancel()
	set.goroutines.Wait()
	for _, pool := range set.pools {
		pool.closeIdleConnections()
	}
}

func (set *streamSet) getPool(settings jobs.Postgres) *connectionPool {
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.pools[settings] == nil {
		set.pools[settings] = &connectionPool{settings: settings, permits: semaphore.NewWeighted(maxPoolSize)}
	}
	return set.pools[settings]
}

// subscribeQueue returns once queue receives every later commit of the database. The caller must unsubscribe from a stream that is not nil.
func (set *streamSet) subscribeQueue(ctx context.Context, settings jobs.Postgres, queue *changeQueue) (*sharedStream, error) {
	pool := set.getPool(settings)
	set.mu.Lock()
	stream := set.streams[settings]
	if stream == nil || stream.ctx.Err() != nil {
		stream = newSharedStream(set.ctx, pool)
		set.streams[settings] = stream
		set.goroutines.Go(func() { stream.cancel(stream.runStream()) })
	}
	stream.addQueue(queue)
	set.mu.Unlock()
	select {
	case <-stream.started:
		return stream, nil
	case <-stream.ctx.Done():
		return stream, context.Cause(stream.ctx)
	case <-ctx.Done():
		return stream, context.Cause(ctx)
	}
}

func (set *streamSet) unsubscribeQueue(stream *sharedStream, queue *changeQueue) {
	stream.removeQueue(queue)
	time.AfterFunc(unusedStreamTimeout, func() {
		set.mu.Lock()
		defer set.mu.Unlock()
		if stream.isUnusedFor(unusedStreamTimeout) {
			stream.cancel(errors.New("the stream has no subscriber"))
		}
	})
}
