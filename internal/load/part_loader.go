package load

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/jobs"
)

// partLoader does a run's work on one part: read, encode, write, settle.
type partLoader struct {
	*Run
	*Part
	firstScan Scan
}

// loadPart is the partFunc of a run.
func (r *Run) loadPart(ctx context.Context, part *Part) error {
	keys := part.reader.scope.Keys
	p := &partLoader{Run: r, Part: part, firstScan: Scan{Only: keys, withVersions: keys == nil}}
	// A staging key that is filled while rows are read would precede the memory check.
	p.firstScan.AllowsStaging = r.Job.Warmup != nil && r.Job.Warmup.Overwrite && r.memory == nil
	if r.guard != nil && keys == nil {
		p.firstScan.Guard = r.guard.CheckRows
	}
	err := p.writeRows(ctx)
	if err == nil && r.Job.IsSettlingEnabled() {
		err = p.settleKeys(ctx)
	}
	if err != nil {
		// The read that settles this part must not feed another one's load.
		part.reader.abort(err)
		p.settleAfterFailure(err)
		return err
	}
	return p.logOutcomes()
}

// writeRows passes a batch to the kind once it has passed the checks that protect other keys.
func (p *partLoader) writeRows(ctx context.Context) error {
	err := p.loadRows(ctx, p.firstScan, acceptNewOrChanged, func(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
		if err := p.memory.admitBatch(ctx, entries); err != nil {
			return err
		}
		if err := p.checkKeyTypes(ctx, entries); err != nil {
			return err
		}
		return p.write(ctx, p.Part, writer, entries)
	})
	p.growStates(p.Len())
	// Neither of a key's two values can be trusted.
	if conflict, isConflict := errors.AsType[*ConflictError](err); isConflict {
		if id, _ := p.FindID([]byte(conflict.key)); p.states[id] == keyUnsettled {
			p.states[id] = keyPendingDelete
		}
	}
	p.updateResult(func(result *jobs.Result) { result.LoadSeconds = time.Since(p.StartedAt).Seconds() })
	return err
}

var outcomesByState = map[keyState]keyOutcome{keyDeleted: outcomeDropped, keyAbsent: outcomeAbsent, keyAwaitingGuard: outcomeLostRow}

func (p *partLoader) logOutcomes() error {
	p.updateResult(func(*jobs.Result) {
		p.loadedCount, p.indexedCount = p.loadedCount+p.countKeys(acceptAll), p.indexedCount+p.Len()
		p.droppedCount += p.countKeys(p.isInState(keyDeleted))
	})
	for id, state := range p.states {
		outcome := outcomeLoaded
		if state != keySettled && state != keyUntouched && state != keyUnsettled {
			outcome = outcomesByState[state]
		}
		if err := p.log.addOutcome(p.GetKey(id), outcome, p.GetRole(id), p.records[id].digest); err != nil {
			return err
		}
	}
	return nil
}

// runConcurrently overlaps the round trips of independent steps.
func runConcurrently(ctx context.Context, steps ...func(context.Context) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, step := range steps {
		group.Go(func() (err error) {
			defer recovery.CapturePanic(&err)
			return step(ctx)
		})
	}
	return group.Wait()
}
