package switchover

import (
	"context"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
)

// A switch must not overwrite what the job's follower, or a reload, has written from a newer row:
//
//  1. Until just before the moment, it reads the keys in the change log again. After a reload it reads all rows, if there is time.
//  2. At the moment, the switch omits the keys that were logged since then, and reads them after its other writes.
//  3. From the moment on, it skips the keys that the follower claims, as a run does.

const (
	// changePollInterval is the delay between two reads of the change log.
	changePollInterval = 100 * time.Millisecond
	// listingMargin is the time before the moment that step 1 leaves for listing the keys.
	listingMargin = 50 * time.Millisecond
)

// readFollowedChanges returns no changes for a job without a follower.
func (t *task) readFollowedChanges(ctx context.Context, cursor cache.ChangeCursor) (cache.FollowedChanges, error) {
	if t.job.Follow == nil {
		return cache.FollowedChanges{}, nil
	}
	return cache.NewChangeLog(t.runner.Cache, state.BuildFollowName(t.job)).ReadChanges(ctx, cursor, max(time.Until(t.moment), 0)+t.readAheadTime)
}

// updateChanges is step 1. If it fails or is too slow, changes keeps its cursor, so that step 2 finds the keys.
func (t *task) updateChanges(ctx context.Context, changes *changeSet) {
	timeout := t.moment.Sub(changes.target.Now()) - listingMargin
	if t.job.Follow == nil || timeout <= 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var reread *changeSet
	followed, err := t.readFollowedChanges(ctx, changes.cursor)
	switch {
	case followed.HasUnknownKeys && changes.readDuration < timeout:
		if reread, err = t.readAhead(ctx); err == nil {
			*changes = *reread
		}
	case len(followed.Keys) > 0:
		if reread, err = t.rereadKeys(ctx, changes, followed.Keys); err == nil {
			changes.omitKeys(followed.Keys)
			changes.entries, changes.removedKeys = append(changes.entries, reread.entries...), append(changes.removedKeys, reread.removedKeys...)
			changes.cursor = followed.Cursor
		}
	}
	if err != nil && ctx.Err() == nil {
		t.log.Debug("cannot read followed changes ahead", "error", err)
	}
}

// rereadKeys returns the entries and the removals for keys, at the effective time of changes.
func (t *task) rereadKeys(ctx context.Context, changes *changeSet, keys []string) (reread *changeSet, err error) {
	only := &load.Selection{}
	for _, key := range keys {
		only.Add([]byte(key))
	}
	err = t.withLoader(ctx, changes.effectiveTime, func(ctx context.Context, loader *load.Loader) error {
		reread = &changeSet{effectiveTime: changes.effectiveTime, listedKeys: changes.listedKeys, isPartial: changes.isPartial, expiry: changes.expiry}
		digestsByKey := map[string]uint64{}
		if _, err := loader.Scan(ctx, load.Scan{Only: only, IgnoresRateLimit: true}, reread.newEntryCollector(snapshot{}, digestsByKey)); err != nil {
			return err
		}
		if err := loader.CheckUnlistedKeyTypes(ctx, reread.listUnlistedEntries()); err != nil {
			return err
		}
		reread.removedKeys, err = selectOwnKeys(ctx, loader, slices.DeleteFunc(slices.Clone(keys), func(key string) bool {
			_, hasRow := digestsByKey[key]
			return hasRow || t.job.Follow.IgnoresKey(key) && !changes.listedKeys.Contains([]byte(key))
		}))
		return err
	})
	return reread, err
}

func (c *changeSet) omitKeys(keys []string) {
	isOmitted := make(map[string]bool, len(keys))
	for _, key := range keys {
		isOmitted[key] = true
	}
	c.entries = slices.DeleteFunc(c.entries, func(entry cache.Entry) bool { return isOmitted[string(entry.Key)] })
	c.removedKeys = slices.DeleteFunc(c.removedKeys, func(key string) bool { return isOmitted[key] })
}

// writeFollowedJob is steps 2 and 3, and returns the number of deleted keys. It follows the
// moment, from which the follower writes only the new values. The cursor stays, so that it can be repeated.
func (t *task) writeFollowedJob(ctx context.Context, env *runner.Env, target *cache.Target, changes *changeSet) (deletedCount int, err error) {
	// The follower's current batch may have written the values from before the moment. If its rows have changed, it is in the log.
	claims := cache.NewClaims(t.runner.Cache, state.BuildFollowName(t.job)).BuildSwitchClaims()
	stop, err := target.SkipClaimedKeys(ctx, claims, env.Job.Timeout)
	if err != nil {
		return 0, err
	}
	defer stop(env.LeaseContext)
	followed, err := t.readFollowedChanges(ctx, changes.cursor)
	if err != nil {
		return 0, err
	}
	if len(followed.Keys) == 0 {
		return len(changes.removedKeys), changes.writeKeys(ctx, target)
	}
	changes.omitKeys(followed.Keys)
	if err := changes.writeKeys(ctx, target); err != nil {
		return 0, err
	}
	reread, err := t.rereadKeys(ctx, changes, followed.Keys)
	if err != nil {
		return 0, err
	}
	if err := reread.listKeys(ctx, target, env.Job); err != nil {
		return 0, err
	}
	return len(changes.removedKeys) + len(reread.removedKeys), reread.writeKeys(ctx, target)
}
