// Package request warms what only the application can compute, with one GET for each row of a query.
package request

import (
	"context"
	"errors"
	"fmt"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

const (
	// maxFailureRatio is the ratio of rows that may fail without failing the run, which a daemon would repeat.
	maxFailureRatio   = 0.01
	dryRunSampleCount = 3
)

// Kind implements request jobs.
type Kind struct{}

// CheckJob checks the query and its columns. It sends no request.
func (Kind) CheckJob(ctx context.Context, env *runner.Env) error {
	db := source.Open(env.Config.Databases[env.Job.Database])
	defer db.Close()
	return source.Retry(ctx, env.Log, func() error {
		_, err := describeQuery(ctx, db, env.Job)
		return err
	})
}

// EstimateRun sends no request, so its duration is only the bound that the rate limits set.
func (k Kind) EstimateRun(ctx context.Context, env *runner.Env) (runner.Estimate, error) {
	result, err := k.DryRun(ctx, env)
	estimate := runner.Estimate{Rows: result.RowCount}
	for _, rate := range []int{env.Job.Rate, env.Config.Rate} {
		if rate > 0 {
			estimate.Seconds = max(estimate.Seconds, float64(result.RowCount)/float64(rate))
		}
	}
	return estimate, err
}

// DryRun builds every request, and sends none.
func (Kind) DryRun(ctx context.Context, env *runner.Env) (jobs.Result, error) {
	rows, err := readRows(ctx, env, 0)
	if err != nil {
		return jobs.Result{}, err
	}
	defer rows.close()
	r := newRun(env, rows, nil)
	var samples []jobs.Sample
	err = r.selectRows(ctx, func(next row) error {
		if _, err := rows.builder.buildRequest(ctx, next); err != nil {
			r.outcomes.addFailure(err.Error(), rows.builder.describeRow(next))
			return nil
		}
		if r.outcomes.addSuccesses(1); len(samples) < dryRunSampleCount {
			sample := jobs.Sample{Value: "GET " + rows.builder.formatRedactedURL(next)}
			if env.Job.Request.Key != nil {
				sample.Key = rows.builder.key.renderRow(next)
			}
			samples = append(samples, sample)
		}
		return nil
	})
	result, err := r.finishRun(err)
	result.Samples = samples
	return result, err
}

// Run implements runner.Kind.
func (Kind) Run(ctx context.Context, env *runner.Env) (jobs.Result, error) {
	r, err := openRun(ctx, env, runner.VerifyOptions{})
	if err != nil {
		return jobs.Result{}, err
	}
	defer r.rows.close()
	return r.finishRun(r.requestRows(ctx))
}

// Verify checks that the keys exist and outlive the window. Only the application knows their values.
func (Kind) Verify(ctx context.Context, env *runner.Env, options runner.VerifyOptions) (jobs.Result, error) {
	if env.Job.Request.Key == nil {
		return jobs.Result{}, errors.New("the job has no `key` to check")
	}
	r, err := openRun(ctx, env, options)
	if err != nil {
		return jobs.Result{}, err
	}
	defer r.rows.close()
	if r.onFault = options.OnFault; options.Repair {
		err = r.requestRows(ctx)
	} else {
		env.RateLimiter.BeginPhase("verifying", r.rows.rowCount)
		err = r.selectRows(ctx, func(row) error { return nil })
	}
	result := r.buildResult()
	result.Check, r.check.Repaired = &r.check, r.outcomes.succeededCount-r.keys.railsEntryCount
	if !options.Repair {
		result.KeyCount = r.check.Checked - r.check.Missing
	}
	if r.outcomes.failedCount > 0 {
		result.Warnings = append(result.Warnings, r.outcomes.describeFailures())
	}
	return result, err
}

func openRun(ctx context.Context, env *runner.Env, options runner.VerifyOptions) (_ *run, err error) {
	rows, err := readRows(ctx, env, options.Sample)
	if err != nil {
		return nil, err
	}
	var keys *keyChecker
	if env.Job.Request.Key != nil {
		if keys, err = newKeyChecker(ctx, env, options.Repair); err != nil {
			rows.close()
			return nil, err
		}
	}
	return newRun(env, rows, keys), nil
}

func (r *run) buildResult() jobs.Result {
	result := jobs.Result{RowCount: r.rows.rowCount, RequestCount: r.outcomes.succeededCount + r.outcomes.failedCount, FailedRequestCount: r.outcomes.failedCount}
	if keys := r.keys; keys != nil {
		result.KeyCount, result.WrittenCount, result.ExpiresFrom, result.ExpiresTo = keys.keyCount, keys.extendedCount, keys.expiresFrom, keys.expiresTo
		if keys.railsEntryCount > 0 {
			result.Warnings = append(result.Warnings, fmt.Sprintf("cannot extend %s: a Rails cache entry has its expiry in its value; "+
				"make the application's expires_in outlast the window", human.FormatCount(keys.railsEntryCount, "key")))
		}
	}
	return result
}

// finishRun returns the result of a run that ended with stopErr, and fails it if too many rows failed.
func (r *run) finishRun(stopErr error) (jobs.Result, error) {
	result := r.buildResult()
	switch {
	case result.RowCount == 0:
		result.UncheckedReason = "the query returned no rows"
	case result.FailedRequestCount == 0:
	case stopErr != nil:
		return result, fmt.Errorf("%w; %s", stopErr, r.outcomes.describeFailures())
	case float64(result.FailedRequestCount) > maxFailureRatio*float64(result.RowCount):
		return result, errors.New(r.outcomes.describeFailures())
	default:
		result.UncheckedReason, result.Warnings = r.outcomes.formatFailureCount(), append(result.Warnings, r.outcomes.describeFailures())
	}
	return result, stopErr
}
