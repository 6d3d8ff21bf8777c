package follow

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/lock"
)

const (
	statusInterval = state.FollowStatusTTL / 3
	// maxLag is the lag from which a job is not ready.
	maxLag = 3 * time.Second
)

// statusTracker publishes the state.FollowStatus of one lease.
type statusTracker struct {
	*follower
	reloader              *reloader
	changeCount, keyCount atomic.Int64
	// signal asks for the status to be published at once.
	signal chan struct{}

	mu sync.Mutex
	// session is nil while none is running, and err is why; nil during a start.
	session *session
	err     error
}

func newStatusTracker(f *follower) *statusTracker {
	t := &statusTracker{follower: f, signal: make(chan struct{}, 1)}
	t.reloader = &reloader{follower: f, signal: make(chan struct{}, 1), onChange: func() { retry.SendSignal(t.signal) }, counts: map[string]int64{}}
	return t
}

func (t *statusTracker) setSession(s *session) { t.setState(s, nil) }

func (t *statusTracker) clearSession(err error) { t.setState(nil, err) }

func (t *statusTracker) setState(s *session, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.session, t.err = s, err
	retry.SendSignal(t.signal)
}

func (t *statusTracker) buildStatus() state.FollowStatus {
	status := state.FollowStatus{Leader: t.runner.Name, Definition: t.job.Digest(), ChangeCount: t.changeCount.Load(), KeyCount: t.keyCount.Load()}
	t.mu.Lock()
	s, err := t.session, t.err
	t.mu.Unlock()
	var lag time.Duration
	if s != nil { // the queue is read before the reloader, which a change passes to
		lag = max(s.stream.getLag(), computeAge(s.queue.getOldestChangeTime()))
	}
	reload, reloadTolerance := t.reloader.describeReloads(&status)
	status.LagSeconds = max(lag, computeAge(reload.changedAt)).Seconds()
	switch {
	case err != nil:
		status.State, status.Error = state.FollowDown, err.Error()
	case s == nil:
		status.State = state.FollowStarting
	case reload.reason != "" && !reload.reason.isRoutine():
		status.State = state.FollowReloading
	case lag > maxLag || computeAge(reload.changedAt) > maxLag+reloadTolerance:
		status.State = state.FollowBehind
	default:
		status.State = state.Following
	}
	return status
}

// computeAge returns 0 for the zero time.
func computeAge(t time.Time) time.Duration {
	if t.IsZero() {
		return 0
	}
	return time.Since(t)
}

// publishStatuses ignores errors: the status expires, which makes the job not ready.
func (t *statusTracker) publishStatuses(ctx context.Context, lease *lock.Lease) {
	for ctx.Err() == nil && lease.Err() == nil {
		_ = t.runner.Store.WriteFollowStatus(ctx, t.job, t.buildStatus())
		select {
		case <-ctx.Done():
		case <-time.After(retry.GetTickDelay(time.Now(), statusInterval)):
		case <-t.signal:
		}
	}
	// A successor's status may be deleted too, which it replaces within statusInterval.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = t.runner.Store.DeleteFollowStatus(ctx, t.job)
}
