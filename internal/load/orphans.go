package load

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// orphanSearch classifies, by ID, some keys that a read of the query did not return.
type orphanSearch struct {
	// orphanedIDs exist, have no row in a second read either, and are on no other job's list.
	orphanedIDs []int
	// unownedIDs are no longer the job's: they are absent, or another job lists them.
	unownedIDs []int
	// returnedIDs have a row in the second read.
	returnedIDs []int
	// undecidedIDs may have no row, or may only have dropped out of a ranking.
	undecidedIDs []int
}

// isPrunable reports whether a run of the whole query wrote the key under the job's current template.
// After a switch, a run with other params counts too.
func (r *Run) isPrunable(facts *keyFacts) bool {
	label, isListed := r.Registry.getLabel(facts)
	return facts.outcome == outcomeLostRow ||
		isListed && label.Template == r.Registry.label.Template && (label.Operation != keylist.AddPartial || r.IsAfterSwitch)
}

// isRetired reports whether a label is of keys with no TTL that the job no longer maintains.
func (r *KeyRegistry) isRetired(label keylist.Label) bool {
	return isPersistent(label) && (label.Template != r.label.Template || r.job.Refresh == nil)
}

func isPersistent(label keylist.Label) bool {
	return label.Operation == keylist.AddPersistent || label.Operation == keylist.AddUntemplated
}

// pruneOrphans deletes those of candidates that no row gives, and takes those off the list that
// have expired. Without mayDelete it does only the latter.
func (r *Run) pruneOrphans(ctx context.Context, candidates *keyQueue, mayDelete bool) error {
	return candidates.forEachChunk(r.getChunkSize(), func(chunk *KeyIndex) error {
		search, err := r.findOrphans(ctx, chunk, mayDelete)
		if err != nil {
			return err
		}
		// The first read missed these rows.
		if len(search.returnedIDs) > 0 && (r.Job.Refresh != nil || r.strategy.firstRange != nil) {
			if err := r.loadKeys(ctx, chunk.selectKeys(newIDPredicate(search.returnedIDs))); err != nil {
				return err
			}
		}
		if err := r.unlistKeys(ctx, chunk, search.orphanedIDs, true); err != nil {
			return err
		}
		r.Result.PrunedCount += int64(len(search.orphanedIDs))
		return r.unlistKeys(ctx, chunk, search.unownedIDs, false)
	})
}

func (r *Run) unlistKeys(ctx context.Context, chunk *KeyIndex, ids []int, shouldDelete bool) error {
	r.listedCount -= int64(len(ids))
	return r.Registry.removeKeys(ctx, r.log, chunk, newIDPredicate(ids), shouldDelete)
}

// removeKeys takes the keys that predicate accepts off the list. With shouldDelete it deletes them first, so that a crash orphans none.
func (r *KeyRegistry) removeKeys(ctx context.Context, log *keyLog, keys *KeyIndex, predicate func(id int) bool, shouldDelete bool) error {
	return keys.forEachBatch(ctx, r.target, predicate, func(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
		if shouldDelete {
			if err := cache.DeleteKeys(ctx, writer, entries); err != nil {
				return err
			}
		}
		for _, entry := range entries {
			if err := log.addOutcome(entry.Key, outcomeUnlisted, entry.Role, 0); err != nil {
				return err
			}
		}
		return r.Remove(ctx, entries)
	})
}

// newIDPredicate returns a membership test for ids, which it sorts.
func newIDPredicate(ids []int) func(id int) bool {
	slices.Sort(ids)
	return func(id int) bool {
		_, isFound := slices.BinarySearch(ids, id)
		return isFound
	}
}

// findOrphans examines keys that had no row. Without confirm it only finds those that are absent.
func (r *Run) findOrphans(ctx context.Context, keys *KeyIndex, confirm bool) (orphanSearch, error) {
	// A follower would never update a key outside the result, and a switch has outdated its value.
	return r.classifyKeys(ctx, r.Loader, keys, confirm, r.Job.Warmup != nil && r.Job.Follow == nil && !r.IsAfterSwitch)
}

