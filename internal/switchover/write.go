package switchover

import (
	"context"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load"
	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/jobs"
)

// writeChanges applies c under env's fence, as soon as Redis's clock has reached its effective time.
// input has the job's windows, so that no batch has to read them.
func (t *task) writeChanges(ctx context.Context, env *runner.Env, c *changeSet, input schedule.Input) (result jobs.Result, err error) {
	target, err := env.OpenTarget(ctx)
	if err != nil {
		return result, err
	}
	target.DeadlinePolicy.EffectiveTime = c.effectiveTime
	target.DeadlinePolicy.ReadNextSwitch = func(_ context.Context, after time.Time) time.Time { return input.FindNextSwitch(after) }
	defer func() {
		result.WrittenCount, result.HasTimedOutBatch = target.GetWrittenCount(), target.HasTimedOutBatch()
	}()
	result.RowCount, result.KeyCount = c.rowCount, c.keyCount

	if err := c.omitForeignKeys(ctx, target, env.Job); err != nil {
		return result, err
	}
	if err := c.listKeys(ctx, target, env.Job); err != nil {
		return result, err
	}
	if err := target.WaitForSwitch(ctx); err != nil {
		return result, err
	}
	deletedCount := len(c.removedKeys)
	if t.job.Follow == nil {
		err = c.writeKeys(ctx, target)
	} else {
		deletedCount, err = t.writeFollowedJob(ctx, env, target, c)
	}
	if err == nil {
		result.PrunedCount = int64(deletedCount)
	}
	return result, err
}

// listKeys precedes writeKeys, so that the next load deletes the keys whose rows were deleted. It also opens the connections.
func (c *changeSet) listKeys(ctx context.Context, target *cache.Target, job *jobs.Job) error {
	registry, entries := load.NewKeyRegistry(target, job, keylist.ListName, c.getListOperation(job)), c.entries
	if c.isPartial {
		entries = c.listUnlistedEntries() // a listed key keeps the label that a run of the whole query gave it
	}
	return sendEntries(ctx, target, entries, func(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
		return writer.Write(ctx, nil, cache.WriteOptions{RegistryCommands: registry.BuildAddCommands(entries)})
	})
}

func (c *changeSet) writeKeys(ctx context.Context, target *cache.Target) error {
	err := sendEntries(ctx, target, c.entries, func(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
		if err := c.expiry.AssignExpiry(entries); err != nil {
			return err
		}
		return writer.Write(ctx, entries, cache.WriteOptions{})
	})
	if err != nil {
		return err
	}
	removedEntries := make([]cache.Entry, len(c.removedKeys))
	for i, key := range c.removedKeys {
		removedEntries[i].Key = []byte(key)
	}
	return sendEntries(ctx, target, removedEntries, cache.DeleteKeys)
}

func (c *changeSet) getListOperation(job *jobs.Job) keylist.Operation {
	switch {
	case job.Warmup == nil:
		return keylist.AddPersistent
	case c.isPartial:
		return keylist.AddPartial
	}
	return keylist.AddExpiring
}

// sendEntries passes copies of entries to handle, in concurrent batches.
func sendEntries(ctx context.Context, target *cache.Target, entries []cache.Entry, handle cache.Handler) error {
	stream := target.NewStream(ctx, handle)
	for i := range entries {
		if stream.Add(entries[i]) != nil {
			break // FlushAndClose returns the error
		}
	}
	return stream.FlushAndClose()
}
