package counter

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// writeChunk is steps 5 to 8 of the protocol.
func (p *pass) writeChunk(ctx context.Context, counters []*counter, isRetry bool) error {
	keys := listKeys(counters)
	tokens := p.keys.readKeys(ctx, p.state, keys)
	plan := planner{
		mayReseed: p.mayReseed, isFirstPass: p.state.SyncedAt.IsZero(), isSeedingRefused: p.refusal != nil,
		isResumed:     p.job.Counter.AfterLoss == jobs.ResumeAfterLoss,
		changedStates: map[string]keyState{}, blockedRows: p.blockedRows, deltas: p.deltaBuffer[:0],
	}
	for _, c := range counters {
		if !c.hasFailedSlot() {
			plan.planCounter(c, p.rejections[c.name].reason != "")
		}
	}
	if p.deltaBuffer = plan.deltas; len(plan.changedStates) == 0 && len(plan.deltas) == 0 {
		return nil
	}
	if plan.lostKeyCount > 0 {
		p.recordLoss(plan.lostKeyCount)
	}
	for _, delta := range plan.deltas {
		if delta.hasOtherRow { // the batch records the new RowID even if the row rejects delta
			p.reportChange(delta, "applies to the row that has this key now, which another row had before")
		}
	}
	b := batch{Tokens: tokens, Keys: plan.changedStates}
	err := p.commitDeltas(ctx, b, plan.deltas)
	if errors.Is(err, source.ErrRolledBack) && len(plan.deltas) > 0 {
		rejectionErr := err
		// A batch without deltas fails only if the cause is not in a row.
		if err = nil; !isRetry || len(b.Keys) > 0 {
			err = p.commitDeltas(ctx, b, nil)
		}
		if err == nil {
			err = p.isolateRejections(ctx, plan.deltas, rejectionErr)
		}
	}
	if deltas := p.deltasWithoutRow; err == nil && len(deltas) > 0 {
		p.deltasWithoutRow = nil
		err = p.discardDeltas(ctx, deltas)
		plan.writes = slices.DeleteFunc(plan.writes, func(key *counterKey) bool { return key.state.Pending == nil }) // it has stopped those
	}
	if err != nil || len(plan.writes) == 0 {
		return err
	}
	return p.makeWrites(ctx, plan.writes)
}

func (p *pass) commitDeltas(ctx context.Context, b batch, deltas []rowDelta) error {
	// Redis is read for the next chunk while PostgreSQL works on this one.
	var prefetch errgroup.Group
	prefetch.Go(func() (err error) {
		defer recovery.CapturePanic(&err)
		p.selector.prefetchCounters(ctx)
		return nil
	})
	result, err := p.commitBatch(ctx, p.state, b, deltas)
	if err = cmp.Or(err, prefetch.Wait()); err != nil {
		return err
	}
	for i, delta := range deltas {
		switch ordinal := int64(i + 1); {
		case result.absentRows[ordinal] && delta.counter.displacement != nil && delta.counter.hasNoRow:
			p.deltasWithoutRow = append(p.deltasWithoutRow, delta)
		case result.absentRows[ordinal]:
			p.blockedRows[delta.counter.name] = "its row was deleted or got another key during the pass"
		case result.skippedRows[ordinal]:
			p.blockedRows[delta.counter.name] = "another transaction has locked the row, or a trigger or a policy skips it"
			p.skippedCounters = append(p.skippedCounters, delta.counter)
		default:
			p.applyDelta(delta)
		}
	}
	return nil
}

// applyDelta updates the cached counters after delta was committed.
func (p *pass) applyDelta(delta rowDelta) {
	for _, key := range delta.changedKeys {
		key.state.Base = key.observed.value
	}
	receiver := delta.counter
	if receiver.displacement != nil {
		receiver = receiver.receiver
	}
	if receiver == nil {
		return
	}
	if receiver.columnValue += delta.amount; receiver.name != delta.counter.name {
		p.reportChange(delta, "is written to its row, whose key is now "+receiver.name)
	}
}

// commitAcceptedDeltas commits all of deltas that PostgreSQL accepts. The tokens of their reads must be committed already.
func (p *pass) commitAcceptedDeltas(ctx context.Context, deltas []rowDelta) error {
	err := p.commitDeltas(ctx, batch{}, deltas)
	if errors.Is(err, source.ErrRolledBack) {
		return p.isolateRejections(ctx, deltas, err)
	}
	return err
}

// isolateRejections bisects deltas, which PostgreSQL has refused with cause, and commits all that it accepts.
func (p *pass) isolateRejections(ctx context.Context, deltas []rowDelta, cause error) error {
	if len(deltas) == 1 {
		p.rejections[deltas[0].counter.name] = rejection{cause.Error(), time.Now()}
		return nil
	}
	for half := range slices.Chunk(deltas, (len(deltas)+1)/2) {
		if err := p.commitAcceptedDeltas(ctx, half); err != nil {
			return err
		}
	}
	return nil
}

// makeWrites is steps 7 and 8 of the protocol.
func (p *pass) makeWrites(ctx context.Context, writes []*counterKey) error {
	states := map[string]keyState{}
	tokens := p.keys.writeKeys(ctx, p.state, writes, func(key *counterKey, isMade bool) {
		switch {
		case !isMade:
			key.state.Pending = nil
		case key.operation == deleteKey && key.state.Loss != "" && key.counter.keepsLoss():
			key.state.Pending, key.state.Loss = nil, keyReplaced
		case key.operation == deleteKey:
			key.state = key.state.completeWrite()
			p.PrunedCount++
		default:
			if key.state.Loss != "" { // its changes were discarded until now
				p.state.extendLossPeriod(time.Now().UTC())
				p.hasLoss = true
			}
			key.state = key.state.completeWrite()
			p.WrittenCount++
		}
		states[key.name] = key.state
	})
	if len(states) == 0 {
		return nil
	}
	_, err := p.commitBatch(ctx, p.state, batch{Tokens: tokens, Keys: states}, nil)
	return err
}
