package load

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// WriteFunc is how a kind writes one batch of a part. It passes the entries that need settling to Part.MarkWritten.
type WriteFunc func(ctx context.Context, part *Part, writer *cache.BatchWriter, entries []cache.Entry) error

// Run is what a run of a warm-up and of a refresh share. The steps are
// OpenRegistry, LoadAndSettle and Finish.
type Run struct {
	*Loader
	// Only is nil unless the run is limited to some keys, as a repair is.
	Only *Selection
	// Registry lists every key that the job has written and not pruned.
	Registry *KeyRegistry
	// HandlesOrphans is true if keys with no row are pruned, or named by a verifier.
	HandlesOrphans bool

	// resultMu guards Result and the counts of keys while parts run.
	resultMu sync.Mutex
	Result   jobs.Result
	// loadedCount counts the keys that the parts loaded, and droppedCount those of them that settling deleted.
	loadedCount, droppedCount int64
	// indexedCount is loadedCount with backup copies.
	indexedCount int
	// rewriteCount counts the writes of settling.
	rewriteCount atomic.Int64
	// unsettledCount counts the keys that failed parts have left unsettled.
	unsettledCount atomic.Int64

	log   *keyLog
	write WriteFunc
	// guard, memory and unsettledKeys are nil for the jobs that have none.
	guard  *ShrinkGuard
	memory *memoryGuard
	// unsettledKeys lists what a warm-up has written, until the run ends.
	unsettledKeys *KeyRegistry
	otherOwners   *keylist.Owners
	// listedCount is the number of distinct keys that belong on the key list.
	listedCount int64
	// listExpireAt is when the key lists expire; zero means never.
	listExpireAt time.Time
	// storedCheckpoint is what an interrupted run has left in Redis, or empty.
	storedCheckpoint []byte
	// resumed is nil unless the run continues an interrupted one.
	resumed *checkpoint
	// needsTypeCheck is false if no existing key can have another type than the job's.
	needsTypeCheck bool
	// unselectedKeys are the job's keys that an event's params do not select. It is nil except after a switch.
	unselectedKeys *keyQueue
}

// Execute opens a run of the job's keys, or of only some, and passes it to work.
func Execute(ctx context.Context, env *runner.Env, only *Selection, work func(*Run) error) (jobs.Result, error) {
	hasTimedOutReload := false
	result, err := WithLoader(ctx, env, func(loader *Loader) (jobs.Result, error) {
		run := loader.newRun(only)
		defer run.log.close()
		if err := loader.checkNamedKeys(only); err != nil {
			return jobs.Result{}, err
		}
		if env.Job.Follow != nil && env.Fence != (cache.Fence{}) {
			stop, err := run.Target.SkipClaimedKeys(ctx, cache.NewClaims(env.Cache, state.BuildFollowName(env.Job)), env.Job.Timeout)
			if err != nil {
				return jobs.Result{}, err
			}
			defer stop(env.LeaseContext)
			if env.Job.HasParamFrom(jobs.EffectiveTime) {
				run.Target.ChangeLog = new(cache.NewChangeLog(env.Cache, state.BuildFollowName(env.Job)))
			}
		}
		err := work(run)
		if err == nil {
			hasTimedOutReload, err = run.reloadUnselectedKeys(ctx, work)
		}
		return run.Result, err
	})
	result.HasTimedOutBatch = result.HasTimedOutBatch || hasTimedOutReload
	return result, err
}

// newRun returns a run whose log must be closed.
func (l *Loader) newRun(only *Selection) *Run {
	operation := keylist.AddPersistent
	if l.Job.Warmup != nil {
		if operation = keylist.AddExpiring; l.IsPartial {
			operation = keylist.AddPartial
		}
	}
	return &Run{
		Loader: l, Only: only, Registry: NewKeyRegistry(l.Target, l.Job, keylist.ListName, operation),
		HandlesOrphans: l.Job.IsSettlingEnabled() || only != nil || l.Job.Follow != nil, log: newKeyLog(), needsTypeCheck: true,
	}
}

// IsWhole reports whether the run reads all of the job's rows.
func (r *Run) IsWhole() bool { return r.Only == nil && !r.IsPartial }

func (r *Run) updateResult(change func(*jobs.Result)) {
	r.resultMu.Lock()
	defer r.resultMu.Unlock()
	change(&r.Result)
}

// CountDroppedKeys returns how many keys the run loaded, and how many of them it had to delete again.
func (r *Run) CountDroppedKeys() (loadedCount, droppedCount int64) {
	return r.loadedCount, r.droppedCount
}

// getListExpiry returns a time by which all keys of this run have expired, or the zero time if they never do.
func (r *Run) getListExpiry() (time.Time, error) {
	if r.Job.Warmup == nil {
		return time.Time{}, nil
	}
	latest, err := r.Expiry.GetLatestExpiry()
	return latest.Add(r.Job.Timeout), err
}

