package follow

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/lock"
)

// The delay before a new session doubles within these bounds while sessions fail.
const minRetryDelay, maxRetryDelay = 100 * time.Millisecond, 3 * time.Second

// errSchemaChanged ends a session whose mapping may be outdated.
var errSchemaChanged = errors.New("a table, view, function or the publication changed")

// follower follows one job whenever this replica holds the follower's lease.
type follower struct {
	runner  *runner.Runner
	job     *jobs.Job
	kind    runner.FollowKind
	streams *streamSet
	// database has the primary as its URL.
	database jobs.Postgres
	log      *slog.Logger
}

// getJob returns the job as the jobs file has it now, which may differ from f.job in its triggers and limits.
func (f *follower) getJob() *jobs.Job {
	if job, err := f.runner.GetConfig().FindJob(f.job.Name); err == nil && job.Follow != nil && job.Digest() == f.job.Digest() {
		return job
	}
	return f.job
}

func (f *follower) followJob(ctx context.Context) {
	for ; ctx.Err() == nil; _ = retry.Sleep(ctx, pollInterval) {
		lease, err := f.acquireLease(ctx)
		if err != nil {
			continue // another replica has it, or the daemon reports that Redis is down
		}
		f.runSessions(ctx, lease)
		lease.Release()
	}
}

func (f *follower) acquireLease(ctx context.Context) (*lock.Lease, error) {
	target, err := f.runner.Store.ResolveTarget(ctx, f.job.GetKeyTemplate())
	if err != nil {
		return nil, err
	}
	locker, name := f.runner.NewLocker(), fmt.Sprint(state.BuildFollowName(f.job), "/", target.CacheIndex)
	// One read is cheaper than a failed acquisition, which a standby replica repeats indefinitely.
	if holders, err := locker.ReadHolders(ctx, []string{name}); err != nil || holders[name] != "" {
		return nil, errors.Join(err, &lock.HeldError{Job: name, Holder: holders[name]})
	}
	return locker.Acquire(ctx, name, f.runner.Name)
}

// runSessions runs one session after another, until ctx or the lease ends.
func (f *follower) runSessions(parent context.Context, lease *lock.Lease) {
	ctx, cancel := context.WithCancel(lease.Context())
	defer cancel()
	defer context.AfterFunc(parent, cancel)()
	status := newStatusTracker(f)
	defer startGoroutine(ctx, func(ctx context.Context) { status.publishStatuses(ctx, lease) })()
	defer startGoroutine(ctx, status.reloader.runReloads)()

	reason, lastMessage := reasonStart, ""
	for delay := minRetryDelay; ; delay = min(2*delay, maxRetryDelay) {
		startedAt := time.Now()
		err := f.runSession(ctx, &session{follower: f, lease: lease, status: status}, reason)
		if panicErr, isPanic := errors.AsType[*recovery.PanicError](err); isPanic {
			f.log.Error("recovered from a panic", "panic", panicErr.Message, "stack", panicErr.Stack)
		}
		if parent.Err() != nil {
			return
		}
		if ctx.Err() != nil || errors.Is(err, lock.ErrLost) {
			f.log.Warn("the follower lost its lease")
			f.repairLateWrites(parent, status.reloader)
			return
		}
		if time.Since(startedAt) > 10*maxRetryDelay || errors.Is(err, errSchemaChanged) {
			delay, lastMessage = minRetryDelay, ""
		}
		if reason = reasonGap; errors.Is(err, errSchemaChanged) {
			reason = reasonSchema
			status.clearSession(nil)
			f.log.Info("restarting the follower", "reason", err)
		} else if status.clearSession(err); err.Error() != lastMessage {
			lastMessage = err.Error()
			f.log.Error("the job's changes are not followed", "error", err)
		}
		if retry.Sleep(ctx, delay) != nil {
			return
		}
	}
}

func (f *follower) runSession(ctx context.Context, s *session, reason reloadReason) (err error) {
	defer recovery.CapturePanic(&err)
	defer s.closeSession()
	if err := s.openSession(ctx); err != nil {
		if reason == reasonSchema { // such as a new partition that is not published: its rows are due all the same
			s.status.reloader.requestReload(reason, time.Now())
		}
		return err
	}
	return s.followChanges(ctx, reason)
}

// repairLateWrites has the job reloaded on a Cluster, where a write cannot check the term and may follow the successor's.
func (f *follower) repairLateWrites(ctx context.Context, reloader *reloader) {
	if !f.runner.Cache.IsCluster() {
		return
	}
	if _, err := reloader.requestRun(ctx); err != nil {
		f.log.Error("cannot request the reload after a lost lease; run the job", "error", err)
	}
}
