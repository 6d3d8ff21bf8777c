package switchover

import (
	"context"
	"maps"
	"slices"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load"
	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/jobs"
)

// typeBatchSize is the number of TYPE commands in one pipeline.
const typeBatchSize = 1000

// findOtherTypes returns the type of each key that exists with another type than the job's, and so is an application's.
func findOtherTypes(ctx context.Context, target *cache.Target, job *jobs.Job, keys []string) (typesByKey map[string]string, err error) {
	jobType, typesByKey := job.Shape().Type, map[string]string{}
	if jobType == jobs.Array {
		jobType = jobs.String
	}
	for batch := range slices.Chunk(keys, typeBatchSize) {
		types, err := target.ReadTypes(ctx, batch)
		if err != nil {
			return nil, err
		}
		for i, redisType := range types {
			if redisType != cache.NoType && redisType != string(jobType) {
				typesByKey[batch[i]] = redisType
			}
		}
	}
	return typesByKey, nil
}

// omitForeignKeys omits the new and the removed keys that an application has created with another type since the read-ahead.
// The other keys still switch, and the run that follows fails on such a new key, as any run does.
func (c *changeSet) omitForeignKeys(ctx context.Context, target *cache.Target, job *jobs.Job) error {
	keys := slices.Clone(c.removedKeys)
	for _, entry := range c.listUnlistedEntries() {
		keys = append(keys, string(entry.Key))
	}
	typesByKey, err := findOtherTypes(ctx, target, job, keys)
	if len(typesByKey) > 0 {
		c.omitKeys(slices.Collect(maps.Keys(typesByKey)))
	}
	return err
}

// selectOwnKeys removes the keys that have another type, or that another job lists.
func selectOwnKeys(ctx context.Context, loader *load.Loader, keys []string) (ownKeys []string, err error) {
	if len(keys) == 0 {
		return nil, nil
	}
	typesByKey, err := findOtherTypes(ctx, loader.Target, loader.Job, keys)
	if err != nil {
		return nil, err
	}
	catalog, err := keylist.ReadCatalog(ctx, loader.Cache, loader.Config.Jobs)
	if err != nil {
		return nil, err
	}
	delete(catalog, loader.Job.Name)
	owners := keylist.NewOwners(loader.Cache, catalog)
	for _, key := range keys {
		if owner, err := owners.FindOwner(ctx, []byte(key)); err != nil {
			return nil, err
		} else if owner == "" && typesByKey[key] == "" {
			ownKeys = append(ownKeys, key)
		}
	}
	return ownKeys, nil
}
