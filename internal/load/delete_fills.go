package load

import (
	"context"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/runner"
)

// DeleteFills implements runner.FillDeleter.
func (l *KeyLoader) DeleteFills(ctx context.Context, env *runner.Env, keys []string) error {
	r := l.run
	types, err := r.Target.ReadTypes(ctx, keys)
	if err != nil {
		return err
	}
	var storedKeys []string
	for i, redisType := range types {
		if redisType != cache.NoType && !r.isOtherType(redisType) {
			storedKeys = append(storedKeys, keys[i])
		}
	}
	if len(storedKeys) == 0 {
		return nil
	}
	isReloaded, err := l.selectReloadedKeys(ctx, env, storedKeys)
	if err != nil {
		return err
	}
	var fills []cache.Entry
	for _, key := range storedKeys {
		if !isReloaded[key] {
			fills = append(fills, cache.Entry{Key: []byte(key)})
		}
	}
	if fills, err = l.excludeIgnoredKeys(ctx, fills); err != nil || len(fills) == 0 {
		return err
	}
	if fills, err = l.excludeOtherJobsKeys(ctx, fills); err != nil || len(fills) == 0 {
		return err
	}
	return r.Target.DeleteEntries(ctx, fills)
}

// selectReloadedKeys returns the keys that are left to the reload that follows a change.
func (l *KeyLoader) selectReloadedKeys(ctx context.Context, env *runner.Env, keys []string) (isReloaded map[string]bool, err error) {
	list := l.getCachedList(env.Job.Name)
	if !env.HasEventParams {
		return list.SelectWholeRunKeys(ctx, keys)
	}
	// A reload under an event's params prunes nothing, so a listed key is left to it only if it still has a row.
	if isReloaded, err = list.SelectListedKeys(ctx, keys); err != nil || len(isReloaded) == 0 {
		return nil, err
	}
	var index KeyIndex
	var ids []int
	for key := range isReloaded {
		id, err := index.AddKey([]byte(key))
		if err != nil {
			return nil, err
		}
		ids = append(ids, id)
	}
	hasRow, _, err := l.run.withJob(env.Job).findKeysWithRows(ctx, &index, ids, true)
	for _, id := range ids {
		isReloaded[string(index.GetKey(id))] = hasRow[id]
	}
	return isReloaded, err
}
