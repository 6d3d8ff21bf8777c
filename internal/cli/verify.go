package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/urfave/cli/v2"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

func newVerifyCommand() *cli.Command {
	return &cli.Command{
		Name: "verify", ArgsUsage: "JOB...", Usage: "go or no-go: compare Redis with each job's query",
		Description: `Prints GO, NO-GO or UNCHECKED for each job, and exits 0 only if all are GO.

NO-GO: a key is wrong, coverage is under --min-coverage, a pause prevents the preload
of the next window, or no daemon runs for a switch within a day. A key is wrong if its value differs, if no row gives
it, if it has a TTL and should not or the reverse, or if it expires before the
job's next window ends. So is an ID missing from the filter. With --repair, GO
means that every fault was repaired.

UNCHECKED: the check failed, there was nothing to compare, or most rows changed
during every read.`,
		Flags: []cli.Flag{
			&cli.IntFlag{Name: "sample", Usage: "compare `N` keys or IDs, chosen at random, instead of all"},
			&cli.StringFlag{Name: "min-coverage", Value: "100%", Usage: "the `RATIO` of keys that must be present"},
			&cli.BoolFlag{Name: "repair", Usage: "rewrite missing and wrong keys, under the job's lease"},
			&cli.BoolFlag{Name: listKeysFlag, Usage: "print only the missing and wrong keys to stdout, one a line, for run --keys-file"},
			newWaitFlag(), newAllJobsFlag(),
		},
		Action: newAction(verifyJobs),
	}
}

// verifyReport holds the verdict, and what was found before any repair.
type verifyReport struct {
	Job string `json:"job"`
	// OK is true for the verdict GO. Reason explains the other verdicts.
	OK       bool    `json:"ok"`
	Verdict  string  `json:"verdict"`
	Reason   string  `json:"reason,omitempty"`
	Coverage float64 `json:"coverage"`
	jobs.Check
	Warnings []string `json:"warnings,omitempty"`
}

func verifyJobs(c *invocation) (err error) {
	options := readiness.VerifyOptions{VerifyOptions: runner.VerifyOptions{Sample: c.Int("sample"), Repair: c.Bool("repair")}}
	if c.IsSet("sample") && options.Sample < 1 {
		return newUsageError("--sample must be at least 1; leave it out to compare all")
	}
	if options.MinCoverage, err = parseCoverage(c.String("min-coverage")); err != nil {
		return newUsageError("--min-coverage: %w", err)
	}
	config, err := c.loadConfig(jobs.RequireAllServers)
	if err != nil {
		return err
	}
	checkSupport := checkHasQuery
	if c.Bool(listKeysFlag) {
		if c.isJSONOutput() {
			return newUsageError("--%s cannot be combined with --json", listKeysFlag)
		}
		flush := c.listFaultyKeys(&options.VerifyOptions)
		defer func() { err = errors.Join(err, flush()) }()
		checkSupport = checkKeyListSupport
	}
	selected, err := c.selectSupportedJobs(config, checkSupport)
	if err != nil {
		return err
	}
	r, err := c.openRunner(config)
	if err != nil {
		return err
	}
	defer r.Close()

	var reports []verifyReport
	failures := c.forEachJob(selected, func(job *jobs.Job) error {
		report, err := c.verifyJob(r, job, options)
		if reports = append(reports, report); !c.isJSONOutput() {
			c.printVerifyReport(report, job, options)
		}
		return err
	})
	return errors.Join(append(failures, printJobResults(c, config, reports, func() {}))...)
}

func checkHasQuery(job *jobs.Job) error {
	if !job.HasOwnKeys() {
		return fmt.Errorf("%s is a spread job, which has no query to compare with; use `preheat ttl audit`", job.Name)
	}
	return nil
}

// verifyJob returns an error unless the verdict is GO.
func (c *invocation) verifyJob(r *runner.Runner, job *jobs.Job, options readiness.VerifyOptions) (verifyReport, error) {
	if !job.HasCheckableKeys() {
		return c.verifyFromRecord(r, job)
	}
	report := verifyReport{Job: job.Name}
	result, input, err := c.runVerification(r, job, options)
	var assessment readiness.Assessment
	if err == nil {
		assessment = readiness.AssessVerification(input)
		report.Check, report.Warnings = *result.Check, append(result.Warnings, readiness.ListVerifyWarnings(input)...)
		report.Coverage = readiness.ComputeCoverage(report.Check)
	} else {
		assessment = readiness.AssessVerifyError(err)
	}
	report.OK, report.Verdict = assessment.Status == readiness.Ready, assessment.Status.FormatVerdict()
	if report.OK {
		return report, nil
	}
	report.Reason = assessment.Reason
	return report, cmp.Or(err, errors.New(report.Reason))
}

