package load

import (
	"context"

	"github.com/preheat/preheat/jobs"
)

// WithFileParams returns a loader with the params of the jobs file in place of an event's. It shares l's connections.
func (l *Loader) WithFileParams() *Loader {
	loader := *l
	loader.Env, loader.strategy = l.Env.WithFileParams(), readStrategy{}
	return &loader
}

// reloadUnselectedKeys follows a run under an event's params. It passes a run of the
// job's other keys to work, with the params of the jobs file, and adds its counts to r.Result.
func (r *Run) reloadUnselectedKeys(ctx context.Context, work func(*Run) error) (hasTimedOutBatch bool, err error) {
	if r.unselectedKeys == nil {
		return false, nil
	}
	// A run of some keys has no shrink guard, and no row under either set of params may mean a truncated table.
	if r.Job.Refresh != nil && r.Result.RowCount == 0 {
		counts, err := r.WithFileParams().Scan(ctx, Scan{SkipsInvalidRows: true, keysOnly: true}, func(*Item) error { return nil })
		if err != nil || counts.Rows == 0 {
			return false, err
		}
	}
	err = r.unselectedKeys.forEachChunk(maxChunkKeys, func(chunk *KeyIndex) error {
		reload, err := Execute(ctx, r.Env.WithFileParams(), chunk.selectKeys(acceptAll), work)
		hasTimedOutBatch = hasTimedOutBatch || reload.HasTimedOutBatch
		r.updateResult(func(result *jobs.Result) {
			result.WrittenCount += reload.WrittenCount
			result.PrunedCount += reload.PrunedCount
		})
		return err
	})
	return hasTimedOutBatch, err
}
