package runner

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/lock"
)

// supersessionCheckTimeout bounds the reads that classify a lost lease.
const supersessionCheckTimeout = time.Second

// ErrSuperseded is wrapped by the error of a run whose lease a switch has taken.
var ErrSuperseded = errors.New("stopped because the job's values switch at a window's start or end")

func isSwitchHolder(holder string) bool {
	return strings.HasSuffix(holder, formatHolderSuffix(state.Switchover))
}

// acquireLeaseOnce makes one attempt. A switch cannot wait, so it revokes the lease of any run but another switch.
func (a *attempt) acquireLeaseOnce(ctx context.Context, holder string) (*lock.Lease, error) {
	locker := lock.New(a.Cache, lock.Options{
		Prefix: string(a.Cache.Names), TTL: cmp.Or(a.options.LeaseTTL, a.GetConfig().Lease), LeaseClient: a.stateClient,
	})
	lease, err := locker.Acquire(ctx, a.run.Job, holder)
	if heldErr, isHeld := errors.AsType[*lock.HeldError](err); isHeld && a.run.Switch != nil && !isSwitchHolder(heldErr.Holder) {
		// Another replica may have made the switch, and the holder may be the load that settles it.
		record, err := a.Store.ReadJobRecord(ctx, a.run.Job)
		if err == nil && record.HasSwitched(a.run.Switch.Moment) {
			err = ErrNotDue
		}
		if err != nil {
			return nil, err
		}
		if err := locker.Revoke(ctx, a.run.Job, heldErr.Holder); err != nil {
			return nil, err
		}
		return locker.Acquire(ctx, a.run.Job, holder)
	}
	return lease, err
}

// checkSuperseded reports whether the run lost its lease to a switch. A switch is
// recorded before it releases the lease, so one of the two reads finds it.
func (a *attempt) checkSuperseded(ctx context.Context) bool {
	if !a.storedState.Job.HasParamFrom(jobs.EffectiveTime) || a.run.Purpose == state.Switchover {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, supersessionCheckTimeout)
	defer cancel()
	if holders, err := a.NewLocker().ReadHolders(ctx, []string{a.run.Job}); err != nil || isSwitchHolder(holders[a.run.Job]) {
		return err == nil
	}
	record, err := a.Store.ReadRecord(ctx, a.run.Job, a.target)
	earlierSwitch := a.storedState.Record.LastSwitch
	return err == nil && record.LastSwitch != nil && (earlierSwitch == nil || !earlierSwitch.CompletedAt.Equal(record.LastSwitch.CompletedAt))
}

// applySwitch makes a settling load due. The service logs and retries a failed switch, and readiness reports it as late.
func (s *runState) applySwitch(record *state.Record) (isHistoryEntry bool) {
	if s.run.Outcome != state.OK {
		return false
	}
	record.LastSwitch, record.SwitchFailure, record.ValuesChangedAt = s.run.Switch, nil, s.run.Switch.EffectiveTime
	return true
}

// settleSwitch follows a successful, full load.
func (s *runState) settleSwitch(record *state.Record, input schedule.Input) {
	if s.isAfterSwitch {
		record.ValuesChangedAt = s.run.EffectiveTime
	}
	if input.HasEffectiveTime {
		record.StartedWindowCount = input.CountStartedWindows(s.run.EffectiveTime)
		if record.StartedWindowCount == 0 && s.run.EventParamsDigest == "" {
			record.KeyCountOutsideWindows = s.run.KeyCount
		}
	}
	if record.HasUnsettledSwitch() && (s.run.EffectiveTime.IsZero() || !s.run.EffectiveTime.Before(record.LastSwitch.EffectiveTime)) {
		settled := *record.LastSwitch
		settled.IsSettled, record.LastSwitch = true, &settled
	}
}

