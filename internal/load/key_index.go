package load

import (
	"context"
	"fmt"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keyset"
)

// KeyIndex holds the keys of one Part, each with a digest of its rows. The zero value is empty.
type KeyIndex struct {
	keys       keyset.Set
	records    []scanRecord
	scanNumber uint8
}

// scanRecord describes a key's rows in the last scan that returned them.
type scanRecord struct {
	digest, version uint64
	// scanNumber is 0 if no scan has returned the key.
	scanNumber uint8
	role       cache.Role
}

// ConflictError means that two rows give one key different values.
type ConflictError struct{ key string }

func (e *ConflictError) Error() string {
	return fmt.Sprintf("two rows give key %.200q different values; add a column to the key, or make the query return one row for it", e.key)
}

// Len returns the number of keys, whose IDs count from 0.
func (x *KeyIndex) Len() int { return x.keys.Len() }

// GetKey returns a key by its ID.
func (x *KeyIndex) GetKey(id int) []byte { return x.keys.GetMember(id) }

// GetRole returns the role that a key had in its last scan.
func (x *KeyIndex) GetRole(id int) cache.Role { return x.records[id].role }

// FindID returns the ID of a key.
func (x *KeyIndex) FindID(key []byte) (id int, found bool) { return x.keys.Find(key) }

// AddKey returns the ID of a key, and adds the key as unscanned if it is new.
func (x *KeyIndex) AddKey(key []byte) (int, error) {
	id, isNew, err := x.keys.Add(key)
	if isNew {
		x.records = append(x.records, scanRecord{})
	}
	return id, err
}

// reset empties the index, and keeps its memory.
func (x *KeyIndex) reset() {
	x.keys.Reset(x.Len())
	x.records, x.scanNumber = x.records[:0], 0
}

// beginScan skips 0 when the number wraps around.
func (x *KeyIndex) beginScan() { x.scanNumber = max(x.scanNumber+1, 1) }

// recordItem marks an item's key as returned by the current scan. isNewOrChanged is false for
// a duplicate row, and for one that is unchanged since an earlier scan.
func (x *KeyIndex) recordItem(item *Item) (id int, isNewOrChanged bool, err error) {
	if id, err = x.AddKey(item.Key); err != nil {
		return 0, false, err
	}
	if isNewOrChanged = !x.hasDigest(id, item.Digest); isNewOrChanged && x.wasScanned(id) {
		return 0, false, &ConflictError{string(item.Key)}
	}
	x.updateRecord(id, item)
	return id, isNewOrChanged, nil
}

func (x *KeyIndex) updateRecord(id int, item *Item) {
	x.records[id] = scanRecord{item.Digest, item.version, x.scanNumber, item.Role}
}

// hasDigest reports whether a key's rows are as they were recorded.
func (x *KeyIndex) hasDigest(id int, digest uint64) bool {
	return x.wasEverScanned(id) && x.records[id].digest == digest
}

// wasScanned reports whether the current scan returned a key.
func (x *KeyIndex) wasScanned(id int) bool { return x.records[id].scanNumber == x.scanNumber }

func (x *KeyIndex) wasEverScanned(id int) bool { return x.records[id].scanNumber != 0 }

// countKeys returns the number of keys that predicate accepts, excluding backup copies.
func (x *KeyIndex) countKeys(predicate func(id int) bool) (keyCount int64) {
	for id := range x.records {
		if x.records[id].role != cache.Backup && predicate(id) {
			keyCount++
		}
	}
	return keyCount
}

// forEachBatch passes the keys that predicate accepts to handle, in batches and without values.
func (x *KeyIndex) forEachBatch(ctx context.Context, target *cache.Target, predicate func(id int) bool, handle cache.Handler) error {
	stream := target.NewStream(ctx, handle)
	for id := range x.Len() {
		if predicate(id) && stream.Add(cache.Entry{Key: x.GetKey(id), ID: id, Role: x.GetRole(id)}) != nil {
			break
		}
	}
	return stream.FlushAndClose()
}

func acceptAll(int) bool { return true }
