package load

import (
	"cmp"
	"context"
	"sync"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// minFillDeleteLimit is the number of the application's keys that one scan may delete for a job with fewer rows.
const minFillDeleteLimit = 1000

// fillPruner follows a reload, which has listed every key that has a row. So another key of the
// template was filled by the application or under other params, and its row may have changed unobserved.
type fillPruner struct {
	*Run
	scan runner.FillScan
	// fileLoader has the params of the jobs file. Run.Loader has those of an open event instead.
	fileLoader     *Loader
	hasScannedKeys bool
	// mu guards unchecked, and a queue that batch writers add to.
	mu        sync.Mutex
	unchecked runner.UncheckedKeys
	// onUncheckedKey may be nil.
	onUncheckedKey func(key string)
}

// PruneUnlistedKeys implements runner.UnlistedKeyPruner.
func PruneUnlistedKeys(ctx context.Context, env *runner.Env, scan runner.FillScan) (unchecked runner.UncheckedKeys, err error) {
	_, err = Execute(ctx, env, nil, func(r *Run) error {
		r.DefinitionChanged = false // no earlier definition wrote these keys, so their type counts
		p := &fillPruner{Run: r, scan: scan, fileLoader: r.withJob(r.Job.WithDeclaredConstants())}
		err := p.pruneCandidates(ctx)
		unchecked = p.unchecked
		return err
	})
	return unchecked, err
}

// pruneCandidates deletes the stale keys where that can harm nobody, and reports the others as unchecked.
func (p *fillPruner) pruneCandidates(ctx context.Context) error {
	c, err := p.findCandidates(ctx)
	if err != nil {
		return err
	}
	// Beyond this limit, the application caches far more than the query selects, and deleting that would send its reads to the database.
	fillDeleteLimit := max(p.LastRowCount*int64(len(p.Job.Templates())), minFillDeleteLimit)
	ownCount := int64(c.ownKeys.keyCount)
	passesShrinkGuard := func(staleCount int64) bool {
		return p.Job.Refresh == nil || p.GuardCount("keys", ownCount-staleCount, ownCount, p.Job.Refresh.MaxShrink) == nil
	}
	for _, group := range []candidateGroup{
		{keys: c.ownKeys, isListed: true, mayDelete: passesShrinkGuard},
		{keys: c.preloadedKeys, isListed: true, mayHaveOtherParams: true, mayDelete: func(int64) bool { return true }},
		{keys: c.expiringKeys, mayDelete: func(staleCount int64) bool { return staleCount <= fillDeleteLimit }},
		{keys: c.protectedKeys, mayDelete: func(int64) bool { return false }},
	} {
		if err := p.pruneGroup(ctx, group); err != nil {
			return err
		}
	}
	return nil
}

// candidateGroup is one queue of fillCandidates, with the policy for its stale keys.
type candidateGroup struct {
	keys *keyQueue
	// isListed is true if a deleted key must also be removed from the job's key list.
	isListed           bool
	mayHaveOtherParams bool
	mayDelete          func(staleCount int64) bool
}

func (p *fillPruner) pruneGroup(ctx context.Context, group candidateGroup) error {
	staleKeys, err := p.findStaleKeys(ctx, group.keys, group.mayHaveOtherParams)
	if err != nil {
		return err
	}
	mayDelete := group.mayDelete(int64(staleKeys.keyCount))
	return staleKeys.forEachChunk(maxLookups, func(chunk *KeyIndex) error {
		switch {
		case !mayDelete:
			return chunk.forEachBatch(ctx, p.Target, acceptAll, p.reportUncheckedBatch)
		case group.isListed:
			return p.Registry.removeKeys(ctx, p.log, chunk, acceptAll, true)
		}
		return chunk.forEachBatch(ctx, p.Target, acceptAll, cache.DeleteKeys)
	})
}

// findStaleKeys returns the candidates that have no row, or differ from a row that the reload has not read.
// With mayHaveOtherParams, one that has no row is reported as unchecked instead, since other params may select its row.
func (p *fillPruner) findStaleKeys(ctx context.Context, candidates *keyQueue, mayHaveOtherParams bool) (staleKeys *keyQueue, err error) {
	if p.HasEventParams {
		if candidates, err = p.excludeKeysWithRows(ctx, candidates); err != nil {
			return nil, err
		}
	}
	staleKeys = p.log.newKeyQueue()
	return staleKeys, candidates.forEachChunk(maxLookups, func(chunk *KeyIndex) error {
		search, err := p.classifyKeys(ctx, p.fileLoader, chunk, true, true)
		if err == nil && (p.scan.ComparesValues || p.HasEventParams) {
			err = p.addDifferingKeys(ctx, staleKeys, chunk, search.returnedIDs)
		}
		if err != nil {
			return err
		}
		if mayHaveOtherParams {
			search.undecidedIDs, search.orphanedIDs = append(search.undecidedIDs, search.orphanedIDs...), nil
		}
		if err := staleKeys.addSelection(chunk.selectKeys(newIDPredicate(search.orphanedIDs))); err != nil {
			return err
		}
		undecidedKeys, err := p.selectUnownedKeys(ctx, chunk, search.undecidedIDs)
		if err != nil {
			return err
		}
		return chunk.forEachBatch(ctx, p.Target, undecidedKeys.predicate, p.reportUncheckedBatch)
	})
}

// excludeKeysWithRows returns the candidates that have no row under the event's params.
func (p *fillPruner) excludeKeysWithRows(ctx context.Context, candidates *keyQueue) (*keyQueue, error) {
	remaining := p.log.newKeyQueue()
	return remaining, candidates.forEachChunk(maxLookups, func(chunk *KeyIndex) error {
		ids := make([]int, chunk.Len())
		for id := range ids {
			ids[id] = id
		}
		hasRow, _, err := p.findKeysWithRows(ctx, chunk, ids, false)
		return cmp.Or(err, remaining.addSelection(chunk.selectKeys(func(id int) bool { return !hasRow[id] })))
	})
}

// selectUnownedKeys returns those of ids that no other job lists.
func (p *fillPruner) selectUnownedKeys(ctx context.Context, keys *KeyIndex, ids []int) (*Selection, error) {
	_, ids, err := p.partitionByOwner(ctx, keys, ids)
	return keys.selectKeys(newIDPredicate(ids)), err
}

// addDifferingKeys takes the ids of keys whose rows are outside the LIMIT, the hot set or the event's params.
func (p *fillPruner) addDifferingKeys(ctx context.Context, staleKeys *keyQueue, keys *KeyIndex, ids []int) error {
	only, err := p.selectUnownedKeys(ctx, keys, ids)
	if err != nil || only.Len() == 0 {
		return err
	}
	reader, err := p.fileLoader.removeLimit(ctx)
	if err != nil || reader == nil || !reader.rebindHotKeys(keys, ids) {
		return err
	}
	compareBatch := func(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
		findings, _, err := p.CompareEntries(ctx, writer, entries, 0)
		p.mu.Lock()
		defer p.mu.Unlock()
		for i := 0; i < len(findings) && err == nil; i++ {
			if findings[i].Fault == jobs.Different {
				err = staleKeys.addKey(entries[i].Key, cache.Main)
			}
		}
		return err
	}
	return source.Retry(ctx, p.Log, func() error {
		stream := p.Target.NewStream(ctx, compareBatch)
		_, err := reader.Scan(stream.Context(), Scan{SkipsInvalidRows: true, Only: only}, func(item *Item) error { return item.SendTo(stream, 0) })
		return cmp.Or(stream.FlushAndClose(), err)
	})
}

// reportUncheckedBatch omits the keys whose values cannot be the job's.
func (p *fillPruner) reportUncheckedBatch(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
	for i := range entries {
		entries[i].Value = cache.Value{Type: jobs.String}
	}
	stored, err := writer.CompareEntries(ctx, entries)
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, key := range stored {
		if key.Exists && p.encoder.ResemblesValue(key.Text) {
			if p.onUncheckedKey != nil {
				p.onUncheckedKey(string(entries[i].Key))
			}
			if p.unchecked.KeyCount++; len(p.unchecked.Examples) < maxUnlistedExamples {
				p.unchecked.Examples = append(p.unchecked.Examples, string(entries[i].Key))
			}
		}
	}
	return err
}
