package runner

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/lock"
)

// maxErrorBytes bounds the stored error text.
const maxErrorBytes = 2000

// ErrUnrecorded is wrapped by the error of a run whose outcome could not be stored.
var ErrUnrecorded = errors.New("the run could not be recorded")

// finishRun determines the run's outcome and records it, while the lease is still held. It returns the run's error.
func (a *attempt) finishRun(callerCtx context.Context, err error) error {
	a.run.Seconds = time.Since(a.run.Started).Seconds()
	ctx := context.WithoutCancel(callerCtx)
	if leaseErr := a.lease.Err(); leaseErr != nil && !errors.Is(err, lock.ErrLost) {
		err = errors.Join(leaseErr, err)
	}
	switch a.isSuperseded = errors.Is(err, lock.ErrLost) && a.checkSuperseded(ctx); {
	case err == nil:
		a.run.Outcome = state.OK
	case a.isSuperseded:
		a.run.Outcome, err = state.Cancelled, fmt.Errorf("%w: %w", ErrSuperseded, lock.ErrLost)
	case errors.Is(err, lock.ErrLost):
		a.run.Outcome = state.LostLease
		err = a.wrapLeaseLoss(ctx, err)
	case errors.Is(err, ErrTimeout):
		a.run.Outcome = state.TimedOut
	case callerCtx.Err() != nil:
		a.run.Outcome, a.run.StoppedBy = state.Cancelled, findStopper(callerCtx)
	default:
		a.run.Outcome = state.Failed
	}
	if a.run.HasTimedOutBatch {
		a.run.Warnings = append(a.run.Warnings,
			"the Cluster did not answer a batch in time; it may still overwrite newer values, so the job should run again")
	}
	if err != nil {
		a.run.Error = strings.ToValidUTF8(err.Error()[:min(len(err.Error()), maxErrorBytes)], "")
	}

	if a.run.Purpose == state.Reload && !a.mayHaveWrittenLate() {
		// The delete queue reports and retries its own failures.
		if a.options.isManualReload {
			ctx, cancel := context.WithTimeout(ctx, startRetryTimeout)
			defer cancel()
			a.appendHistory(ctx, a.run)
		}
		return err
	}
	a.isRefused = errors.Is(err, ErrRefused)

	retryTimeout := redisRetryTimeout
	// Redis may be the cause of err, and the job stays due without the record. Only a late write must be recorded.
	if err != nil && !a.mayHaveWrittenLate() {
		retryTimeout = startRetryTimeout
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, 2*startRetryTimeout)
		defer cancel()
	}
	var isHistoryEntry bool
	recordErr := retry.Do(ctx, retryTimeout, nil, func() error {
		record, err := a.recordUpdater.Update(ctx, a.target, func(record *state.Record) error {
			// The lease is checked after the read, so that a leader that was suspended since its work ended detects its successor.
			isHistoryEntry = a.applyRun(record, a.lease.Err(), time.Now().UTC())
			return nil
		})
		if daemonOptions := a.options.Daemon; daemonOptions != nil && err == nil {
			daemonOptions.LastCheckpoint = record.Checkpoint
		}
		return err
	})
	if err == nil && a.run.Outcome == state.LostLease {
		err = a.lease.Err()
	}
	if recordErr != nil {
		return errors.Join(err, fmt.Errorf("%w: %w", ErrUnrecorded, recordErr))
	}
	a.hasHistoryEntry = isHistoryEntry
	if a.run.Outcome == state.OK && a.isFullLoad() {
		a.liftStop(ctx)
	}
	return err
}

// releaseLease appends the run to the history meanwhile, which needs no lease.
func (a *attempt) releaseLease(ctx context.Context) {
	var release sync.WaitGroup
	defer release.Wait()
	release.Go(a.lease.Release)
	if a.hasHistoryEntry {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*startRetryTimeout)
		defer cancel()
		a.appendHistory(ctx, a.run)
	}
}

// wrapLeaseLoss adds advice to the error of a lost lease.
func (a *attempt) wrapLeaseLoss(ctx context.Context, err error) error {
	ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
	defer cancel()
	if stats, _ := a.Cache.ReadShardInfo(ctx, "stats"); stats.Sum("evicted_keys") > 0 && a.stateClient == a.Cache {
		err = fmt.Errorf("%w; this Redis evicts keys, so consider a `state:` Redis for leases", err)
	}
	if a.mayHaveWrittenLate() {
		err = fmt.Errorf("%w; on a Cluster its last writes may have been applied late, so the job must run again", err)
	}
	return err
}
