package load

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keylist"
)

const (
	keysPerChunk = 500
	// chunksPerAppend keeps a command under a millisecond.
	chunksPerAppend = 20
	// minObsoleteCount keeps a small key list from being compacted for each key that is removed.
	minObsoleteCount = 1000
)

// sealRegistry records the run's size, and compacts a list that is mostly obsolete entries or was evicted.
func (r *Run) sealRegistry(ctx context.Context) error {
	registry := r.Registry
	exists, err := registry.Seal(ctx, r.Result.RowCount-r.Result.NullRowCount, r.Result.KeyCount)
	// Each element has a cost too, and a few new keys in each run make many.
	obsoleteCount := registry.entryCount.Load() - r.listedCount + int64(registry.length)
	if err != nil || exists && !registry.isRestoredFromBackup() && !registry.hasUntemplatedKeys && obsoleteCount < max(r.Result.KeyCount, minObsoleteCount) {
		return err
	}
	expireAt, err := r.getListExpiry()
	if err != nil {
		return err
	}
	if err := registry.Open(ctx, expireAt); err != nil {
		return err
	}
	// A follower may have listed keys during the run.
	registry.listedKeys = nil
	if err := registry.readKeys(ctx, r.log, nil); err != nil {
		return err
	}
	_, err = registry.compactList(ctx, r.log, func(facts *keyFacts) (keylist.Label, bool) {
		if facts.hasRow() {
			return registry.label, true
		}
		if facts.outcome == outcomeUnlisted {
			return registry.getOwnLabel(facts)
		}
		return registry.getLabel(facts)
	}, expireAt)
	if err != nil {
		return err
	}
	// The backup keeps the keys that this run has removed, since a failover may bring them back.
	return registry.replaceBackup(ctx, r.log, func(facts *keyFacts) (keylist.Label, bool) {
		if facts.hasRow() || facts.outcome == outcomeUnlisted {
			return registry.label, true
		}
		return registry.getLabel(facts)
	}, expireAt)
}

// labelFunc returns the label under which a key belongs on a list, if it does.
type labelFunc func(*keyFacts) (label keylist.Label, isListed bool)

var appendChunksScript = cache.NewFencedScript(`return redis.call('RPUSHX', KEYS[1], unpack(ARGV))`)

// appendKeys appends the logged keys that getLabel lists, and returns the labels that it used.
func (r *KeyRegistry) appendKeys(ctx context.Context, log *keyLog, getLabel labelFunc) (usedLabels []keylist.Label, err error) {
	var fullChunks []any
	flush := func() (err error) {
		if len(fullChunks) > 0 {
			_, err = r.target.Eval(ctx, appendChunksScript, []string{r.key}, fullChunks...)
		}
		fullChunks = nil
		return err
	}
	chunks := map[keylist.Label]*keylist.Chunk{}
	err = log.forEachKey(ctx, func(facts *keyFacts) error {
		label, isListed := getLabel(facts)
		if !isListed {
			return nil
		}
		chunk := chunks[label]
		if chunk == nil {
			chunk, usedLabels = new(keylist.NewChunk(label)), append(usedLabels, label)
			chunks[label] = chunk
		}
		if chunk.AddKey(facts.key); chunk.KeyCount == keysPerChunk {
			fullChunks, *chunk = append(fullChunks, chunk.Data), keylist.NewChunk(label)
		}
		if len(fullChunks) < chunksPerAppend {
			return nil
		}
		return flush()
	})
	for _, chunk := range chunks {
		if chunk.KeyCount > 0 {
			fullChunks = append(fullChunks, chunk.Data)
		}
	}
	if err != nil {
		return nil, err
	}
	return usedLabels, flush()
}

// trimScript drops the first ARGV[1] elements and keeps the header, if the marker ARGV[3] is still at index ARGV[2].
// So a repeated call changes nothing. The marker is a chunk that removes a key which no job has.
var trimScript = cache.NewFencedScript(`
if redis.call('LINDEX', KEYS[1], ARGV[2]) == ARGV[3] then
  redis.call('LTRIM', KEYS[1], ARGV[1], -1)
  redis.call('LPUSH', KEYS[1], ARGV[4])
  if ARGV[5] == '0' then redis.call('PERSIST', KEYS[1]) else redis.call('PEXPIREAT', KEYS[1], ARGV[5]) end
end
return 1`)

// compactList replaces the elements that the list had when it was opened or read with the logged keys that getLabel lists, and the
// seals of their templates. It appends before it trims, so no key is unlisted in between. It reports whether any key is listed.
func (r *KeyRegistry) compactList(ctx context.Context, log *keyLog, getLabel labelFunc, expireAt time.Time) (hasKeys bool, err error) {
	usedLabels, err := r.appendKeys(ctx, log, getLabel)
	if err != nil {
		return false, err
	}
	usedTemplates := map[string]bool{r.label.Template: true}
	for _, label := range usedLabels {
		if usedTemplates[label.Template] = true; isPersistent(label) && r.label.Operation != keylist.AddUntemplated {
			expireAt = time.Time{}
		}
	}
	var chunks []any
	for template, seal := range r.seals {
		if usedTemplates[template] && seal.Operation == keylist.Seal {
			chunks = append(chunks, keylist.NewChunk(seal).Data)
		}
	}
	marker := keylist.NewChunk(keylist.Label{Operation: keylist.Remove})
	marker.AddKey([]byte(r.target.Names.BuildGlobalKey(rand.Text())))
	length, err := r.target.Eval(ctx, appendChunksScript, []string{r.key}, append(chunks, marker.Data)...)
	if err != nil || length == 0 {
		return false, err
	}
	_, err = r.target.Eval(ctx, trimScript, []string{r.key}, max(r.length, 1), length-1, marker.Data, keylist.Header, max(expireAt.UnixMilli(), 0))
	return len(usedLabels) > 0, err
}
