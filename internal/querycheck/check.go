package querycheck

import (
	"context"
	"errors"
	"time"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

var errTimeout = errors.New("the check timed out")

// callWithTimeout returns errTimeout if operation fails after checkTimeout, and converts a panic to an error.
func callWithTimeout(ctx context.Context, operation func(context.Context) error) (err error) {
	defer recovery.CapturePanic(&err)
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	if err = operation(ctx); err != nil && ctx.Err() != nil {
		return errTimeout
	}
	return err
}

// isInconclusive reports whether err says nothing about the query.
func isInconclusive(err error) bool {
	return errors.Is(err, errTimeout) || source.IsUnavailable(err) || errors.Is(err, state.ErrNoHotSet)
}

// readEnv binds the params that apply at paramsTime, or the current ones if that is zero.
func readEnv(ctx context.Context, r *runner.Runner, job *jobs.Job, paramsTime time.Time) (*runner.Env, error) {
	env, err := r.ReadEnv(ctx, job, runner.Options{At: paramsTime})
	if err != nil {
		return nil, retry.MarkTransient(err) // it reads only Redis
	}
	return env, nil
}

func (c *checker) checkJob(ctx context.Context, job *jobs.Job, paramsTime time.Time) error {
	return callWithTimeout(ctx, func(ctx context.Context) error {
		env, err := readEnv(ctx, c.runner, job, paramsTime)
		if err != nil {
			return err
		}
		return c.kinds.GetKind(job).CheckJob(ctx, env)
	})
}

// checkEntry returns an error only if the result cannot be stored.
func (c *checker) checkEntry(ctx context.Context, entry *jobEntry, controls state.Controls) error {
	start := time.Now()
	err := c.checkJob(ctx, entry.job, entry.getParamsTime())
	check := entry.newCheck(start, err)
	if err == nil && entry.hasLeadBegun && !entry.preloadAt.IsZero() {
		storedState := runner.StoredJobState{Job: entry.job, Controls: controls}
		currentDigest, _ := storedState.DigestEventParams(start)
		if nextDigest, _ := storedState.DigestEventParams(entry.preloadAt); nextDigest != currentDigest {
			err = c.checkJob(ctx, entry.job, entry.preloadAt)
			check = entry.newCheck(start, err)
			check.IsForLaterWindow = err != nil
		}
	}
	if err := c.storeCheck(ctx, entry, check, err); err != nil {
		return err
	}
	entry.checkedPreloadAt, entry.priority = entry.preloadAt, notRequested
	return nil
}

func (e *jobEntry) newCheck(startedAt time.Time, checkErr error) state.QueryCheck {
	check := state.QueryCheck{CheckedAt: startedAt.UTC(), Definition: e.definition, IsInconclusive: isInconclusive(checkErr)}
	if errors.Is(checkErr, errTimeout) {
		check.Error = errTimeout.Error()
	} else if checkErr != nil {
		check.Error = readiness.DescribeError(checkErr.Error())
	}
	return check
}

// storeCheck publishes check, whose error was checkErr.
func (c *checker) storeCheck(ctx context.Context, entry *jobEntry, check state.QueryCheck, checkErr error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if _, err := c.storedChecks.Sync(ctx); err != nil {
		return err
	}
	if stored := c.storedChecks.GetCheck(entry.job.Name); stored != nil && stored.Definition == check.Definition {
		// A timeout must not replace a failure, or the job would be ready again.
		if check.IsInconclusive && stored.HasFailed() {
			entry.last.CheckedAt, entry.last.Error = check.CheckedAt, stored.Error
			return nil
		}
		check.ColumnsDigest, check.ColumnsChangedAt = stored.ColumnsDigest, stored.ColumnsChangedAt
	}
	if digest := entry.probe.columnsDigest; check.Error == "" && digest != 0 && digest != check.ColumnsDigest {
		if check.ColumnsDigest != 0 {
			check.ColumnsChangedAt = check.CheckedAt
		}
		check.ColumnsDigest = digest
	}
	if check.HasFailed() && check.Error != entry.last.Error {
		c.runner.Log.Warn("the query check failed", "job", entry.job.Name, "error", checkErr)
	}
	if err := c.runner.Store.WriteQueryCheck(ctx, entry.job.Name, check); err != nil {
		return err
	}
	if entry.last = check; check.Error == "" {
		entry.probe.isOnlyFailure = false
	}
	return nil
}
