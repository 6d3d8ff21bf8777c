package switchover

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load"
	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// changeSet is the difference between a job's values at two effective times.
type changeSet struct {
	// entries are the keys that are new or have other rows, without their expiry.
	entries     []cache.Entry
	removedKeys []string
	// listedKeys are the keys that the job had written at the time of the read.
	listedKeys *keylist.Keys
	// cursor is the position in the follower's change log from before the last read.
	cursor cache.ChangeCursor
	// effectiveTime is the time that entries are for. rowCount and keyCount are the size of the whole result at that time.
	effectiveTime      time.Time
	rowCount, keyCount int64
	isPartial          bool
	expiry             *load.Expiry
	// target has Redis's clock.
	target       *cache.Target
	readDuration time.Duration
}

// snapshot holds the digest of each key's rows at one effective time.
type snapshot struct {
	digestsByKey map[string]uint64
	isPartial    bool
}

// readAhead compares the query's results for previousTime and for the moment, or for now if the moment has passed.
func (t *task) readAhead(ctx context.Context) (*changeSet, error) {
	if err := t.readPermits.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer t.readPermits.Release(1)
	startedAt := time.Now()
	followed, err := t.readFollowedChanges(ctx, "")
	if err != nil {
		return nil, err
	}
	listedKeys, err := keylist.ReadKeys(ctx, t.runner.Cache, t.job.Name)
	if err != nil {
		return nil, err
	}
	previous, err := t.readPreviousValues(ctx, listedKeys)
	if err != nil {
		return nil, err
	}
	now, err := t.runner.ReadRedisTime(ctx)
	if err != nil {
		return nil, err
	}
	changes := &changeSet{effectiveTime: schedule.MaxTime(t.moment, now), listedKeys: listedKeys}
	err = t.withLoader(ctx, changes.effectiveTime, func(ctx context.Context, loader *load.Loader) error {
		if err := loader.Target.CreateDeadlineSet(ctx); err != nil {
			return err
		}
		return changes.readDifference(ctx, loader, previous)
	})
	if err != nil {
		return nil, err
	}
	// A table that was emptied between the two reads must not be classified as rows that end at the moment.
	// A warm-up's keys may be missing, so it deletes them in either case.
	if len(changes.removedKeys) > 0 && t.job.Refresh != nil {
		if previous, err = t.readPreviousValues(ctx, listedKeys); err != nil {
			return nil, err
		}
		changes.removedKeys = slices.DeleteFunc(changes.removedKeys, func(key string) bool {
			_, hasRow := previous.digestsByKey[key]
			return !hasRow
		})
	}
	changes.cursor, changes.readDuration = followed.Cursor, time.Since(startedAt)
	return changes, nil
}

func (t *task) withLoader(ctx context.Context, effectiveTime time.Time, read func(context.Context, *load.Loader) error) error {
	_, err := t.runner.RunReadOnly(ctx, t.job, func(ctx context.Context, env *runner.Env) (jobs.Result, error) {
		loader, err := load.Open(ctx, env)
		if err != nil {
			return jobs.Result{}, err
		}
		defer loader.Close()
		return jobs.Result{}, read(ctx, loader)
	}, runner.Options{Purpose: state.Switchover, At: effectiveTime})
	return err
}

// readPreviousValues applies the shrink guard, since the size of this result becomes the baseline of the next one.
func (t *task) readPreviousValues(ctx context.Context, listedKeys *keylist.Keys) (previous snapshot, err error) {
	err = t.withLoader(ctx, t.previousTime, func(ctx context.Context, loader *load.Loader) error {
		previous = snapshot{digestsByKey: map[string]uint64{}, isPartial: loader.IsPartial}
		scan := load.Scan{SkipsInvalidRows: true}
		addDigest := func(item *load.Item) error {
			previous.digestsByKey[string(item.Key)] = item.Digest
			return nil
		}
		counts, err := loader.Scan(ctx, scan, addDigest)
		if err == nil && t.job.Refresh != nil {
			err = loader.CheckShrink(ctx, counts)
		}
		if err != nil {
			return err
		}
		return scanUnselectedKeys(ctx, loader, scan, listedKeys, previous.digestsByKey, addDigest)
	})
	return previous, err
}

