package load

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/jobs"
)

// keyClasses is what follows from the keys of all scopes, joined with the key lists.
type keyClasses struct {
	// keyCount counts the keys that should be in Redis.
	keyCount int64
	// seenKeys have a row and were not loaded. An interrupted run has loaded resumedKeys.
	seenKeys, resumedKeys *keyQueue
	// The others have no row: prunableKeys are the job's, expiringKeys stay listed until they expire,
	// inheritedKeys were left unsettled by a killed run, and unlistedKeys only match the template.
	prunableKeys, expiringKeys, inheritedKeys, unlistedKeys *keyQueue
	// conflictingKeys were given different values by two parts.
	conflictingKeys *keyQueue
}

func (r *Run) buildKeyClasses(ctx context.Context) (*keyClasses, error) {
	c := &keyClasses{}
	for _, queue := range []**keyQueue{&c.seenKeys, &c.resumedKeys, &c.prunableKeys, &c.expiringKeys, &c.inheritedKeys, &c.unlistedKeys, &c.conflictingKeys} {
		*queue = r.log.newKeyQueue()
	}
	r.listedCount = 0
	return c, r.log.forEachKey(ctx, func(facts *keyFacts) error {
		label, isListed := r.Registry.getLabel(facts)
		if isListed || facts.outcome != outcomeNone {
			r.listedCount++
		}
		var queue *keyQueue
		switch {
		case facts.hasConflict:
			queue = c.conflictingKeys
		case facts.outcome == outcomeResumed && isListed && label == r.Registry.label:
			queue = c.resumedKeys
		case facts.outcome == outcomeSeen, facts.outcome == outcomeResumed:
			queue = c.seenKeys
		case facts.outcome == outcomeLoaded && facts.role != cache.Backup:
			c.keyCount++
		case facts.outcome != outcomeNone && facts.outcome != outcomeLostRow:
		case r.isInherited(facts):
			queue = c.inheritedKeys
		case r.isPrunable(facts):
			queue = c.prunableKeys
		case isListed && !isPersistent(label):
			queue = c.expiringKeys
		case !isListed && facts.labelIndexes[scannedList] != 0:
			queue = c.unlistedKeys
		}
		if queue == nil {
			return nil
		}
		return queue.addKey(facts.key, facts.role)
	})
}

// getConflictError returns nil if no two parts gave a key different values.
func (c *keyClasses) getConflictError() error {
	return c.conflictingKeys.forEachKey(func(key []byte, _ cache.Role) error { return &ConflictError{string(key)} })
}

// reconcileJob follows the last scope, and does what needs to see the whole job.
func (r *Run) reconcileJob(ctx context.Context) error {
	if err := r.listKeysWithoutRow(ctx); err != nil {
		return err
	}
	c, err := r.buildKeyClasses(ctx)
	if err != nil {
		return err
	}
	if err := c.getConflictError(); err != nil {
		if r.Job.IsSettlingEnabled() && r.Job.Refresh == nil {
			err = errors.Join(err, r.dropKeys(ctx, c.conflictingKeys))
		}
		return err
	}
	r.Result.KeyCount = c.keyCount
	if err := r.checkResumedKeys(ctx, c.resumedKeys, c.seenKeys); err != nil {
		return err
	}
	err = c.seenKeys.forEachChunk(r.getChunkSize(), func(chunk *KeyIndex) error { return r.loadKeys(ctx, chunk.selectKeys(acceptAll)) })
	if err != nil || r.IsPartial && r.Only == nil {
		if r.IsAfterSwitch {
			r.unselectedKeys = c.prunableKeys
		}
		return err
	}
	if r.guard != nil {
		if err := r.guard.Check(RowCounts{Rows: r.Result.RowCount, NullRows: r.Result.NullRowCount}, r.Result.KeyCount); err != nil {
			return err
		}
	}
	if err := r.dropKeys(ctx, c.inheritedKeys); err != nil {
		return err
	}
	// An empty result of a warm-up usually means a failed import. A refresh has the shrink guard instead,
	// a followed job's keys must match each commit, and all rows may end at a switch.
	mayDelete := r.IsAfterSwitch || r.HandlesOrphans && (r.Job.Refresh != nil || r.Job.Follow != nil || r.Only != nil || r.Result.RowCount > 0)
	if err := r.pruneOrphans(ctx, c.prunableKeys, mayDelete); err != nil {
		return err
	}
	if err := r.pruneOrphans(ctx, c.expiringKeys, false); err != nil || !r.IsWhole() {
		return err
	}
	return errors.Join(r.reportRetiredKeys(ctx), r.reportUnlistedKeys(ctx, c.unlistedKeys))
}

