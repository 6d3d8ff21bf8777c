package runner

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// effectiveTimeLayout is valid input for timestamptz. Cast to timestamp or date, it gives the job's local time.
const effectiveTimeLayout = "2006-01-02 15:04:05.999999-07:00"

// bindParams is the only place that decides a run's params. In rising precedence they come from
// the jobs file or their `from` source, from the event that is open at startedAt, and from options.Params.
func (r *Runner) bindParams(ctx context.Context, env *Env, options Options, storedState StoredJobState, startedAt time.Time) error {
	job := storedState.Job
	if !options.At.IsZero() {
		startedAt, env.EffectiveTime = options.At, options.At
		// The values of a read-ahead are written later, and get their expiry then.
		if options.Purpose != state.Switchover {
			env.rehearsalTime = options.At
		}
	}
	event, eventParams := storedState.Controls.FindEventParams(job.Name, startedAt)
	eventJob, err := job.WithParams(eventParams)
	if err != nil {
		return fmt.Errorf("%w: apply the params of event %q: %w", ErrRefused, event.ID, err)
	}
	overriddenJob, err := eventJob.WithParams(options.Params)
	if err != nil {
		return err
	}
	env.hasOverriddenParams = !slices.Equal(overriddenJob.Params, eventJob.Params)
	env.HasEventParams = !slices.Equal(eventJob.Params, job.Params)
	// An event's rows may be a subset of the job's, so they prune nothing. A reload deletes only the keys that it was given.
	env.IsPartial = env.hasOverriddenParams || env.HasEventParams && options.Purpose != state.Reload

	params := overriddenJob.Params
	for i, param := range params {
		if params[i].Value, err = r.computeParamValue(ctx, env, param, options.Purpose); err != nil {
			return fmt.Errorf("compute param %q from %s: %w", param.Name, param.From, err)
		}
	}
	env.Job = job.WithBoundParams(params)
	env.applySwitchState(storedState, options)
	return nil
}

func (r *Runner) computeParamValue(ctx context.Context, env *Env, param jobs.Param, purpose state.Purpose) (value string, err error) {
	switch param.From {
	case jobs.HotKeys:
		return r.bindHotKeys(ctx, env, param, purpose)
	case jobs.EffectiveTime:
		if env.EffectiveTime.IsZero() {
			env.EffectiveTime, err = r.ReadRedisTime(ctx)
		}
		return formatEffectiveTime(env.EffectiveTime, env.Job), err
	default:
		return param.Value, nil
	}
}

func formatEffectiveTime(t time.Time, job *jobs.Job) string {
	return t.In(job.Location).Format(effectiveTimeLayout)
}

// ReadRedisTime returns the time on the cache's clock, by which values switch.
func (r *Runner) ReadRedisTime(ctx context.Context) (time.Time, error) {
	now, err := redisconn.RetryValue(ctx, r.Cache, func() (time.Time, error) { return r.Cache.Time(ctx).Result() })
	return now.UTC(), err
}

// WithEffectiveTime returns a copy of env whose query gives the values for t.
func (env *Env) WithEffectiveTime(t time.Time) *Env {
	changed, params := *env, slices.Clone(env.Job.Params)
	for i := range params {
		if params[i].From == jobs.EffectiveTime {
			params[i].Value = formatEffectiveTime(t, env.Job)
		}
	}
	changed.Job, changed.EffectiveTime = env.Job.WithBoundParams(params), t
	return &changed
}

// ShiftClock returns now, or in a rehearsal a clock that starts at Options.At.
func (env *Env) ShiftClock(now func() time.Time) func() time.Time {
	if env.rehearsalTime.IsZero() {
		return now
	}
	offset := env.rehearsalTime.Sub(now())
	return func() time.Time { return now().Add(offset) }
}
