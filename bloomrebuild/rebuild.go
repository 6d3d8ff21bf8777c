// Package bloomrebuild builds a bloom filter from a full scan of IDs, without losing an existing ID.
//
// The race is with an ID that is created during the scan:
//
//  1. The scan takes its snapshot.
//  2. The application creates an ID, and adds it to the old filter.
//  3. The new filter, which is missing the ID, replaces the old one.
//
// Three mechanisms resolve it. filter.Add records IDs in a journal, which the swap atomically applies to the new filter.
// With an increasing column, cursor reads just before and after the swap find the other new IDs quickly. And the query is
// always read again in full, once the transactions that were open at the swap have ended. For a long transaction that read
// is deferred to CatchUp.
package bloomrebuild

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/filter"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

// rebuild is one Run.
type rebuild struct {
	*session
	// buildID names the run in the filter's record and in its staging key.
	buildID   string
	startTime time.Time
	// initial is the live filter at the start of the run.
	initial filterSnapshot
	staging *stagingFilter
	journal *journalReader
	memory  memoryLimit
	sample  itemSample
	// hasCursorFoundIDs is set if the cursor returned IDs that the scan missed.
	hasCursorFoundIDs bool
	result            jobs.Result
}

// Run builds a filter in a staging key, swaps it in, and catches up. Overridden params give only a subset of the rows, so it
// then adds them to the live filter instead.
func (Kind) Run(ctx context.Context, env *runner.Env) (jobs.Result, error) {
	startTime := time.Now()
	s, err := openSession(ctx, env)
	if err != nil {
		return jobs.Result{}, err
	}
	defer s.close()
	if env.IsPartial {
		return s.addPartialResult(ctx)
	}
	return s.rebuildFilter(ctx, startTime)
}

func (s *session) rebuildFilter(ctx context.Context, startTime time.Time) (jobs.Result, error) {
	r := &rebuild{session: s, buildID: rand.Text(), startTime: startTime}
	var group errgroup.Group
	group.Go(func() error { return s.checkTransactionViews(ctx) })
	err := r.readInitialFilter(ctx)
	if err := cmp.Or(err, group.Wait()); err != nil {
		return r.result, err
	}
	if err := s.removeTTL(ctx, r.initial); err != nil { // also if the rebuild fails
		return r.result, err
	}
	if err := r.handleDataLoss(ctx); err != nil {
		return r.result, err
	}
	swap, err := r.replaceFilter(ctx)
	if errors.Is(err, runner.ErrShrunk) && r.initial.isBuiltByPreheat && r.initial.BuildID != "" && (r.initial.IsCatchUpDue || r.hasServerChanged()) {
		// The old filter stays live, so restore the IDs that a crashed run or a Redis restart lost.
		err = errors.Join(err, s.repeatCatchUp(ctx, r.initial.BuildID))
	}
	if err != nil {
		return r.result, err
	}
	r.result.KeyCount, r.result.WrittenCount, r.result.LoadSeconds = 1, 1, time.Since(startTime).Seconds()
	if r.initial.exists && r.initial.otherOwner != "" {
		r.result.Warnings = append(r.result.Warnings, fmt.Sprintf("filter %q was built by job %s, and was replaced; "+
			"unless this job is that one renamed, give one of them another key", s.job.Key, r.initial.otherOwner))
	}
	if err := s.catchUp(ctx, r.buildID, swap); err != nil {
		return r.result, fmt.Errorf("the new filter is live, but may be missing IDs that were created during the scan; "+
			"its catch-up stays due until the job runs again: %w", err)
	}
	if err := s.fillResult(ctx, &r.result); err != nil {
		return r.result, err
	}
	// The new filter is complete, so an old one that cannot be deleted does not fail the run.
	pruned, err := pruneOldFilters(ctx, s.env, false)
	r.result.PrunedCount, r.result.Warnings = pruned.PrunedCount, append(r.result.Warnings, pruned.Warnings...)
	if err != nil {
		r.result.Warnings = append(r.result.Warnings, err.Error())
	}
	return r.result, nil
}

// readInitialFilter also refuses a key that the run must not replace.
func (r *rebuild) readInitialFilter(ctx context.Context) (err error) {
	if r.initial, err = r.readSnapshot(ctx); err != nil && (!r.env.Force || !errors.Is(err, filter.ErrLaterVersion)) {
		return err
	}
	return cmp.Or(r.checkKeyType(ctx, r.initial), r.checkOwner(ctx, r.initial))
}