// listKeysWithoutRow logs, for a run of some keys, which of those that had no row may be pruned.
func (r *Run) listKeysWithoutRow(ctx context.Context) error {
	if r.Only == nil || r.IsPartial || r.indexedCount == r.Only.Len() {
		return nil
	}
	if r.Only.namedKeys == nil {
		return r.Registry.readKeys(ctx, r.log, r.Only)
	}
	labelIndex := r.Registry.internLabel(r.Registry.label)
	for key := range r.Only.iterateKeys() {
		if err := r.log.addLabel(key, mainList, labelIndex); err != nil {
			return err
		}
	}
	return nil
}

// maxChunkKeys is how many keys one read of the whole query serves.
const maxChunkKeys = 200_000

// getChunkSize returns how many keys to handle as one scope.
func (r *Run) getChunkSize() int {
	if _, canLookUp := r.findLookupColumn(); canLookUp && r.strategy.firstRange != nil {
		return maxLookups
	}
	return maxChunkKeys
}

// loadKeys loads keys that the job's scopes have missed.
func (r *Run) loadKeys(ctx context.Context, keys *Selection) error {
	countBefore := r.loadedCount - r.droppedCount
	_, err := r.applyScope(ctx, Scope{Keys: keys}, r.loadPart)
	r.Result.KeyCount += r.loadedCount - r.droppedCount - countBefore
	return err
}

// dropKeys deletes keys that may be stale.
func (r *Run) dropKeys(ctx context.Context, keys *keyQueue) error {
	return keys.forEachChunk(maxChunkKeys, func(chunk *KeyIndex) error {
		err := chunk.forEachBatch(ctx, r.Target, acceptAll, cache.DeleteKeys)
		for id := 0; id < chunk.Len() && err == nil; id++ {
			err = r.log.addOutcome(chunk.GetKey(id), outcomeDropped, chunk.GetRole(id), 0)
		}
		r.updateResult(func(result *jobs.Result) { result.DroppedCount += chunk.countKeys(acceptAll) })
		return err
	})
}

// reportRetiredKeys warns of the keys with no TTL that the job wrote under another template or as another kind.
// They may belong to a job of the same name in another file, so only `prune` deletes them.
func (r *Run) reportRetiredKeys(ctx context.Context) error {
	if !slices.ContainsFunc(r.Registry.labels, r.Registry.isRetired) && !r.Registry.isRestoredFromBackup() {
		return nil
	}
	counts := map[string]int64{}
	err := r.log.forEachKey(ctx, func(facts *keyFacts) error {
		if label, isListed := r.Registry.getLabel(facts); isListed && facts.outcome == outcomeNone && r.Registry.isRetired(label) {
			counts[label.Template]++
		}
		return nil
	})
	for _, template := range slices.Sorted(maps.Keys(counts)) {
		r.Result.RetiredKeys = counts
		description := fmt.Sprintf("the key template %q", template)
		if template == "" {
			description = "an earlier key template"
		}
		r.Result.Warnings = append(r.Result.Warnings, fmt.Sprintf(
			"%d keys with no TTL remain from %s; if no other jobs file uses it, `preheat prune %s` deletes them", counts[template], description, r.Job.Name))
	}
	return err
}
