package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// pruneTimeout bounds the work for a job that no longer has a timeout of its own.
const pruneTimeout = time.Hour

func newPruneCommand() *cli.Command {
	return &cli.Command{
		Name: "prune", ArgsUsage: "JOB", Usage: "delete the keys of a removed job, or of a job's earlier key template",
		Description: `For a job that was removed from the file, it deletes the keys with no TTL on the job's key
list, and its filters. For a job that is in the file, it deletes only those of an
earlier key template or kind. Keys that another job lists stay, and so do the keys
of a warm-up, which expire. If a key's owner is not known, it stays and the exit code is 1.
A counter's key is deleted only after its last change is written back to the database.`,
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "force", Usage: "delete the job's current keys too, and keys that match a job which has not run yet"},
			&cli.BoolFlag{Name: "dry-run", Usage: "count the keys that it would delete, show some of them, and write nothing"},
			newWaitFlag(),
		},
		Action: newAction(pruneJob),
	}
}

type pruneReport struct {
	Job             string   `json:"job"`
	DryRun          bool     `json:"dry_run,omitempty"`
	Pruned          int64    `json:"pruned"`
	DeletionSamples []string `json:"deletion_samples,omitempty"`
	Warnings        []string `json:"warnings,omitempty"`
}

func pruneJob(c *invocation) error {
	name, err := jobs.ParseName(c.args[0])
	if err != nil {
		return newUsageError("the job's name %w", err)
	}
	r, err := c.openStateRunner()
	if err != nil {
		return err
	}
	defer r.Close()
	job, err := r.GetConfig().FindJob(name)
	pruneOptions := runner.PruneOptions{RetiredOnly: err == nil && !c.Bool("force"), DryRun: c.Bool("dry-run")}
	if err != nil {
		job = &jobs.Job{Name: name, Timeout: pruneTimeout}
	}
	if pruneOptions.LiveTemplates, err = r.Store.ListLiveKeyTemplates(c.ctx, name); err != nil {
		return err
	}
	watch, stop := c.watchProgress(name)
	options := runner.Options{Purpose: state.Retire, Wait: c.Bool("wait"), Force: c.Bool("force"), OnStart: watch}
	options.PrunesRetiredOnly = pruneOptions.RetiredOnly
	run, err := c.runPrune(r, job, pruneOptions, options)
	stop()
	report := pruneReport{name, pruneOptions.DryRun, run.PrunedCount, run.DeletionSamples, run.Warnings}
	switch {
	case err != nil && report.DryRun && report.Pruned > 0:
		return errors.Join(fmt.Errorf("%s: %w", name, err), c.printPruneReport(report))
	case err != nil && report.DryRun:
		return fmt.Errorf("%s: %w", name, err)
	case err != nil:
		return fmt.Errorf("%s: after deleting %s: %w", name, human.FormatCount(run.PrunedCount, "key"), err)
	case report.Pruned == 0 && pruneOptions.RetiredOnly:
		return newUsageError("%s is still in %s and has no keys of an earlier template; to delete its current keys, "+
			"remove it there first, or add --force", name, r.GetConfig().Path)
	case report.Pruned == 0 && len(report.Warnings) == 0:
		report.Warnings = []string{"Redis has no keys on record for a job of this name; check the spelling"}
	}
	return c.printPruneReport(report)
}

func (c *invocation) runPrune(r *runner.Runner, job *jobs.Job, pruneOptions runner.PruneOptions, options runner.Options) (run state.Run, err error) {
	work := func(ctx context.Context, env *runner.Env) (jobs.Result, error) {
		return kinds.Prune(ctx, env, pruneOptions)
	}
	if pruneOptions.DryRun {
		run.Result, err = r.RunReadOnly(c.ctx, job, work, options)
		return run, err
	}
	if run, err = r.Run(c.ctx, job, work, options); run.Outcome != "" && !isTerminal(c.stderr) {
		c.log.Info("run ended", "job", job.Name, "outcome", run.Outcome, "operation", run.Purpose.GetOperation(), "pruned", run.PrunedCount, "by", run.By)
	}
	return run, err
}

func (c *invocation) printPruneReport(report pruneReport) error {
	return c.printResult(report, func() {
		if report.DryRun {
			c.printLine("%s: dry run, nothing deleted: would delete %s", report.Job, human.FormatCount(report.Pruned, "key"))
		} else {
			c.printLine("%s: deleted %s", report.Job, human.FormatCount(report.Pruned, "key"))
		}
		c.printDeletionSamples(report.DeletionSamples, report.Pruned)
		c.printWarnings(report.Warnings)
	})
}
