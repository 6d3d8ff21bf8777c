package runner

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// RunManually loads job now, as `preheat run` does.
func (r *Runner) RunManually(ctx context.Context, job *jobs.Job, kind Kind, options Options) (state.Run, error) {
	options.isKindRun = true
	run, err := r.Run(ctx, job, kind.Run, options)
	// The repetition waits for the switch, and for the load that follows it.
	for options.Wait, options.OnStart = true, nil; errors.Is(err, ErrSuperseded) && ctx.Err() == nil; {
		r.Log.Info("running again", "job", job.Name, "reason", ErrSuperseded)
		run, err = r.Run(ctx, job, kind.Run, options)
	}
	if filterKind, isFilter := kind.(FilterKind); isFilter && err == nil {
		err = filterKind.FinishCatchUp(ctx, r, job, &run.Result)
	}
	return run, err
}

// RunJob implements the public packages' RunJob. It refuses a job of another kind than kindName.
func RunJob(ctx context.Context, config *jobs.Config, jobName, kindName string, kind Kind) (jobs.Result, error) {
	job, err := config.FindValidatedJob(jobName)
	if err != nil {
		return jobs.Result{}, err
	}
	if job.Kind() != kindName {
		return jobs.Result{}, fmt.Errorf("run job %q: its kind is %s, not %s", jobName, job.Kind(), kindName)
	}
	r, err := Open(config, slog.Default())
	if err != nil {
		return jobs.Result{}, err
	}
	defer r.Close()
	run, err := r.RunManually(ctx, job, kind, Options{})
	if err != nil {
		return run.Result, fmt.Errorf("run job %q: %w", jobName, err)
	}
	return run.Result, nil
}
