package runner

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/ratelimit"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/jobs"
)

// WorkFunc executes one run. With an error, its Result is still valid and counts the work done until then.
type WorkFunc func(ctx context.Context, env *Env) (jobs.Result, error)

// ErrRefused is wrapped by the error of a run that will fail in the same way
// until an operator acts, so that a daemon does not retry it in a loop.
var ErrRefused = errors.New("refused")

// Env holds the dependencies and parameters of one run.
type Env struct {
	Config *jobs.Config
	// Job has the values of its params bound.
	Job   *jobs.Job
	Cache *redisconn.Client
	// Fence is zero for work that writes nothing and so holds no lease.
	Fence cache.Fence
	// LeaseContext ends when the lease is lost, but not on a timeout or a signal, so that a cancelled run can clean up.
	LeaseContext context.Context
	// Windows are the times in which the job's keys must not expire.
	Windows schedule.Calendars
	// CancelledWindows are the job's cancelled one-off preloads.
	CancelledWindows []schedule.Window
	// ReadWindows returns Windows and CancelledWindows as they are now. It is nil if they cannot change.
	ReadWindows func(context.Context) (windows schedule.Calendars, cancelled []schedule.Window, err error)
	// ListLiveFilterKeys returns the filter keys in the jobs files of all live daemons. It may be nil.
	ListLiveFilterKeys func(context.Context) ([]string, error)
	RateLimiter        *ratelimit.Limiter
	Log                *slog.Logger
	// LastRowCount is the row count of the last successful, complete run; 0 if none is on record.
	LastRowCount int64
	// IsPartial is true if params were overridden, so the query returns only some of the job's rows.
	IsPartial bool
	// hasOverriddenParams is true if Options.Params changed a param, and HasEventParams if an open event did.
	hasOverriddenParams, HasEventParams bool
	// EffectiveTime is bound to the job's effective_time param. It is zero without one, unless Options.At is set.
	EffectiveTime time.Time
	// NextSwitch is the first start or end of a window after EffectiveTime; zero if the job's values will not switch.
	NextSwitch time.Time
	// IsAfterSwitch is true if no load has followed the last switch that was due. The job's keys
	// outside the query's result then have values from before it, so a run deletes or reloads them.
	IsAfterSwitch bool
	// UnswitchedTime is the effective time of the cached values if they may predate a switch that was not made; otherwise zero.
	UnswitchedTime time.Time
	// ValuesChangedAt and KeyListLostAt are those of the job's state.Record.
	ValuesChangedAt, KeyListLostAt time.Time
	// ExpectsKeyList is true if the job switches, and keys that it wrote earlier may still exist.
	ExpectsKeyList bool
	// deadlinePolicy has no EffectiveTime. It is nil without an effective_time param.
	deadlinePolicy *cache.DeadlinePolicy
	// waitsForEarlierWrites makes OpenTarget wait for the deadlines of earlier terms.
	waitsForEarlierWrites bool
	// maxShrinkBaseline, if not nil, limits the size that the shrink guard compares a result with.
	maxShrinkBaseline *int64
	// rehearsalTime is Options.At.
	rehearsalTime time.Time
	// DataLossSuspected is true if a shard of a Cluster may have lost writes, or
	// applied late ones, since the last successful run began.
	DataLossSuspected bool
	// DefinitionChanged is true if the last successful run had another query, params or kind section.
	DefinitionChanged bool
	// ResumeToken is equal for two runs of a daemon if one may continue the other. It is empty for a manual run, which starts over.
	ResumeToken string
	// Force overrides the shrink guard, and the refusal to replace keys of another type.
	Force bool
	// Reseed rewrites the keys of an `overwrite: false` job.
	Reseed bool
	// prefetch may be nil.
	prefetch *prefetch
}
