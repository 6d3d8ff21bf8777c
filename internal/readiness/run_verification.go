package readiness

import (
	"context"
	"time"

	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// saveTimeout bounds the delay that an unresponsive Redis adds to a finished verify.
const saveTimeout = 3 * time.Second

// VerifyOptions are runner.VerifyOptions with the ratio of keys that must be present.
type VerifyOptions struct {
	runner.VerifyOptions
	MinCoverage float64
}

// RunVerification calls kind.Verify, and saves its result in the cache as evidence for later reports.
// Saving is best effort, so that a read-only Redis user can verify.
func RunVerification(ctx context.Context, env *runner.Env, kind runner.Kind, options VerifyOptions) (jobs.Result, *state.Verification, error) {
	verification := &state.Verification{
		Started: time.Now().UTC(), Definition: env.Job.Digest(), EventParamsDigest: env.DigestEventParams(),
		IsRepair: options.Repair, MinCoverage: options.MinCoverage,
	}
	if window, found := (Input{StoredJobState: runner.StoredJobState{Job: env.Job}, Now: verification.Started, Windows: env.Windows}).findWindow(); found {
		verification.WindowEnd = window.End
	}
	store := state.Verifications{Cache: env.Cache}
	var saveErr error
	verification.ServerIDs, saveErr = store.ReadServerIDs(ctx)

	var err error
	if options.ScansFills, err = mayHaveLateFills(ctx, env); err != nil {
		return jobs.Result{}, nil, err
	}
	result, err := kind.Verify(ctx, env, options.VerifyOptions)
	if err == nil {
		err = verifyNextValues(ctx, env, kind, &result)
	}
	if err == nil {
		err = verifyShardClocks(ctx, env, &result)
	}
	if err != nil {
		return result, nil, err
	}
	if i := env.Job.FindHotKeysParam(); i >= 0 && env.Job.Params[i].Value == jobs.FormatArray(nil) {
		result.Check.NotReadyReason = state.ErrNoHotSet.Error()
	}
	check := *result.Check
	verification.Ended, verification.Check = time.Now().UTC(), check
	verification.IsSample = options.Sample > 0 && check.Checked >= int64(options.Sample)
	if !verification.IsSample {
		verification.KeyCount = result.KeyCount
		if !options.Repair {
			verification.KeyCount += check.Missing
		}
	}
	// A sample can show that a job is not ready, but must not replace what a complete check found.
	if saveErr == nil && (!verification.IsSample || assessCheck(*verification).Status == NotReady) {
		ctx, cancel := context.WithTimeout(ctx, saveTimeout)
		defer cancel()
		saveErr = store.Save(ctx, env.Job.Name, *verification)
	}
	if saveErr != nil {
		env.Log.Debug("the verify result was not saved, so status does not show it", "error", saveErr)
	}
	return result, verification, nil
}

// lateFillDuration is how long after a switch a follower rechecks the application's keys.
const lateFillDuration = 10 * time.Minute

// mayHaveLateFills reports whether a load that began before a switch may have stored its value
// since the follower's scan. Until that scan has ended, assessPendingScan applies instead.
func mayHaveLateFills(ctx context.Context, env *runner.Env) (bool, error) {
	if env.Job.Follow == nil || env.ValuesChangedAt.IsZero() || env.EffectiveTime.Sub(env.ValuesChangedAt) > lateFillDuration {
		return false, nil
	}
	statuses, err := state.New(env.Cache, env.Cache).ReadFollowStatuses(ctx, env.Job)
	status := statuses[env.Job.Name]
	return status != nil && !env.ValuesChangedAt.After(status.ScanEffectiveTime), err
}

// ListVerifyWarnings returns the facts that do not change a verdict, but limit how long it holds.
func ListVerifyWarnings(in Input) (warnings []string) {
	if in.isPaused() {
		warnings = append(warnings, "the job is paused, so nothing refreshes or heals its keys")
	}
	if moment := in.BuildScheduleInput().FindNextSwitch(in.Now); !moment.IsZero() && in.findNearSwitch().IsZero() && !in.HasDaemon {
		warnings = append(warnings, "no daemon runs the job yet; one is needed to switch its values at "+in.formatTime(moment))
	}
	if failure := findLastFailure(in.Record); failure != nil {
		warnings = append(warnings, "the job is failing: "+failure.Error)
	} else if isFailing(in.Record) {
		warnings = append(warnings, "the job is failing; see `preheat history "+in.Job.Name+"`")
	}
	return warnings
}
