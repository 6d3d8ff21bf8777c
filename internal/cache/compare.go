package cache

import (
	"context"
	"strconv"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/jobs"
)

// StoredKey is the state in Redis of an entry's key.
type StoredKey struct {
	Exists bool
	// IsEqual is true if the type and value equal the entry's.
	IsEqual bool
	// ExpireAt is in Unix milliseconds; 0 means never.
	ExpireAt int64
	// Text is the value, if both it and the entry are strings.
	Text string
	// Patch, if not nil, is a small change that makes a collection equal.
	Patch *Patch
}

// Patch is the difference between two collections.
type Patch struct {
	storedSize    int
	addedElements Value
	removedNames  []string
}

// CompareEntries reads the entries' keys.
func (w *BatchWriter) CompareEntries(ctx context.Context, entries []Entry) ([]StoredKey, error) {
	if entries[0].Value.Type != jobs.String {
		return w.compareCollections(ctx, entries)
	}
	var mgetReply *redis.SliceCmd
	var getReplies []*redis.StringCmd
	stored, err := w.readExpiriesWith(ctx, entries, func(pipe redis.Pipeliner, keys []string) {
		if !w.target.IsCluster() {
			mgetReply = pipe.MGet(ctx, keys...)
			return
		}
		getReplies = make([]*redis.StringCmd, len(keys))
		for i, key := range keys {
			getReplies[i] = pipe.Get(ctx, key)
		}
	})
	for i := range stored {
		var isString bool
		if mgetReply != nil {
			stored[i].Text, isString = mgetReply.Val()[i].(string)
		} else {
			stored[i].Text, isString = getReplies[i].Val(), getReplies[i].Err() == nil
		}
		stored[i].IsEqual = isString && stored[i].Exists && stored[i].Text == string(entries[i].Value.Data)
	}
	return stored, err
}

// ReadExpiries reads only whether the entries' keys exist, and when they expire.
func (w *BatchWriter) ReadExpiries(ctx context.Context, entries []Entry) ([]StoredKey, error) {
	return w.readExpiriesWith(ctx, entries, func(redis.Pipeliner, []string) {})
}

// readExpiriesWith also sends the commands that queue adds, in the same round trip.
func (w *BatchWriter) readExpiriesWith(ctx context.Context, entries []Entry, queue func(redis.Pipeliner, []string)) ([]StoredKey, error) {
	keys := listKeys(entries)
	var expiries []redisconn.ExpiryRead
	err := w.target.execPipeline(ctx, func(pipe redis.Pipeliner) {
		queue(pipe, keys)
		expiries = redisconn.QueueExpiryReads(ctx, pipe, keys, nil)
	})
	if err != nil {
		return nil, err
	}
	stored := make([]StoredKey, len(entries))
	for i := range expiries {
		expireAt := expiries[i].Val()
		stored[i] = StoredKey{Exists: expireAt != redisconn.KeyMissing, ExpireAt: max(expireAt, 0)}
	}
	return stored, nil
}

// compareCollections reads a page of every unfinished key in each round trip.
func (w *BatchWriter) compareCollections(ctx context.Context, entries []Entry) ([]StoredKey, error) {
	readers := make([]collectionReader, len(entries))
	requestPages := func(pipe redis.Pipeliner, keys []string) {
		for i := range readers {
			readers[i].requestPage(ctx, pipe, keys[i], entries[i].Value)
		}
	}
	stored, err := w.readExpiriesWith(ctx, entries, requestPages)
	for hasMorePages := err == nil; hasMorePages; {
		hasMorePages = false
		for i := range readers {
			hasMorePages = readers[i].receivePage(entries[i].Value) || hasMorePages
		}
		if hasMorePages {
			err = w.target.execPipeline(ctx, func(pipe redis.Pipeliner) { requestPages(pipe, listKeys(entries)) })
			hasMorePages = err == nil
		}
	}
	if err != nil {
		return nil, err
	}
	for i := range stored {
		if stored[i].Exists && !readers[i].needsReplacement {
			stored[i].IsEqual, stored[i].Patch = readers[i].compareValue(entries[i].Value)
		}
	}
	return stored, nil
}

// collectionReader pages through one stored collection, so that a large one does not block Redis.
type collectionReader struct {
	scanReply  *redis.ScanCmd
	rangeReply *redis.StringSliceCmd
	cursor     uint64
	isDone     bool
	// needsReplacement is true if the key has another type, or too many elements to be patched.
	needsReplacement bool
	// texts are the members, each followed by its value or score if it has one.
	texts []string
}

