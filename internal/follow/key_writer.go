package follow

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/lock"
)

const (
	// envPollInterval is how often a session looks for new params, windows and limits.
	envPollInterval = time.Second
	// rereadDelay precedes the repetition of a batch, since the follower's effective time may lag the clock that refused it.
	rereadDelay = 5 * time.Millisecond
	// minCompactionCount is the least number of entries that a follower adds to the key list before a run must compact it.
	minCompactionCount = 100_000
)

// keyWriter updates single keys under the follower's term.
type keyWriter struct {
	*follower
	lease  *lock.Lease
	claims *cache.Claims
	env    *runner.Env
	// envReadAt is when env was read, from config and controlsRevision.
	envReadAt        time.Time
	config           *jobs.Config
	controlsRevision int
	// loader keeps the windows and limits of the env that it was opened with.
	loader runner.KeyLoader
	// listEntryCount counts the entries that closed loaders have added to the key list.
	listEntryCount int64
	// deletesOnlyFills is true if the tuples come from Mapping.FillPaths, in which case reloads update the job's own keys.
	deletesOnlyFills bool
}

// openKeyWriter also releases the claims of a former leader.
func openKeyWriter(ctx context.Context, f *follower, lease *lock.Lease) (*keyWriter, error) {
	w := &keyWriter{follower: f, lease: lease, claims: cache.NewClaims(f.runner.Cache, state.BuildFollowName(f.job))}
	if err := w.updateEnv(ctx); err != nil {
		return nil, err
	}
	return w, w.claims.ClaimKeys(ctx, w.env.Fence, nil, 0)
}

// updateEnv reads the job's params, and closes a loader whose windows or limits may be outdated.
func (w *keyWriter) updateEnv(ctx context.Context) error {
	controls, err := w.runner.Store.ReadControls(ctx)
	if err != nil {
		return err
	}
	env, err := w.runner.ReadEnv(ctx, w.getJob(), runner.Options{})
	if err != nil {
		return err
	}
	if env.Config != w.config || controls.Revision != w.controlsRevision {
		w.config, w.controlsRevision = env.Config, controls.Revision
		w.closeLoader()
	}
	if w.loader != nil {
		env.RateLimiter = w.env.RateLimiter
	}
	primaryConfig := *env.Config
	primaryConfig.Databases = maps.Clone(primaryConfig.Databases)
	primaryConfig.Databases[w.job.Database] = w.database
	env.Config, env.Fence, env.LeaseContext = &primaryConfig, cache.Fence{Key: w.lease.TokenKey(), Term: w.lease.Token()}, w.lease.Context()
	env.IsPartial = false // the keys belong on the job's own list, also under an event's params
	w.env, w.envReadAt = env, time.Now()
	return nil
}

func (w *keyWriter) closeLoader() {
	if w.loader != nil {
		w.listEntryCount += w.loader.CountListEntries()
		w.loader.Close()
		w.loader = nil
	}
}

// needsCompaction is true, once, when created and deleted keys have doubled the job's key list.
func (w *keyWriter) needsCompaction() bool {
	if w.loader == nil || w.listEntryCount+w.loader.CountListEntries() < max(w.env.LastRowCount, minCompactionCount) {
		return false
	}
	w.listEntryCount = -w.loader.CountListEntries()
	return true
}

// writeKeys repeats a batch that was refused because the job's values have switched. isChange is false for a recheck.
func (w *keyWriter) writeKeys(ctx context.Context, keyTuples []tuple, isChange bool) error {
	for len(keyTuples) > 0 {
		if err := w.writeBatch(ctx, keyTuples, isChange); !errors.Is(err, cache.ErrValuesOutdated) {
			return err
		}
		if err := retry.Sleep(ctx, rereadDelay); err != nil {
			return err
		}
	}
	return nil
}

func (w *keyWriter) writeBatch(ctx context.Context, keyTuples []tuple, isChange bool) (err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, w.env.Job.Timeout, runner.ErrTimeout)
	defer cancel()
	if w.loader == nil {
		if w.loader, err = w.kind.OpenKeyLoader(ctx, w.env); err != nil {
			return err
		}
	}
	tuples := make([][]string, len(keyTuples))
	for i, keyTuple := range keyTuples {
		tuples[i] = keyTuple.splitValues()
	}
	keys := w.loader.ListKeys(tuples)
	if deleter, canDelete := w.loader.(runner.FillDeleter); canDelete && w.deletesOnlyFills {
		// There is no claim, since a reload skips claimed keys.
		return cmp.Or(deleter.DeleteFills(ctx, w.env, keys), w.notifyReaders(ctx, keys, func(redis.Pipeliner) {}))
	}
	if err := w.env.RateLimiter.Wait(ctx, len(keyTuples)); err != nil {
		return err
	}
	if len(keys) == 0 {
		return w.applyKeys(ctx, tuples)
	}
	if isChange {
		if err := w.logChanges(ctx, keys...); err != nil {
			return err
		}
	}
	if err := w.claims.ClaimKeys(ctx, w.env.Fence, keys, w.env.Config.Lease); err != nil {
		return err
	}
	return cmp.Or(w.applyKeys(ctx, tuples), w.notifyReaders(ctx, keys, func(pipe redis.Pipeliner) {
		w.claims.QueueRelease(ctx, pipe)
		if w.job.HasParamFrom(jobs.HotKeys) {
			cache.NewWriteLog(w.runner.Cache, w.job.Name).QueueAppend(ctx, pipe, keys)
		}
	}))
}

// notifyReaders discards the readers' loads of keys that are in progress, and makes in-process tiers drop the keys.
// queueCommands adds the first commands of its pipeline.
func (w *keyWriter) notifyReaders(ctx context.Context, keys []string, queueCommands func(redis.Pipeliner)) error {
	client := w.runner.Cache
	return client.Retry(ctx, func() error {
		_, err := client.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			queueCommands(pipe)
			for _, key := range keys {
				pipe.Unlink(ctx, client.Names.BuildMutexKey(key))
				pipe.Publish(ctx, client.Names.BuildInvalidationChannel(), key)
			}
			return nil
		})
		return err
	})
}

// applyKeys advances the effective time, if the job has one, to the current time.
func (w *keyWriter) applyKeys(ctx context.Context, tuples [][]string) error {
	env := w.env
	if !env.EffectiveTime.IsZero() {
		env = env.WithEffectiveTime(env.EffectiveTime.Add(time.Since(w.envReadAt)))
	}
	return w.loader.ApplyKeys(ctx, env, tuples)
}
