package counter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

const (
	// takeoverTimeout is how long a run waits for a daemon to finish its pass.
	takeoverTimeout = 30 * time.Second
	sampleCount     = 5
	// keyOverheadBytes is the Redis memory of an integer key with an expiry and of its entry in the key index, each without its name.
	keyOverheadBytes = 130
)

// Kind runs one pass of a counter job on request. Service runs them continuously.
type Kind struct{}

func openJobTable(ctx context.Context, env *runner.Env) (*table, error) {
	if env.IsPartial {
		return nil, errPartialRun
	}
	return openTable(ctx, env.Config.Databases[env.Job.Database], env.Job)
}

var errPartialRun = fmt.Errorf("%w: a counter job always covers all of its rows, so its params and keys cannot be overridden", runner.ErrRefused)

// CheckJob implements runner.Kind.
func (Kind) CheckJob(ctx context.Context, env *runner.Env) error {
	t, err := openJobTable(ctx, env)
	if err != nil {
		return err
	}
	defer t.db.Close()
	if err := t.db.Probe(ctx, t.rowsQuery.SelectFirst("1", 1)); err != nil {
		return err
	}
	return t.checkQueryValues(ctx)
}

// DryRun implements runner.Kind.
func (Kind) DryRun(ctx context.Context, env *runner.Env) (result jobs.Result, err error) {
	t, err := openJobTable(ctx, env)
	if err != nil {
		return result, err
	}
	defer t.db.Close()
	rows := newRowCache(t, newKeyspace(env.Cache, env.Job), newLogState())
	err = rows.updateCounters(ctx)
	if err = cmp.Or(err, t.newDifferenceError(rows.differingRowCount)); err != nil {
		return result, err
	}
	counters := rows.counters
	for _, c := range counters[:min(len(counters), sampleCount)] {
		result.Samples = append(result.Samples, jobs.Sample{Key: c.keys[0].name, Value: strconv.FormatInt(c.columnValue, 10)})
	}
	result.RowCount, result.KeyCount = int64(len(counters)), int64(len(counters)*env.Job.Counter.ShardCount)
	return result, nil
}

// EstimateRun implements runner.Kind. The duration is that of reading the rows.
func (k Kind) EstimateRun(ctx context.Context, env *runner.Env) (runner.Estimate, error) {
	started := time.Now()
	result, err := k.DryRun(ctx, env)
	estimate := runner.Estimate{Rows: result.RowCount, Keys: result.KeyCount, Seconds: time.Since(started).Seconds()}
	if len(result.Samples) > 0 {
		estimate.Bytes = result.KeyCount * int64(keyOverheadBytes+2*len(result.Samples[0].Key))
	}
	return estimate, err
}

// Run implements runner.Kind. It fails unless every counter was synchronized.
func (Kind) Run(ctx context.Context, env *runner.Env) (jobs.Result, error) {
	result, status, err := runSinglePass(ctx, env)
	switch {
	case err != nil:
	case status.LostKeyCount > 0:
		err = fmt.Errorf("%w: %s", runner.ErrRefused, describeStop(status.LostKeyCount, env.Job))
	case status.Backlog > 0:
		err = fmt.Errorf("%d of %d counters could not be written back", status.Backlog, result.RowCount)
	}
	return result, err
}

// runSinglePass takes over from a daemon, which starts no pass while a run holds the job's lease.
func runSinglePass(ctx context.Context, env *runner.Env) (result jobs.Result, status storedStatus, err error) {
	if env.IsPartial {
		return result, status, errPartialRun
	}
	err = retry.Do(ctx, takeoverTimeout, nil, func() error {
		w, err := openWriter(ctx, env.Config.Databases[env.Job.Database], env.Cache, env.Job, env.Reseed)
		if err != nil {
			return markSupersededTransient(err)
		}
		defer w.db.Close()
		pass, err := w.runPass(ctx, env.Reseed)
		result, status = pass.Result, buildStatus(w.state, pass)
		if result.KeyCount, result.Warnings = status.KeyCount, append(status.listNotes(), pass.changeReports...); pass.hasLoss || status.LostKeyCount > 0 {
			result.Warnings = append(result.Warnings, describeLoss(status.LastLoss, env.Job))
		}
		if err = cmp.Or(err, pass.redisErr, pass.refusal); err != nil {
			return markSupersededTransient(err)
		}
		return writeStatus(ctx, env.Cache, env.Job, status)
	})
	return result, status, err
}

// markSupersededTransient makes errSuperseded the only transient error, since source has retried the connection.
func markSupersededTransient(err error) error {
	if errors.Is(err, errSuperseded) {
		return retry.MarkTransient(err)
	}
	if retry.IsTransient(err) {
		return errors.New(err.Error())
	}
	return err
}
