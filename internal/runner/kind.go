package runner

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/jobs"
)

// Kind implements one kind of job. Each has its own package, and internal/cli lists them.
type Kind interface {
	// CheckJob checks the job against its servers, without reading rows.
	CheckJob(ctx context.Context, env *Env) error
	// EstimateRun predicts the memory and the duration of a run.
	EstimateRun(ctx context.Context, env *Env) (Estimate, error)
	// DryRun fails where Run would, and writes nothing.
	DryRun(ctx context.Context, env *Env) (jobs.Result, error)
	Run(ctx context.Context, env *Env) (jobs.Result, error)
	// Verify compares Redis with the query, and sets Result.Check. Differences are not an error.
	Verify(ctx context.Context, env *Env, options VerifyOptions) (jobs.Result, error)
}

// Pruner is a Kind that writes keys with no TTL.
type Pruner interface {
	// Prune deletes those of a job with env.Job's name, which may have only a name, or another kind by now.
	Prune(ctx context.Context, env *Env, options PruneOptions) (jobs.Result, error)
}

// KeyReloader is a Kind that can reload some of a job's keys.
type KeyReloader interface {
	// ReloadKeys makes the keys and their backup copies equal to their rows, and deletes those that have none. If no row
	// could give one of them, it writes nothing and returns an *InvalidKeyError.
	ReloadKeys(ctx context.Context, env *Env, keys []string) (jobs.Result, error)
	// DryRunReload returns samples of what ReloadKeys would write and delete. It writes nothing.
	DryRunReload(ctx context.Context, env *Env, keys []string) (jobs.Result, error)
}

// InvalidKeyError means that keys[Index] does not fit the job's key template.
type InvalidKeyError struct {
	Index         int
	Key, Template string
}

func (e *InvalidKeyError) Error() string {
	return fmt.Sprintf("key %.200q does not fit the job's key template %q", e.Key, e.Template)
}

// FilterKind is a Kind whose one key can be checked directly, and receives new IDs between runs.
type FilterKind interface {
	Kind
	// Probe must be cheap, and needs no lease and no database.
	Probe(ctx context.Context, client *redisconn.Client, job *jobs.Job) (FilterHealth, error)
	// ListOldFilterKeys returns, by job name, the filters that the jobs built under another key.
	ListOldFilterKeys(ctx context.Context, client *redisconn.Client, fileJobs []*jobs.Job) (map[string][]string, error)
	TopUp(ctx context.Context, env *Env) (jobs.Result, error)
	// CatchUp adds the IDs that a run could not wait for, once IsCatchUpReady is true.
	CatchUp(ctx context.Context, env *Env) (jobs.Result, error)
	IsCatchUpReady(ctx context.Context, env *Env) (bool, error)
	// FinishCatchUp follows a manual run, since there may be no daemon to call CatchUp. It updates result.
	FinishCatchUp(ctx context.Context, r *Runner, job *jobs.Job, result *jobs.Result) error
}

// Service is work that a daemon does continuously. Serve returns when ctx ends, and outlives any outage.
type Service interface {
	Serve(ctx context.Context, r *Runner)
}

// Kinds holds each Kind under the name that jobs.Job.Kind returns.
type Kinds map[string]Kind

// GetKind returns the kind of job.
func (k Kinds) GetKind(job *jobs.Job) Kind { return k[job.Kind()] }

// Prune calls every Pruner, since a job may have had any kind.
func (k Kinds) Prune(ctx context.Context, env *Env, options PruneOptions) (total jobs.Result, err error) {
	for _, name := range slices.Sorted(maps.Keys(k)) {
		if pruner, isPruner := k[name].(Pruner); isPruner {
			result, pruneErr := pruner.Prune(ctx, env, options)
			total.PrunedCount, total.Warnings = total.PrunedCount+result.PrunedCount, append(total.Warnings, result.Warnings...)
			for _, key := range result.DeletionSamples {
				total.AddDeletionSample(key)
			}
			err = errors.Join(err, pruneErr)
		}
	}
	return total, err
}

// FilterHealth is the state of a job's live filter. It contains no row data.
type FilterHealth struct {
	// RunCause is schedule.Heal, FilterFull or CatchUp if the job should run now, and RebuildReason says why.
	RunCause      schedule.Cause
	RebuildReason string
	// DeferredCatchUp, if not empty, names the open transactions whose IDs CatchUp has yet to add.
	DeferredCatchUp string
	// Filter is nil if there is none that preheat built.
	Filter *jobs.FilterStats
}

// PruneOptions say which of a job's keys with no TTL Prune deletes.
type PruneOptions struct {
	// RetiredOnly keeps the keys that the job maintains as it is now defined.
	RetiredOnly bool
	// LiveTemplates are key templates that a live daemon runs under the job's name. Their keys stay.
	LiveTemplates []string
	// DryRun writes nothing and needs no lease. The result has PrunedCount and DeletionSamples.
	DryRun bool
}

// VerifyOptions say how much to compare, and what to do about a difference.
type VerifyOptions struct {
	// Sample is how many keys or IDs to compare, chosen at random; 0 means all.
	Sample int
	Repair bool
	// ScansFills also compares the keys that the application has filled outside the job's result.
	ScansFills bool
	// OnFault, if not nil, is called sequentially with each missing or wrong key.
	OnFault func(key string)
}

// Estimate is what a run would take, found without writing the job's keys.
type Estimate struct {
	Rows int64 `json:"rows"`
	// Keys counts the keys that the run would leave, backup copies included.
	Keys int64 `json:"keys"`
	// Bytes is the Redis memory that the job needs at its peak.
	Bytes int64 `json:"bytes"`
	// Seconds is the time of a whole run, under the job's rate limits.
	Seconds float64 `json:"seconds"`
	// PeakExpiries is the most keys that would expire in one second.
	PeakExpiries int64 `json:"peak_expiries_per_second"`
	// ReadPath says how the query is read, and which index would help.
	ReadPath string `json:"read_path,omitempty"`
}