// classifyKeys is findOrphans for reader's query. With keepsKeysBeyondLimit, a key whose row is only outside the query's LIMIT is no orphan.
func (r *Run) classifyKeys(ctx context.Context, reader *Loader, keys *KeyIndex, confirm, keepsKeysBeyondLimit bool) (search orphanSearch, err error) {
	var mu sync.Mutex
	var candidateIDs []int
	err = keys.forEachBatch(ctx, r.Target, acceptAll, func(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
		// A null marker is how the reader package records that a row is missing.
		for i := range entries {
			entries[i].Value = cache.Value{Type: jobs.String, Data: []byte(format.NullMarker)}
		}
		stored, err := writer.CompareEntries(ctx, entries)
		if err != nil {
			return err
		}
		isForeign, err := r.FindOtherTypes(ctx, entries, func(i int) bool { return stored[i].Exists && !r.DefinitionChanged })
		mu.Lock()
		defer mu.Unlock()
		for i, key := range stored {
			if id := entries[i].ID; !key.Exists || key.IsEqual && key.ExpireAt != 0 || isForeign[id] {
				search.unownedIDs = append(search.unownedIDs, id)
			} else if confirm {
				candidateIDs = append(candidateIDs, id)
			}
		}
		return err
	})
	if err != nil || len(candidateIDs) == 0 {
		return search, err
	}
	r.RateLimiter.BeginPhase("looking for keys without a row", 0)
	hasRow, isCertain, err := reader.findKeysWithRows(ctx, keys, candidateIDs, keepsKeysBeyondLimit)
	if err != nil {
		return search, err
	}
	var idsWithoutRow []int
	for _, id := range candidateIDs {
		switch {
		case !hasRow[id]:
			idsWithoutRow = append(idsWithoutRow, id)
		case isCertain:
			search.returnedIDs = append(search.returnedIDs, id)
		default:
			search.undecidedIDs = append(search.undecidedIDs, id)
		}
	}
	otherJobIDs, orphanedIDs, err := r.partitionByOwner(ctx, keys, idsWithoutRow)
	search.unownedIDs, search.orphanedIDs = append(search.unownedIDs, otherJobIDs...), orphanedIDs
	return search, err
}

// partitionByOwner splits ids into those whose keys another job lists, and the remaining ones.
func (r *Run) partitionByOwner(ctx context.Context, keys *KeyIndex, ids []int) (otherJobIDs, remainingIDs []int, err error) {
	owners, err := r.readOtherOwners(ctx)
	if err != nil {
		return nil, nil, err
	}
	for _, id := range ids {
		if owner, err := owners.FindOwner(ctx, keys.GetKey(id)); err != nil {
			return nil, nil, err
		} else if owner != "" {
			otherJobIDs = append(otherJobIDs, id)
		} else {
			remainingIDs = append(remainingIDs, id)
		}
	}
	return otherJobIDs, remainingIDs, nil
}

// findKeysWithRows reads the query a second time, and returns which of the keys have, or may have, a row.
//
// A key that only dropped out of a warm-up's LIMIT still has its row. So that read goes to the
// query without its LIMIT. Where that is not possible or not cheap, only a NULL value proves
// that a key is obsolete.
func (l *Loader) findKeysWithRows(ctx context.Context, keys *KeyIndex, ids []int, keepsKeysBeyondLimit bool) (hasRow map[int]bool, isCertain bool, err error) {
	reader, isLimited := l, false
	if keepsKeysBeyondLimit {
		unlimited, err := l.removeLimit(ctx)
		if err != nil {
			return nil, false, err
		}
		if isLimited = unlimited == nil || !unlimited.rebindHotKeys(keys, ids); !isLimited {
			reader = unlimited
		}
	}
	hasRow, chunkSize := map[int]bool{}, len(ids)
	setHasRow := func(key []byte, value bool) {
		if id, isKnown := keys.FindID(key); isKnown {
			hasRow[id] = value
		}
	}
	scan := Scan{SkipsInvalidRows: true, keysOnly: true}
	if isLimited {
		for _, id := range ids {
			hasRow[id] = true
		}
		scan.OnNullKey = func(key []byte) { setHasRow(key, false) }
	} else if reader.Job.Query != l.Job.Query {
		chunkSize = maxLookups // never the whole table
	}
	for chunk := range slices.Chunk(ids, chunkSize) {
		scan.Only = keys.selectKeys(newIDPredicate(chunk))
		err := source.Retry(ctx, l.Log, func() error {
			_, err := reader.Scan(ctx, scan, func(item *Item) error {
				setHasRow(item.Key, true)
				return nil
			})
			return err
		})
		if err != nil {
			return nil, false, err
		}
	}
	return hasRow, !isLimited, nil
}

// removeLimit returns a loader of the job's query without its outermost LIMIT, or nil if
// that query would still return only the top rows, or cannot be narrowed to some keys.
func (l *Loader) removeLimit(ctx context.Context) (unlimited *Loader, err error) {
	job, hadLimit := source.RemoveJobLimit(l.Job)
	if _, canLookUp := l.findLookupColumn(); hadLimit && !canLookUp {
		return nil, nil
	}
	err = source.Retry(ctx, l.Log, func() error {
		if hadLimit {
			// The encoder was built for the job's columns.
			if columns, err := l.DB.Describe(ctx, source.NewJobQuery(job)); err != nil || !slices.Equal(columns, l.columns) {
				return cmp.Or(err, source.ErrSchemaChanged)
			}
		}
		returnsTopRows, err := l.DB.ReturnsTopRows(ctx, source.NewJobQuery(job))
		if !returnsTopRows {
			unlimited = l.withJob(job)
		}
		return err
	})
	return unlimited, err
}
