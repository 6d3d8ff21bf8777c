package load

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keylist"
)

// ErrIncomplete marks a run that failed or was stopped after it had written keys.
var ErrIncomplete = errors.New("the run is incomplete")

// A failed run has shutdownTimeout plus shutdownTimePerKey for each key to settle,
// and as long again to delete the rest.
const (
	shutdownTimeout    = 2 * time.Second
	shutdownTimePerKey = 4 * time.Microsecond
	maxShutdownTimeout = 8 * time.Second
)

// openUnsettledKeys opens the list through which a killed warm-up leaves its keys to the next whole
// run. A refresh needs none, since its next run compares every key and prunes by its key list.
func (r *Run) openUnsettledKeys(ctx context.Context) error {
	if r.Job.Warmup == nil || !r.Job.IsSettlingEnabled() {
		return nil
	}
	r.unsettledKeys = NewKeyRegistry(r.Target, r.Job, "unsettled", keylist.AddUntemplated)
	if err := r.unsettledKeys.Open(ctx, r.listExpireAt); err != nil || !r.IsWhole() {
		return err
	}
	return r.unsettledKeys.readKeys(ctx, r.log, nil)
}

// isInherited reports whether a killed run left a key unsettled that has no row in this one.
func (r *Run) isInherited(facts *keyFacts) bool {
	return facts.outcome == outcomeNone && facts.labelIndexes[unsettledList]|facts.labelIndexes[unsettledBackupList] != 0
}

func (r *Run) closeUnsettledKeys(ctx context.Context) error {
	switch {
	case r.unsettledKeys == nil, r.Target.HasTimedOutBatch(): // then any batch may still arrive, so its keys stay listed for the rerun
		return nil
	case !r.IsWhole():
		return r.unsettledKeys.rollBack(ctx)
	}
	expireAt, err := r.getListExpiry()
	// A failover may lose a delete, so the backup keeps the deleted keys.
	getDeletedLabel := func(facts *keyFacts) (keylist.Label, bool) {
		return r.unsettledKeys.label, facts.outcome == outcomeDropped
	}
	return errors.Join(err, r.unsettledKeys.truncateList(ctx, 0), r.unsettledKeys.replaceBackup(ctx, r.log, getDeletedLabel, expireAt))
}

// settleAfterFailure settles what a failed or stopped part wrote, and deletes what it cannot settle in time.
func (p *partLoader) settleAfterFailure(failure error) {
	isUnsettled := p.isInState(keyUnsettled, keyChanging, keyWithoutRow, keyPendingDelete)
	if p.LeaseContext.Err() == nil && !errors.Is(failure, cache.ErrFenced) && p.countKeys(isUnsettled) > 0 {
		p.settleBeforeShutdown(func(id int) bool { return isUnsettled(id) && !p.survivesFailure[id] })
	}
	// The states are complete even if the index could not be restored from the spool.
	for id := range p.states {
		if isUnsettled(id) && (id >= p.Len() || p.GetRole(id) != cache.Backup) {
			p.unsettledCount.Add(1)
		}
	}
}

func (p *partLoader) settleBeforeShutdown(mustDelete func(id int) bool) {
	p.RateLimiter.BeginPhase("settling before it stops", 0)
	timeout := min(shutdownTimeout+time.Duration(p.Target.GetWrittenCount())*shutdownTimePerKey, maxShutdownTimeout)
	readContext, cancel := context.WithTimeout(p.LeaseContext, timeout)
	defer cancel()
	if p.Target.AbortDelayedBatches(readContext) != nil {
		return
	}
	_ = p.compareWithQuery(readContext, Scan{IgnoresRateLimit: true}, p.moveChangedKeysTo(keyPendingDelete)) // the states show how far it got
	deleteContext, cancel := context.WithTimeout(p.LeaseContext, timeout)
	defer cancel()
	_ = p.deleteKeys(deleteContext, mustDelete) // likewise
}

// describeFailure follows the last part, and adds to failure what has become of the written keys.
func (r *Run) describeFailure(failure error) error {
	if unsettledCount := r.unsettledCount.Load(); unsettledCount > 0 {
		return fmt.Errorf("%w; %w: it was interrupted before it settled up to %d keys, which may be stale until the next run settles them",
			failure, ErrIncomplete, unsettledCount)
	}
	if !r.Job.IsSettlingEnabled() || r.Result.WrittenCount == 0 {
		return failure
	}
	if r.unsettledKeys != nil && !r.Target.HasTimedOutBatch() {
		ctx, cancel := context.WithTimeout(r.LeaseContext, shutdownTimeout)
		defer cancel()
		_ = r.unsettledKeys.truncateList(ctx, r.unsettledKeys.length) // if it stays, the next run settles once more
	}
	return fmt.Errorf("%w; %w, but the written keys are settled or deleted", failure, ErrIncomplete)
}