func (r *collectionReader) requestPage(ctx context.Context, pipe redis.Pipeliner, key string, expected Value) {
	if r.isDone {
		return
	}
	// One element more than expected detects a longer collection, and usually completes a scan in one page.
	count := min(expected.Count+1, maxElements, 1+expected.Count*maxBytes/len(expected.Data))
	if expected.Type == jobs.List {
		r.cursor = uint64(len(r.texts) + count)
		r.rangeReply = pipe.LRange(ctx, key, int64(len(r.texts)), int64(r.cursor-1))
		return
	}
	r.scanReply = redis.NewScanCmd(ctx, nil, commandsByType[expected.Type].scan, key, r.cursor, "count", count)
	_ = pipe.Process(ctx, r.scanReply) // only queues
}

// receivePage consumes the reply to requestPage, and reports whether more pages remain.
func (r *collectionReader) receivePage(expected Value) bool {
	if r.isDone {
		return false
	}
	var texts []string
	var err error
	if expected.Type == jobs.List {
		texts, err = r.rangeReply.Result()
		r.isDone = uint64(len(r.texts)+len(texts)) < r.cursor
	} else {
		texts, r.cursor, err = r.scanReply.Result()
		r.isDone = r.cursor == 0
	}
	r.texts = append(r.texts, texts...)
	// A scan can return an element twice, and hashes and zsets return two strings for each.
	r.needsReplacement = err != nil || len(r.texts) > 4*(expected.Count+maxElements)
	r.isDone = r.isDone || r.needsReplacement
	return !r.isDone
}

func (r *collectionReader) compareValue(expected Value) (isEqual bool, patch *Patch) {
	stringsPerElement := 1
	if expected.Type == jobs.Hash || expected.Type == jobs.ZSet {
		stringsPerElement = 2
	}
	if r.isEqualInOrder(expected, stringsPerElement) {
		return true, nil
	}
	if expected.Type == jobs.List {
		return false, nil
	}
	extras := make(map[string]string, len(r.texts)/stringsPerElement)
	for i := 0; i < len(r.texts); i += stringsPerElement {
		extras[r.texts[i]] = r.texts[i+stringsPerElement-1]
	}
	patch = &Patch{storedSize: len(extras), addedElements: Value{Type: expected.Type}}
	for element := range expected.IterateElements() {
		extra, isPresent := extras[string(element.Name)]
		if !isPresent || !isExtraEqual(expected.Type, element, extra) {
			patch.addedElements.Data, patch.addedElements.Count = AppendElement(patch.addedElements.Data, element.Name, element.Extra), patch.addedElements.Count+1
		}
		delete(extras, string(element.Name))
	}
	changeCount := patch.addedElements.Count + len(extras)
	if changeCount == 0 || changeCount > min(maxElements, expected.Count/2) || patch.addedElements.IsLarge() {
		return changeCount == 0, nil
	}
	for name := range extras {
		patch.removedNames = append(patch.removedNames, name)
	}
	return false, patch
}

// isEqualInOrder is the complete comparison for a list, and a fast path for a small hash.
func (r *collectionReader) isEqualInOrder(expected Value, stringsPerElement int) bool {
	if len(r.texts) != stringsPerElement*expected.Count {
		return false
	}
	texts := r.texts
	for element := range expected.IterateElements() {
		if texts[0] != string(element.Name) || !isExtraEqual(expected.Type, element, texts[stringsPerElement-1]) {
			return false
		}
		texts = texts[stringsPerElement:]
	}
	return true
}

func isExtraEqual(valueType jobs.Type, expected Element, stored string) bool {
	switch valueType {
	case jobs.Hash:
		return stored == string(expected.Extra)
	case jobs.ZSet:
		score, err := strconv.ParseFloat(stored, 64)
		return err == nil && score == expected.Score()
	}
	return true
}

// NoType is what TYPE returns for a key that does not exist.
const NoType = "none"

// ReadTypes returns the Redis type of each key, or nil if it finds that none of them exists.
func (t *Target) ReadTypes(ctx context.Context, keys []string) ([]string, error) {
	if len(keys) == 0 {
		return nil, nil
	}
	if !t.IsCluster() {
		// One EXISTS suffices for a batch of new keys.
		var existingCount *redis.IntCmd
		if err := t.execPipeline(ctx, func(pipe redis.Pipeliner) { existingCount = pipe.Exists(ctx, keys...) }); err != nil || existingCount.Val() == 0 {
			return nil, err
		}
	}
	return t.ReadEachType(ctx, keys)
}

// ReadEachType is ReadTypes for keys that probably exist. It takes one round trip, and has a result for each key.
func (t *Target) ReadEachType(ctx context.Context, keys []string) ([]string, error) {
	replies := make([]*redis.StatusCmd, len(keys))
	err := t.execPipeline(ctx, func(pipe redis.Pipeliner) {
		for i, key := range keys {
			replies[i] = pipe.Type(ctx, key)
		}
	})
	if err != nil {
		return nil, err
	}
	types := make([]string, len(keys))
	for i, reply := range replies {
		types[i] = reply.Val()
	}
	return types, nil
}