// scanUnselectedKeys follows the scan that gave digestsByKey. If that had an event's
// params, it visits the other listed keys with the params of the jobs file.
func scanUnselectedKeys(ctx context.Context, loader *load.Loader, scan load.Scan, listedKeys *keylist.Keys, digestsByKey map[string]uint64, visit load.Visitor) error {
	if !loader.HasEventParams {
		return nil
	}
	scan.Only = &load.Selection{}
	for _, key := range listUnselectedKeys(loader.Job, listedKeys, digestsByKey) {
		scan.Only.Add([]byte(key))
	}
	if scan.Only.Len() == 0 {
		return nil
	}
	_, err := loader.WithFileParams().Scan(ctx, scan, visit)
	return err
}

// listUnselectedKeys returns the listed keys of the job's templates that are not in digestsByKey.
func listUnselectedKeys(job *jobs.Job, listedKeys *keylist.Keys, digestsByKey map[string]uint64) (keys []string) {
	for key := range listedKeys.All() {
		if _, isSelected := digestsByKey[string(key)]; !isSelected && job.MatchesKey(string(key)) {
			keys = append(keys, string(key))
		}
	}
	return keys
}

// newEntryCollector returns a visitor that adds each key to digestsByKey, and to c.entries unless previous has the same rows for it.
func (c *changeSet) newEntryCollector(previous snapshot, digestsByKey map[string]uint64) load.Visitor {
	return func(item *load.Item) error {
		key := string(item.Key)
		if digest, isDuplicate := digestsByKey[key]; isDuplicate {
			if digest != item.Digest {
				return fmt.Errorf("two rows give key %.200q different values at the effective time %s", key, c.effectiveTime.Format(time.RFC3339))
			}
			return nil
		}
		if digestsByKey[key] = item.Digest; item.Role != cache.Backup {
			c.keyCount++
		}
		if previousDigest, hadRow := previous.digestsByKey[key]; hadRow && previousDigest == item.Digest {
			return nil
		}
		entry, err := item.BuildEntry(0)
		entry.Key, entry.Value.Data = bytes.Clone(entry.Key), bytes.Clone(entry.Value.Data)
		c.entries = append(c.entries, entry)
		return err
	}
}

// readDifference fails where a run would: on an invalid row, on rows that conflict, and on a key of another type.
func (c *changeSet) readDifference(ctx context.Context, loader *load.Loader, previous snapshot) error {
	*c = changeSet{effectiveTime: c.effectiveTime, listedKeys: c.listedKeys, isPartial: loader.IsPartial, expiry: loader.Expiry, target: loader.Target}
	digestsByKey := make(map[string]uint64, len(previous.digestsByKey))
	collectEntry := c.newEntryCollector(previous, digestsByKey)
	counts, err := loader.Scan(ctx, load.Scan{}, collectEntry)
	if c.rowCount = counts.Rows; err != nil {
		return err
	}
	selectedKeyCount := c.keyCount
	err = scanUnselectedKeys(ctx, loader, load.Scan{}, c.listedKeys, digestsByKey, collectEntry)
	if c.keyCount = selectedKeyCount; err != nil {
		return err
	}
	if err := loader.CheckUnlistedKeyTypes(ctx, c.listUnlistedEntries()); err != nil {
		return err
	}
	removedKeys := listUnselectedKeys(loader.Job, c.listedKeys, digestsByKey)
	// An event's params select a subset of the rows, so an unlisted key that they omit may still have its row.
	if !loader.IsPartial || previous.isPartial {
		for key := range previous.digestsByKey {
			if _, hasRow := digestsByKey[key]; !hasRow && !c.listedKeys.Contains([]byte(key)) {
				removedKeys = append(removedKeys, key)
			}
		}
	}
	c.removedKeys, err = selectOwnKeys(ctx, loader, removedKeys)
	return err
}

func (c *changeSet) listUnlistedEntries() (entries []cache.Entry) {
	for _, entry := range c.entries {
		if !c.listedKeys.Contains(entry.Key) {
			entries = append(entries, entry)
		}
	}
	return entries
}
