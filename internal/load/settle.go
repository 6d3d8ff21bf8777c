package load

import (
	"context"
	"database/sql/driver"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keyset"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// Applications update a row, then delete its key. That races with a run:
//
//  1. the run reads v1
//  2. the application commits v2
//  3. the application deletes the key, which does not exist yet
//  4. the run writes v1, which is now stale
//
// So after its last write to a scope a run settles it: it reads the scope again, in a new
// snapshot. That read detects a commit before it, and a commit after it is
// followed by the application's own delete.
//
// A key whose row changes between any two reads never settles that way. But the
// race needs a delete that finds no key, and by then the key exists. So the run
// reads the key's fingerprint, then takes a snapshot, and writes only if the
// fingerprint is unchanged. The delete that follows a later commit either prevents
// that write or removes it.

// keyState is a key's progress through a run.
type keyState uint8

const (
	// keyUntouched is in the key index, but this run has not written it.
	keyUntouched keyState = iota
	// keyUnsettled was written, and no later read has confirmed its value.
	keyUnsettled
	// keyRewritten changed, and was written again during the current read.
	keyRewritten
	// keyChanging changed after every write so far, and needs a conditional write.
	keyChanging
	// keyWithoutRow was written, and a later read did not return its row.
	keyWithoutRow
	keySettled
	keyPendingDelete
	keyDeleted
	// keyAbsent has a row, and is meant to be missing from Redis.
	keyAbsent
	// keyAwaitingGuard has no row any more, and is pruned once the shrink guard has seen the whole job.
	keyAwaitingGuard
)

// minVersionCheckRatio is the share of a part's keys from which comparing all versions is cheaper than looking the keys up.
const minVersionCheckRatio = 0.05

// settleKeys leaves each key that was written either equal to its row or absent.
func (p *partLoader) settleKeys(ctx context.Context) error {
	if err := p.settleUnchangedVersions(ctx); err != nil {
		return err
	}
	err := p.compareWithQuery(ctx, Scan{phase: "settling"}, func(item *Item, stream *cache.Stream, id int) error {
		if p.reader.isReadUnlimited.Load() {
			p.states[id] = keyChanging // writeChangingKeys reads it with the LIMIT
			return nil
		}
		p.states[id] = keyRewritten
		p.updateRecord(id, item)
		return item.SendTo(stream, id)
	})
	if err != nil {
		// A rewrite that may have failed leaves a value that is known to be stale.
		p.changeState(keyRewritten, keyPendingDelete)
		return err
	}
	p.updateResult(func(result *jobs.Result) { result.RewrittenCount += p.countKeys(p.isInState(keyRewritten)) })
	p.changeState(keyRewritten, keyUnsettled)

	if err := p.compareWithQuery(ctx, Scan{phase: "settling again"}, p.moveChangedKeysTo(keyChanging)); err != nil {
		return err
	}
	if err := p.writeChangingKeys(ctx); err != nil {
		return err
	}
	// A table that was truncated since the first read must not bypass the guard.
	for id, state := range p.states {
		if state == keyWithoutRow && p.guard != nil && p.survivesFailure[id] {
			p.states[id] = keyAwaitingGuard
		}
	}
	return p.deleteKeys(ctx, p.isInState(keyWithoutRow, keyChanging, keyPendingDelete))
}

// settleUnchangedVersions settles the keys whose row has the same version in a new snapshot, so that only the others travel again.
func (p *partLoader) settleUnchangedVersions(ctx context.Context) error {
	if !p.firstScan.withVersions || p.strategy.versioned == nil || p.reader.partByBucket != nil ||
		float64(p.countKeysInState(keyUnsettled)) <= minVersionCheckRatio*float64(p.Len()) {
		return nil
	}
	query := p.strategy.versioned.SelectVersions(p.reader.scope.Range, p.encoder.BuildSelectList())
	var versions keyset.HashMap
	err := p.queryWithRetry(ctx, func(db *source.DB) error {
		return db.Read(ctx, query, func(row []driver.Value) error {
			versions = keyset.HashMap{}
			versions.ReserveCapacity(len(row[0].([]byte)) / source.VersionBytes)
			for version := range slices.Chunk(row[0].([]byte), source.VersionBytes) {
				versions.Set(binary.BigEndian.Uint64(version), 1)
			}
			return nil
		})
	})
	for id, state := range p.states {
		if err == nil && state == keyUnsettled && versions.Get(p.records[id].version) != 0 {
			p.states[id] = keySettled
		}
	}
	return err
}

// changeHandler is called for a key whose rows differ from those that were written. It must not write item if isReadUnlimited is set.
type changeHandler func(item *Item, stream *cache.Stream, id int) error

func (p *partLoader) moveChangedKeysTo(state keyState) changeHandler {
	return func(_ *Item, _ *cache.Stream, id int) error {
		p.states[id] = state
		return nil
	}
}

// newSettlingScan limits scan to the keys in a state, unless they are so many that a selection gains nothing.
func (p *partLoader) newSettlingScan(scan Scan, state keyState) Scan {
	scan.SkipsInvalidRows, scan.Only = true, p.reader.scope.Keys
	if p.countKeysInState(state) <= p.Len()/2 || p.reader.isSlowRanking() {
		scan.Only = p.selectKeys(p.isInState(state))
	}
	scan.Guard = p.firstScan.Guard
	return scan
}

var errAllCompared = errors.New("all unsettled keys are compared")

// compareWithQuery reads the query again for the unsettled keys. Each becomes keySettled
// or keyWithoutRow, or is passed to onChange.
func (p *partLoader) compareWithQuery(ctx context.Context, scan Scan, onChange changeHandler) error {
	remainingCount := p.countKeysInState(keyUnsettled)
	if remainingCount == 0 {
		return nil
	}
	scan.mayOmitLimit = true
	err := p.streamRows(ctx, p.newSettlingScan(scan, keyUnsettled), p.rewriteEntries, func(stream *cache.Stream) Visitor {
		return func(item *Item) error {
			// A stopped run, which ignores the rate limit, reads only as far as it wrote.
			if remainingCount == 0 && scan.IgnoresRateLimit {
				return errAllCompared
			}
			id, isKnown := p.FindID(item.Key)
			if !isKnown || p.states[id] != keyUnsettled {
				return nil
			}
			if remainingCount--; p.hasDigest(id, item.Digest) {
				p.states[id] = keySettled
				return nil
			}
			return onChange(item, stream, id)
		}
	})
	if err != nil && !errors.Is(err, errAllCompared) {
		return err
	}
	p.changeState(keyUnsettled, keyWithoutRow)
	return nil
}

func (p *partLoader) rewriteEntries(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
	skippedBefore := writer.GetSkippedCount()
	err := p.WriteEntries(ctx, writer, entries)
	if skippedCount := writer.GetSkippedCount() - skippedBefore; err == nil {
		p.rewriteCount.Add(int64(len(entries) - skippedCount))
	}
	return err
}

func (p *partLoader) deleteKeys(ctx context.Context, predicate func(id int) bool) error {
	if err := p.forEachBatch(ctx, p.Target, predicate, cache.DeleteKeys); err != nil {
		return err
	}
	p.updateResult(func(result *jobs.Result) { result.DroppedCount += p.countKeys(predicate) })
	for id := range p.Len() {
		if predicate(id) {
			p.states[id] = keyDeleted
		}
	}
	return nil
}