// applySwitchState follows the binding of env.EffectiveTime. A result may have another size after a switch, so it also limits the
// shrink guard's baseline.
func (env *Env) applySwitchState(storedState StoredJobState, options Options) {
	input, record := storedState.BuildScheduleInput(), storedState.Record
	if !input.HasEffectiveTime {
		return
	}
	env.NextSwitch, env.ValuesChangedAt = input.FindNextSwitch(env.EffectiveTime), record.ValuesChangedAt
	mayBeRolledBack := readsProof(storedState.Job, options) && input.MayHaveRestoredValues() && (record.LastSuccess == nil || !record.ValuesChangedAt.IsZero())
	env.IsAfterSwitch = !env.hasOverriddenParams && (input.IsAfterSwitch(env.EffectiveTime) || mayBeRolledBack)
	if last := record.LastSuccess; !env.hasOverriddenParams {
		env.KeyListLostAt = record.KeyListLostAt
		env.ExpectsKeyList = env.IsAfterSwitch || last != nil && (last.ExpiresTo.IsZero() || env.EffectiveTime.Before(last.ExpiresTo))
	}

	if record.HasUnsettledSwitch() {
		env.limitShrinkBaseline(record.LastSwitch.KeyCount)
	}
	// The tables of a withdrawn window are corrected, so the query no longer gives the rows for that window.
	// A window that was only extended or shortened is still open, and keeps its rows.
	isWindowWithdrawn := input.CountStartedWindows(env.EffectiveTime) < max(record.StartedWindowCount, 1)
	if isWindowWithdrawn && (input.HasCancelledValues(env.EffectiveTime) || input.HasEditedWindow) {
		env.limitShrinkBaseline(record.KeyCountOutsideWindows)
	}
	// A restored key list has the size of an earlier result.
	if mayBeRolledBack && record.LastSuccess != nil {
		env.limitShrinkBaseline(record.LastSuccess.Keys)
	} else if mayBeRolledBack {
		env.UnswitchedTime = storedState.UnrecordedLoadTime
	}
	switch moment := input.FindPendingSwitch(schedule.MinTime(time.Now(), env.EffectiveTime)); {
	case moment.IsZero() || moment.After(env.EffectiveTime):
	case options.At.IsZero():
		env.UnswitchedTime = input.EffectiveTime
	default:
		env.limitShrinkBaseline(0)
	}
}

// readsProof reports whether a run with options sets StoredJobState.IsProven.
func readsProof(job *jobs.Job, options Options) bool {
	return options.Daemon != nil || options.Purpose == state.Load && job.HasParamFrom(jobs.EffectiveTime)
}

// buildDeadlinePolicy returns Env.deadlinePolicy.
func (r *Runner) buildDeadlinePolicy(storedState StoredJobState) *cache.DeadlinePolicy {
	job := storedState.Job
	if !job.HasParamFrom(jobs.EffectiveTime) {
		return nil
	}
	return &cache.DeadlinePolicy{
		JobName: job.Name, HasFollower: job.Follow != nil, RecordedDeadline: storedState.Record.BatchDeadline,
		RecordDeadline: func(ctx context.Context, deadline time.Time) error {
			return r.recordBatchDeadline(ctx, job.Name, deadline)
		},
		ReadNextSwitch: func(ctx context.Context, t time.Time) time.Time {
			stored := StoredJobState{Job: r.getReloadedJob(job)}
			stored.Controls, _ = r.Store.ReadControls(ctx) // with an error, it returns the last known controls
			return stored.BuildScheduleInput().FindNextSwitch(t)
		},
	}
}

// errDeadlineRecorded ends an update that would not change the record.
var errDeadlineRecorded = errors.New("the record has the deadline or a later one")

func (r *Runner) recordBatchDeadline(ctx context.Context, jobName string, deadline time.Time) error {
	_, err := r.Store.UpdateJobRecord(ctx, jobName, func(record *state.Record) error {
		if !deadline.After(record.BatchDeadline) {
			return errDeadlineRecorded
		}
		record.BatchDeadline = deadline.UTC()
		return nil
	})
	if errors.Is(err, errDeadlineRecorded) {
		return nil
	}
	return err
}

// NewDeadlinePolicy returns the policy for writing the values of env.EffectiveTime; nil without an effective_time param.
func (env *Env) NewDeadlinePolicy() *cache.DeadlinePolicy {
	if env.deadlinePolicy == nil {
		return nil
	}
	policy := *env.deadlinePolicy
	policy.EffectiveTime = env.EffectiveTime
	return &policy
}

// ListNextSwitchEnvs returns a copy of env for each query that gives values for NextSwitch.
// The first has env's params. Under an event's params, the second has those of the jobs file.
func (env *Env) ListNextSwitchEnvs() []*Env {
	next := env.WithEffectiveTime(env.NextSwitch).WithShrinkBaseline(0)
	if !env.HasEventParams {
		return []*Env{next}
	}
	return []*Env{next, next.WithFileParams()}
}

// WithFileParams returns a copy of env with the params of the jobs file in place of an event's.
func (env *Env) WithFileParams() *Env {
	changed := *env
	changed.Job, changed.ResumeToken, changed.prefetch = env.Job.WithDeclaredConstants(), "", nil
	changed.IsPartial, changed.HasEventParams, changed.hasOverriddenParams = false, false, false
	return &changed
}