// parseCoverage also accepts a percentage without the sign, if it is above 1.
func parseCoverage(text string) (float64, error) {
	ratio, err := human.ParseRatio(text)
	if percent, percentErr := human.ParseRatio(text + "%"); err != nil && percentErr == nil {
		return percent, nil
	}
	return ratio, err
}

func (c *invocation) runVerification(r *runner.Runner, job *jobs.Job, options readiness.VerifyOptions) (result jobs.Result, input readiness.Input, err error) {
	watch, stop := c.watchProgress(job.Name)
	defer stop()
	var verification *state.Verification
	work := func(ctx context.Context, env *runner.Env) (_ jobs.Result, err error) {
		result, verification, err = readiness.RunVerification(ctx, env, kinds.GetKind(job), options)
		return result, err
	}
	if options.Repair {
		var run state.Run
		run, err = r.Run(c.ctx, job, work, runner.Options{Purpose: state.Repair, Wait: c.Bool("wait"), OnStart: watch})
		result = run.Result
	} else {
		_, err = r.RunReadOnly(c.ctx, job, work, runner.Options{OnStart: watch})
	}
	if err == nil {
		input.Now, input.Verification = time.Now().UTC(), verification
		input.StoredJobState, err = r.ReadStoredState(c.ctx, job)
	}
	if err == nil {
		var followers map[string]*state.FollowStatus
		followers, err = r.Store.ReadFollowStatuses(c.ctx, job)
		input.Follow = followers[job.Name]
	}
	if err == nil && job.HasParamFrom(jobs.EffectiveTime) {
		var liveTemplates []string
		liveTemplates, err = r.Store.ListLiveKeyTemplates(c.ctx, job.Name)
		input.HasDaemon = slices.Contains(liveTemplates, job.GetKeyTemplate())
	}
	if kind, isService := kinds.GetKind(job).(runner.ServiceKind); isService && err == nil {
		input.Service = new(runner.ServiceStatus)
		*input.Service, err = kind.ReadServiceStatus(c.ctx, r, job)
	}
	return result, input, err
}

func (c *invocation) printVerifyReport(report verifyReport, job *jobs.Job, options readiness.VerifyOptions) {
	noun := "key"
	if job.Bloom != nil {
		noun = "ID"
	}
	c.printLine("%s: %s: %s", report.Job, report.Verdict, formatVerifySummary(report, noun, options))
	faultPrefix := ""
	if options.Repair {
		faultPrefix = "before the repair: "
	}
	for _, fault := range slices.Sorted(maps.Keys(report.Faults)) {
		examples := strings.Join(report.Examples[fault], ", ")
		if int64(len(report.Examples[fault])) < report.Faults[fault] {
			examples += ", ..."
		}
		c.printLine("  %s%s (%s): %s", faultPrefix, fault, humanize.Comma(report.Faults[fault]), examples)
	}
	if next := report.NextValues; next != nil {
		c.printLine("  values from %s: %s read and encoded", human.FormatTime(next.EffectiveTime, job.Location), human.FormatCount(next.KeyCount, "key"))
	}
	c.printWarnings(report.Warnings)
}

// formatVerifySummary returns the text after the verdict. It has only the figures that support the
// verdict: no fault that was repaired after GO, and no coverage after a NO-GO that has another cause.
func formatVerifySummary(report verifyReport, noun string, options readiness.VerifyOptions) string {
	faultCount := report.Missing + report.Wrong
	parts := []string{human.FormatCount(report.Checked, noun) + " checked"}
	addCount := func(count int64, label string) { parts = append(parts, humanize.Comma(count)+" "+label) }
	switch {
	case !report.OK && faultCount == 0:
		return report.Reason
	case options.Repair:
		addCount(report.Repaired, "repaired")
	default:
		addCount(report.Missing, "missing")
		expiryFaultCount := readiness.CountExpiryFaults(report.Check)
		addCount(report.Wrong-expiryFaultCount, "wrong")
		if expiryFaultCount > 0 {
			addCount(expiryFaultCount, "with an incorrect expiry")
		}
	}
	if report.Changing > 0 {
		addCount(report.Changing, "changing and not compared")
	}
	if report.Consumed > 0 {
		addCount(report.Consumed, "changed or used up by the application")
	}
	summary := strings.Join(parts, ", ")
	switch {
	case !report.OK:
		return summary + ": " + report.Reason
	case report.Checked == 0: // a request job without a key, whose warning says so
		return parts[0]
	case options.Repair && faultCount > 0:
		return summary + ", no fault remains"
	case report.Missing > 0:
		return fmt.Sprintf("%s, coverage %s, which --min-coverage %s allows", summary, human.FormatPercent(report.Coverage), human.FormatPercent(options.MinCoverage))
	}
	return summary + ", coverage " + human.FormatPercent(report.Coverage)
}
