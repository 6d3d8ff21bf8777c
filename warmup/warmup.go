// Package warmup preloads keys that expire: evenly, never inside a window, and
// without leaving a stale value behind.
package warmup

import (
	"context"
	"errors"
	"fmt"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

// ErrNeverSettles means that the query returns other rows each time.
var ErrNeverSettles = errors.New("settling dropped most keys")

// minKeysForDropCheck is the key count from which dropping most keys indicates a nondeterministic query.
const minKeysForDropCheck = 100

// Run loads all of a job's rows, and settles.
func (Kind) Run(ctx context.Context, env *runner.Env) (jobs.Result, error) {
	if !env.Job.Warmup.Overwrite {
		return seedKeys(ctx, env, env.Windows)
	}
	return loadKeys(ctx, env, nil)
}

// Verify compares Redis with the query. A repair is a run of the faulty keys, so it settles too.
func (Kind) Verify(ctx context.Context, env *runner.Env, options runner.VerifyOptions) (jobs.Result, error) {
	if !env.Job.Warmup.Overwrite {
		return verifySeededKeys(ctx, env, options)
	}
	return load.Verify(ctx, env, options, loadKeys)
}

// ReloadKeys implements runner.KeyReloader.
func (Kind) ReloadKeys(ctx context.Context, env *runner.Env, keys []string) (jobs.Result, error) {
	return loadKeys(ctx, env, load.SelectNamedKeys(env.Job, keys))
}

func loadKeys(ctx context.Context, env *runner.Env, only *load.Selection) (jobs.Result, error) {
	return load.Execute(ctx, env, only, func(run *load.Run) error {
		if err := run.OpenRegistry(ctx); err != nil {
			return err
		}
		err := run.LoadAndSettle(ctx, "loading", func(ctx context.Context, part *load.Part, writer *cache.BatchWriter, entries []cache.Entry) error {
			if env.Job.IsSettlingEnabled() {
				part.MarkWritten(entries, false)
			}
			return run.WriteEntries(ctx, writer, entries)
		})
		if err != nil {
			return err
		}
		return errors.Join(run.Finish(ctx), checkDroppedKeys(run))
	})
}

// checkDroppedKeys fails a run whose query returns other rows each time.
func checkDroppedKeys(run *load.Run) error {
	loadedCount, droppedCount := run.CountDroppedKeys()
	if loadedCount < minKeysForDropCheck || 2*droppedCount <= loadedCount {
		return nil
	}
	return fmt.Errorf("%w, %d of %d, because a second read of the query did not return their rows; "+
		"give a LIMIT a full ORDER BY without random(), or set `settle: false` if a stale value does no harm",
		ErrNeverSettles, droppedCount, loadedCount)
}