// prepareScan takes the steps that precede the scan and do not depend on each other.
func (r *rebuild) prepareScan(ctx context.Context) (storageDigest string, err error) {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		if err := r.claimSwap(ctx, r.buildID); err != nil {
			return err
		}
		return registerFilter(ctx, r.cache, r.job, r.env.Job.Name)
	})
	group.Go(func() (err error) {
		r.journal, err = openJournalReader(ctx, r.store)
		return err
	})
	group.Go(func() (err error) {
		r.memory, err = r.readMemoryLimit(ctx, r.initial.parameters.GetByteCount())
		return err
	})
	group.Go(func() (err error) {
		storageDigest, err = r.readStorageDigest(ctx)
		return err
	})
	err = group.Wait()
	return storageDigest, err
}

// replaceFilter builds the new filter and makes it live. Until its last step the live filter is untouched.
func (r *rebuild) replaceFilter(ctx context.Context) (_ swapResult, err error) {
	storageDigest, err := r.prepareScan(ctx)
	if err != nil {
		return swapResult{}, err
	}
	r.staging = newStagingFilter(r.store, r.buildID)
	defer func() {
		if err != nil {
			r.staging.discardKey(ctx)
		}
	}()
	stop := r.startKeepAlive(ctx)
	defer stop()

	if err := r.buildStagingFilter(ctx, r.memory); err != nil {
		return swapResult{}, err
	}
	rescannedRows, err := r.rescanIfStorageChanged(ctx, storageDigest, r.staging.Filter)
	if err != nil {
		return swapResult{}, err
	}
	r.result.RowCount = max(r.result.RowCount, rescannedRows)
	if err := r.staging.verifySample(ctx, r.sample.items); err != nil {
		return swapResult{}, err
	}
	lastTakenID, err := r.catchUpStaging(ctx)
	if err != nil {
		return swapResult{}, err
	}
	stop()
	return r.swapFilter(ctx, lastTakenID)
}

// keepAliveInterval is the period of startKeepAlive. Tests lower it.
var keepAliveInterval = stagingTTL / 6

// startKeepAlive periodically extends the staging key's TTL and reads the journal, until stop is called.
func (r *rebuild) startKeepAlive(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		for tick := time.Tick(keepAliveInterval); ; {
			select {
			case <-ctx.Done():
				return
			case <-tick:
			}
			// The next tick retries, and a persistent error also fails the run's own commands.
			if err := errors.Join(r.staging.extendTTL(ctx), r.journal.readNewEntries(ctx)); err != nil && ctx.Err() == nil {
				r.env.Log.Warn("could not extend the staging filter's TTL or read the journal", "key", r.job.Key, "error", err)
			}
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}

// checkShrink keeps an empty or much smaller result from replacing the live filter.
func (s *session) checkShrink(rowCount int64, snapshot filterSnapshot) error {
	lastRows := s.getLastRowCount(snapshot)
	if rowCount == 0 && lastRows == 0 && !s.env.Force && !s.env.IsPartial && s.job.MaxShrink < 1 {
		return fmt.Errorf("%w: the query returned 0 rows, and an empty filter would report every ID as absent; "+
			"if that is right, run with --force", runner.ErrShrunk)
	}
	return s.env.GuardShrink(rowCount, lastRows, s.job.MaxShrink)
}

// getLastRowCount prefers the filter's record, which also reflects a run that swapped and then failed. If both that and the
// job's record are missing, it returns the filter's item count.
func (s *session) getLastRowCount(snapshot filterSnapshot) int64 {
	if snapshot.BuildID != "" {
		return snapshot.RowCount
	}
	if s.env.LastRowCount == 0 && snapshot.isBuiltByPreheat {
		return snapshot.itemCount
	}
	return s.env.LastRowCount
}

func (s *session) addPartialResult(ctx context.Context) (jobs.Result, error) {
	if _, err := s.readFilterStats(ctx); err != nil {
		return jobs.Result{}, fmt.Errorf("a run with overridden params only adds to the live filter: %w", err)
	}
	s.env.RateLimiter.BeginPhase("adding", 0)
	counts, err := s.addAllRows(ctx)
	result := jobs.Result{RowCount: counts.itemCount, NullRowCount: counts.nullCount, KeyCount: 1}
	if err != nil {
		return result, err
	}
	result.Warnings = []string{"params were overridden, so the IDs were added to the live filter and it was not rebuilt"}
	result.Filter, err = s.readFilterStats(ctx)
	return result, err
}
