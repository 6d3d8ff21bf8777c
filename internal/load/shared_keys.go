package load

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keylist"
)

// cachedListTTL is how long a KeyLoader keeps a key list in memory.
const cachedListTTL = time.Minute

// excludeOtherJobsKeys returns entries without the keys that another job lists and this one does not. Two jobs may split
// one table under one template, and then each follower finds no row for the other's keys.
func (l *KeyLoader) excludeOtherJobsKeys(ctx context.Context, entries []cache.Entry) ([]cache.Entry, error) {
	r := l.run
	catalog, err := keylist.ReadCatalog(ctx, r.Cache, nil)
	if err != nil {
		return nil, err
	}
	delete(catalog, r.Job.Name)
	var sharedKeys []string
	for jobName, prefixes := range catalog {
		fileJob, findErr := r.Config.FindJob(jobName)
		var keys []string
		for _, entry := range entries {
			key := string(entry.Key)
			if slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(key, prefix) }) && (findErr != nil || fileJob.MatchesKey(key)) {
				keys = append(keys, key)
			}
		}
		isListed, err := l.selectListedKeys(ctx, jobName, keys)
		if err != nil {
			return nil, err
		}
		sharedKeys = append(sharedKeys, slices.DeleteFunc(keys, func(key string) bool { return !isListed[key] })...)
	}
	isOwn, err := l.selectListedKeys(ctx, r.Job.Name, sharedKeys)
	return slices.DeleteFunc(entries, func(entry cache.Entry) bool {
		return !isOwn[string(entry.Key)] && slices.Contains(sharedKeys, string(entry.Key))
	}), err
}

// excludeIgnoredKeys returns entries without the keys that follow.ignore_keys names, unless the job has written them.
func (l *KeyLoader) excludeIgnoredKeys(ctx context.Context, entries []cache.Entry) ([]cache.Entry, error) {
	follow := l.run.Job.Follow
	var ignoredKeys []string
	for _, entry := range entries {
		if follow.IgnoresKey(string(entry.Key)) {
			ignoredKeys = append(ignoredKeys, string(entry.Key))
		}
	}
	isOwn, err := l.selectListedKeys(ctx, l.run.Job.Name, ignoredKeys)
	return slices.DeleteFunc(entries, func(entry cache.Entry) bool {
		return follow.IgnoresKey(string(entry.Key)) && !isOwn[string(entry.Key)]
	}), err
}

func (l *KeyLoader) selectListedKeys(ctx context.Context, jobName string, keys []string) (isListed map[string]bool, err error) {
	if len(keys) == 0 {
		return nil, nil
	}
	return l.getCachedList(jobName).SelectListedKeys(ctx, keys)
}

func (l *KeyLoader) getCachedList(jobName string) *keylist.CachedList {
	if l.listsByJob[jobName] == nil {
		l.listsByJob[jobName] = keylist.NewCachedList(l.run.Cache, jobName, cachedListTTL)
	}
	return l.listsByJob[jobName]
}
