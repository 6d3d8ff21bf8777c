package load

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/zeebo/xxh3"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/source"
)

const (
	checkpointVersion = 1
	// checkpointTTL bounds the age of the values that a resumed run keeps.
	checkpointTTL = 15 * time.Minute
)

// checkpoint is how far a daemon's run has settled. It is stored in the cache, so that it is lost whenever the keys are.
type checkpoint struct {
	Version int `json:"v"`
	// RunDigest is equal for two runs if one may continue the other.
	RunDigest uint64 `json:"run,string"`
	// Upper is the bound of the last settled range.
	Upper string `json:"upper"`
	// RowCount is the size of the settled ranges.
	RowCount int64 `json:"rows"`
	// ExpiresFrom is the earliest expiry of the main keys; zero if they have none.
	ExpiresFrom time.Time `json:"expires_from,omitzero"`
}

func (r *Run) getCheckpointKey() string { return r.Cache.Names.BuildJobKey(r.Job.Name, "checkpoint") }

// canResume is false for seeded keys, where each run decides anew what may be written.
func (r *Run) canResume() bool { return r.ResumeToken != "" && !r.Job.IsSeeded() }

func (r *Run) computeRunDigest() uint64 {
	var windows []string
	for id := range identifyWindows(r.Windows, r.CancelledWindows) {
		windows = append(windows, fmt.Sprint(id))
	}
	slices.Sort(windows)
	return xxh3.HashString(fmt.Sprint(r.ResumeToken, r.Job.Params, r.columns, r.strategy.firstRange.Column.Name, windows, r.Target.Info.ListServerIDs()))
}

var saveCheckpointScript = cache.NewFencedScript(`
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1`)

// saveCheckpoint records that all ranges up to settled are done. After the last one there is nothing to resume.
func (r *Run) saveCheckpoint(ctx context.Context, settled source.Range, rowCount int64) (err error) {
	switch {
	case !r.canResume() || settled.IsNull:
	case settled.IsLast() || r.Target.HasTimedOutBatch():
		_, err = r.Target.Eval(ctx, cache.UnlinkScript, []string{r.getCheckpointKey()})
	default:
		saved := checkpoint{Version: checkpointVersion, RunDigest: r.computeRunDigest(), Upper: settled.Upper.V, RowCount: rowCount}
		if saved.ExpiresFrom, _ = r.Expiry.GetAssignedRange(); r.resumed != nil {
			saved.ExpiresFrom, saved.RowCount = r.resumed.ExpiresFrom, r.resumed.RowCount+rowCount
		}
		text, _ := json.Marshal(saved) // its fields always marshal
		_, err = r.Target.Eval(ctx, saveCheckpointScript, []string{r.getCheckpointKey()}, text, checkpointTTL.Milliseconds())
	}
	return err
}

// takeCheckpoint moves the stored checkpoint to r.storedCheckpoint. Every run does so before it writes, since the
// ranges that it overwrites are no longer as the interrupted run has settled them.
func (r *Run) takeCheckpoint(ctx context.Context) error {
	err := r.Cache.Retry(ctx, func() (err error) {
		if r.storedCheckpoint, err = r.Cache.Get(ctx, r.getCheckpointKey()).Bytes(); errors.Is(err, redis.Nil) {
			return nil
		}
		return err
	})
	if err == nil && len(r.storedCheckpoint) > 0 {
		_, err = r.Target.Eval(ctx, cache.UnlinkScript, []string{r.getCheckpointKey()})
	}
	return err
}

// findResumableCheckpoint returns nil unless this run may continue an interrupted one.
func (r *Run) findResumableCheckpoint() *checkpoint {
	var saved checkpoint
	if r.canResume() && json.Unmarshal(r.storedCheckpoint, &saved) == nil && saved.Version == checkpointVersion && saved.RunDigest == r.computeRunDigest() {
		return &saved
	}
	return nil
}

// getResumedRange returns all that the interrupted run has settled.
func (r *Run) getResumedRange() source.Range {
	return source.Range{Column: r.strategy.firstRange.Column, Upper: sql.Null[string]{V: r.resumed.Upper, Valid: true}}
}

// logResumedKeys reads only the keys of the resumed range, which the shrink guard and pruning need, and returns its size.
func (r *Run) logResumedKeys(ctx context.Context) (total RowCounts, err error) {
	var mu sync.Mutex
	err = r.forEachRange(ctx, *r.strategy.firstRange, r.getResumedRange(), func(ctx context.Context, _ int, keyRange source.Range) error {
		counts, err := r.logKeys(ctx, Scope{Range: keyRange}, outcomeResumed)
		mu.Lock()
		defer mu.Unlock()
		total.addCounts(counts)
		return err
	})
	return total, err
}

// checkResumedKeys counts the keys that Redis has kept as the interrupted run wrote them, and adds the others to keysToLoad.
func (r *Run) checkResumedKeys(ctx context.Context, resumedKeys, keysToLoad *keyQueue) error {
	var mu sync.Mutex
	return resumedKeys.forEachChunk(maxChunkKeys, func(chunk *KeyIndex) error {
		return chunk.forEachBatch(ctx, r.Target, acceptAll, func(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
			stored, err := writer.ReadExpiries(ctx, entries)
			mu.Lock()
			defer mu.Unlock()
			for i := 0; i < len(stored) && err == nil; i++ {
				entry, expireAt := entries[i], stored[i].ExpireAt
				hasOtherExpiry := (expireAt == 0) != r.resumed.ExpiresFrom.IsZero() || expireAt < r.resumed.ExpiresFrom.UnixMilli()
				if !stored[i].Exists || entry.Role == cache.Main && hasOtherExpiry {
					err = keysToLoad.addKey(entry.Key, entry.Role)
				} else if entry.Role != cache.Backup {
					r.Result.KeyCount++
				}
				if entry.Role == cache.Main && !hasOtherExpiry && expireAt != 0 {
					extendExpiryRange(&r.Result, time.UnixMilli(expireAt).UTC())
				}
			}
			return err
		})
	})
}
