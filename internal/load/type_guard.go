package load

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

// A key of another type that is not on the job's list belongs to another application.
// Each batch checks its unlisted keys. Before the first run under a template, a sample
// also detects a namespace that is taken, so that the run writes nothing into it.

const (
	typeSampleSize = 2000
	// minForeignKeyCount keeps a single sibling, such as user:online beside user:{name}, from stopping a job.
	minForeignKeyCount = 10
)

func (r *Run) getRedisType() string {
	if r.shape.Type == jobs.Array {
		return string(jobs.String)
	}
	return string(r.shape.Type)
}

// isOtherType reports whether redisType, a reply to TYPE, is of an existing key that is not of the job's type.
func (r *Run) isOtherType(redisType string) bool {
	return redisType != cache.NoType && redisType != r.getRedisType()
}

func (r *Run) newForeignKeyError(key, redisType string) error {
	advice := fmt.Sprintf("replace such keys with `preheat run %s --force`", r.Job.Name)
	if r.Job.HasParamFrom(jobs.EffectiveTime) {
		advice = "delete the key" // --force replaces no key whose row appears at a later switch
	}
	return fmt.Errorf("%w: key %.200q is a %s that this job did not write, and the job writes a %s; change the key template, or %s",
		runner.ErrRefused, key, redisType, r.getRedisType(), advice)
}

func (r *Run) sampleKeyTypes(ctx context.Context) error {
	if r.Force {
		return nil
	}
	keys, isComplete, err := r.Target.SampleKeys(ctx, r.shape.Key.Glob(), typeSampleSize)
	if err != nil {
		return err
	}
	keys = slices.DeleteFunc(keys, func(key string) bool {
		return r.Registry.listedKeys.mayContain([]byte(key)) || r.Cache.Names.IsInternalKey(key)
	})
	types, err := r.Target.ReadTypes(ctx, keys)
	if err != nil {
		return err
	}
	r.needsTypeCheck = !isComplete || r.shape.Backup != nil || slices.ContainsFunc(types, r.isOtherType)
	var foreignIndexes []int
	for i, redisType := range types {
		if r.isOtherType(redisType) && r.canRowGiveKey(keys[i]) {
			foreignIndexes = append(foreignIndexes, i)
		}
	}
	if len(foreignIndexes) >= max(minForeignKeyCount, len(keys)/2) {
		return r.newForeignKeyError(keys[foreignIndexes[0]], types[foreignIndexes[0]])
	}
	return nil
}

// canRowGiveKey tells product:7 from product:7:reviews, which the template's glob matches too.
func (r *Run) canRowGiveKey(key string) bool {
	return r.hasValidColumnValue(key) && strings.Count(key, ":") == strings.Count(strings.Join(r.shape.Key.Literals, ""), ":")
}

// CheckUnlistedKeyTypes fails as a run would if it wrote the entries, whose keys are not on the job's list.
func (l *Loader) CheckUnlistedKeyTypes(ctx context.Context, entries []cache.Entry) error {
	r := l.newRun(nil)
	defer r.log.close()
	for batch := range slices.Chunk(entries, typeSampleSize) {
		if err := r.checkKeyTypes(ctx, batch); err != nil {
			return err
		}
	}
	return nil
}

func (r *Run) checkKeyTypes(ctx context.Context, entries []cache.Entry) error {
	if r.Force || !r.needsTypeCheck {
		return nil
	}
	var unlistedKeys []string
	for i := range entries {
		if !r.Registry.listedKeys.mayContain(entries[i].Key) {
			unlistedKeys = append(unlistedKeys, string(entries[i].Key))
		}
	}
	types, err := r.Target.ReadTypes(ctx, unlistedKeys)
	if err != nil || !slices.ContainsFunc(types, r.isOtherType) {
		return err
	}
	// A run of some keys reads the list only now.
	var listed map[string]bool
	if r.Registry.listedKeys == nil {
		if listed, err = keylist.FindListedKeys(ctx, r.Cache, r.Job.Name, unlistedKeys); err != nil {
			return err
		}
	}
	for i, redisType := range types {
		if r.isOtherType(redisType) && !listed[unlistedKeys[i]] {
			return r.newForeignKeyError(unlistedKeys[i], redisType)
		}
	}
	return nil
}

// FindOtherTypes examines the entries whose index isSelected accepts, and returns the IDs of those whose key has another type than the job's.
func (r *Run) FindOtherTypes(ctx context.Context, entries []cache.Entry, isSelected func(index int) bool) (map[int]bool, error) {
	var ids []int
	var keys []string
	for i := range entries {
		if isSelected(i) {
			ids, keys = append(ids, entries[i].ID), append(keys, string(entries[i].Key))
		}
	}
	types, err := r.Target.ReadTypes(ctx, keys)
	otherTypeIDs := map[int]bool{}
	for i, redisType := range types {
		otherTypeIDs[ids[i]] = r.isOtherType(redisType)
	}
	return otherTypeIDs, err
}