// OpenRegistry prepares the key lists, and reads which keys earlier runs have written. Meanwhile it plans the query.
func (r *Run) OpenRegistry(ctx context.Context) (err error) {
	if r.listExpireAt, err = r.getListExpiry(); err != nil {
		return err
	}
	// Each step takes about two round trips, on a connection of its own.
	steps := []func(context.Context) error{r.openMainList, func(ctx context.Context) error {
		if err := r.checkSeededKeys(ctx); err != nil {
			return err
		}
		return keylist.Register(ctx, r.Cache, r.Job)
	}, func(ctx context.Context) error {
		if err := r.takeCheckpoint(ctx); err != nil {
			return err
		}
		return r.openUnsettledKeys(ctx)
	}}
	if r.Only == nil {
		steps = append(steps, r.chooseStrategy)
	}
	if err := runConcurrently(ctx, steps...); err != nil || r.Only != nil {
		return err
	}
	_, isSealed := r.Registry.GetSeal()
	if err := r.Registry.synchronizeBackup(ctx, r.log, r.DataLossSuspected || !isSealed); err != nil {
		return err
	}
	if r.unsettledKeys != nil && r.IsWhole() {
		if err := r.unsettledKeys.synchronizeBackup(ctx, r.log, r.DataLossSuspected); err != nil {
			return err
		}
	}
	if err := r.openShrinkGuard(ctx); err != nil || isSealed {
		return err
	}
	if err := r.sampleKeyTypes(ctx); err != nil {
		return err
	}
	return r.scanUnlistedKeys(ctx)
}

// openMainList does not read the list for a run of some keys, whose time then does not grow with the job.
func (r *Run) openMainList(ctx context.Context) error {
	if err := r.Registry.Open(ctx, r.listExpireAt); err != nil || r.Only != nil && !r.IsPartial {
		return err
	}
	r.Registry.listedKeys = &listedKeys{}
	if r.Registry.length > 1 {
		r.Registry.listedKeys.listings.ReserveCapacity(int(min(r.LastRowCount, maxHashedKeys)))
	}
	return r.Registry.readKeys(ctx, r.log, r.Only)
}

// LoadAndSettle passes the query's keys to write and settles them, one scope after another. It then
// deletes the job's keys that have no row.
func (r *Run) LoadAndSettle(ctx context.Context, phase string, write WriteFunc) error {
	r.RateLimiter.BeginPhase(phase, r.strategy.expectedRowCount)
	r.write, r.memory = write, r.newMemoryGuard(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { r.Target.WatchTermAhead(ctx) })
	var counts RowCounts
	var err error
	if r.strategy.firstRange != nil {
		counts, err = r.loadRanges(ctx, phase)
	} else {
		counts, err = r.applyScope(ctx, Scope{Keys: r.Only}, r.loadPart)
	}
	if r.Result.RowCount, r.Result.NullRowCount = counts.Rows, counts.NullRows; err == nil {
		err = r.reconcileJob(ctx)
	}
	if err == nil && r.Only == nil {
		err = r.recordKeyListLoss(ctx)
	}
	if r.Result.WrittenCount = r.Target.GetWrittenCount() - r.rewriteCount.Load(); err != nil {
		r.Result.KeyCount = max(r.Result.WrittenCount-r.Result.DroppedCount, 0)
		return r.describeFailure(err)
	}
	return nil
}

// WriteEntries assigns the entries their expiry, lists them, and replaces their keys.
func (r *Run) WriteEntries(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
	options := cache.WriteOptions{RegistryCommands: r.Registry.BuildAddCommands(entries), DeleteIfFenced: r.unsettledKeys != nil}
	if r.unsettledKeys != nil {
		options.RegistryCommands = append(options.RegistryCommands, r.unsettledKeys.BuildAddCommands(entries)...)
	}
	if err := r.Expiry.AssignExpiry(entries); err != nil {
		return err
	}
	return writer.Write(ctx, entries, options)
}

// Finish checks that Redis has kept the run's keys, and closes the key lists.
func (r *Run) Finish(ctx context.Context) error {
	// The watcher's last relocation reads the key list, so it precedes a compaction. WithLoader reports its error.
	var stopping sync.WaitGroup
	stopping.Go(func() { _ = r.stopWindowWatcher() })
	evictionErr := r.checkEvictions(ctx)
	if stopping.Wait(); errors.Is(evictionErr, cache.ErrDataLost) {
		return evictionErr // the list of unsettled keys stays, since a delete may have been lost
	}
	closeMainList := func(ctx context.Context) error {
		if evictionErr != nil || !r.IsWhole() {
			return r.extendRegistry(ctx)
		}
		return errors.Join(r.sealRegistry(ctx), r.extendRegistry(ctx))
	}
	if r.Target.IsCluster() {
		// The backups of both lists read the key log. The check of the term shows that no write was late, so it is last.
		if err := errors.Join(evictionErr, closeMainList(ctx), r.closeUnsettledKeys(ctx)); err != nil {
			return err
		}
		return r.Target.CheckFence(ctx)
	}
	return errors.Join(evictionErr, runConcurrently(ctx, closeMainList, r.closeUnsettledKeys, r.Target.CheckFence))
}

// extendRegistry keeps the key list as long as the keys, if a window was added during the run.
func (r *Run) extendRegistry(ctx context.Context) error {
	expireAt, err := r.getListExpiry()
	if err != nil || expireAt.Sub(r.listExpireAt) <= r.Job.Timeout {
		return err
	}
	return r.Registry.Open(ctx, expireAt)
}
