package invalidate

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/time/rate"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/retry"
)

const (
	pollInterval = 250 * time.Millisecond
	// visibilityTimeout is how long a claimed delete is hidden from other replicas. One that is not confirmed by then is due again.
	visibilityTimeout = 5 * time.Second
)

// Serve executes queued deletes until ctx ends, each at least once. Any
// number of replicas may run it, and it outlives any outage of Redis.
// It reloads the keys of refreshJobs, which may be nil, instead of deleting them.
func Serve(ctx context.Context, client redis.UniversalClient, names format.Names, log *slog.Logger, refreshJobs RefreshJobs) {
	s := &server{
		queue: queue{client, names}, refreshJobs: refreshJobs, log: log,
		logThrottle: rate.Sometimes{Interval: time.Minute}, pendingRequests: map[string][]*reloadRequest{},
	}
	defer s.goroutines.Wait()
	if refreshJobs != nil {
		s.goroutines.Go(func() { s.serveDeferredReloads(ctx) })
	}
	for ctx.Err() == nil {
		claimed, err := s.claimBatch(ctx, visibilityTimeout)
		if err == nil {
			err = s.executeClaim(ctx, claimed)
		}
		s.reportError(ctx, err)
		if len(claimed.members) < batchSize {
			_ = retry.WaitForTick(ctx, pollInterval) // the loop checks ctx
		}
	}
}

type server struct {
	queue
	// refreshJobs is nil if every key is deleted.
	refreshJobs RefreshJobs
	log         *slog.Logger
	logThrottle rate.Sometimes
	goroutines  sync.WaitGroup

	mu sync.Mutex
	// pendingRequests has an entry for a job while its serveRequests runs.
	pendingRequests map[string][]*reloadRequest
}

func (s *server) reportError(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil {
		s.logThrottle.Do(func() { s.log.Warn("a queued delete or reload failed, and will be retried", "error", err) })
	}
}

// executeClaim deletes what it can and confirms that. Keys that a refresh job may own
// are handled in the background, so that they delay no other delete.
func (s *server) executeClaim(ctx context.Context, claimed claimedBatch) error {
	if s.refreshJobs != nil && len(claimed.members) > 0 {
		s.reportError(ctx, s.refreshJobs.UpdateJobs(ctx))
	}
	var memberErr error
	var deletes, rejected []queuedDelete
	candidates := map[queuedDelete][]string{}
	for _, member := range claimed.members {
		key, isKnownVersion := format.ParseQueuedDelete(member)
		d := queuedDelete{member, claimed.score, key}
		switch jobNames := s.matchJobs(key); {
		case !isKnownVersion:
			memberErr = fmt.Errorf("read %s: member %.80q is not of version 1 or 2, and stays queued", s.names.BuildDeleteQueueKey(), member)
		case s.names.IsInternalKey(key):
			memberErr = fmt.Errorf("%q %w, and was removed from the queue", key, ErrOwnKey)
			rejected = append(rejected, d)
		case len(jobNames) > 0:
			candidates[d] = jobNames
		default:
			deletes = append(deletes, d)
		}
	}
	if len(candidates) > 0 {
		s.goroutines.Go(func() { s.reloadOrDelete(ctx, candidates) })
	}
	succeeded, err := s.deleteKeys(ctx, deletes)
	return errors.Join(memberErr, err, s.confirmDeletes(ctx, append(succeeded, rejected...)))
}

func (s *server) matchJobs(key string) []string {
	if s.refreshJobs == nil {
		return nil
	}
	return s.refreshJobs.MatchJobs(key)
}
