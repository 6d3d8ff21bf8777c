package load

import (
	"context"
	"time"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/load/keylist"
)

// On one server a key list and its keys are lost together, or roll back together in
// a failover. On a Cluster one shard can do either alone, which would leave a key
// that has no row and is on no list:
//
//   - the list's shard loses the list, and the key stays on another, or
//   - the key's shard loses the delete, and the list has recorded the removal.
//
// So there a list has a backup, half the slots away and thus on another shard. It
// receives each added key, and keeps a removed one until a later compaction. It is
// read only when data may have been lost.

func (r *KeyRegistry) newBackup(name string) *KeyRegistry {
	if !r.target.IsCluster() {
		return nil
	}
	slot := (format.ComputeSlot(r.key) + format.SlotCount/2) % format.SlotCount
	return &KeyRegistry{target: r.target, job: r.job, key: r.target.Names.BuildKeyInSlot(slot, name), list: r.list + 1, label: r.label, seals: map[string]keylist.Label{}}
}

// isRestoredFromBackup reports whether the list was empty when it was read, and its backup was not.
func (r *KeyRegistry) isRestoredFromBackup() bool {
	return r.backup != nil && r.length <= 1 && len(r.backup.labels) > 0
}

// readBackup follows read, and adds the backup's keys to log.
func (r *KeyRegistry) readBackup(ctx context.Context, log *keyLog) error {
	if r.backup == nil {
		return nil
	}
	return r.backup.readKeys(ctx, log, nil)
}

// synchronizeBackup follows Open and read. If data loss is suspected or the backup is
// empty, it reads the backup, and appends to it the keys that only the list has.
func (r *KeyRegistry) synchronizeBackup(ctx context.Context, log *keyLog, isDataLossSuspected bool) error {
	if r.backup == nil || !isDataLossSuspected && r.backup.length > 1 {
		return nil
	}
	if err := r.readBackup(ctx, log); err != nil {
		return err
	}
	_, err := r.backup.appendKeys(ctx, log, func(facts *keyFacts) (keylist.Label, bool) {
		label, isListed := r.getOwnLabel(facts)
		_, isInBackup := r.backup.getOwnLabel(facts)
		if isInBackup && !isListed && r.listedKeys != nil {
			r.listedKeys.setListing(facts.key, listingOther)
		}
		return label, isListed && !isInBackup
	})
	return err
}

// replaceBackup replaces the backup with the logged keys that getLabel lists.
func (r *KeyRegistry) replaceBackup(ctx context.Context, log *keyLog, getLabel labelFunc, expireAt time.Time) error {
	if r.backup == nil {
		return nil
	}
	if err := r.backup.Open(ctx, expireAt); err != nil {
		return err
	}
	if hasKeys, err := r.backup.compactList(ctx, log, getLabel, expireAt); err != nil || hasKeys {
		return err
	}
	return r.backup.truncateList(ctx, 0)
}
