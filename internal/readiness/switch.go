package readiness

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/jobs"
)

// LateSwitch is a switch of values that was not complete within schedule.SwitchTolerance of its moment.
type LateSwitch struct {
	Moment time.Time `json:"moment"`
	// CompletedAt is zero while the switch is still to be made.
	CompletedAt time.Time `json:"completed_at,omitzero"`
}

// findLateSwitch returns the switch that is overdue, or else the last one if it was late.
func (in Input) findLateSwitch() *LateSwitch {
	if moment := in.BuildScheduleInput().FindLateSwitch(in.Now); !moment.IsZero() {
		return &LateSwitch{Moment: moment}
	}
	if last := in.Record.LastSwitch; last != nil && last.GetDelay() > schedule.SwitchTolerance {
		return &LateSwitch{Moment: last.Moment, CompletedAt: last.CompletedAt}
	}
	return nil
}

// assessLateSwitch applies while the cache has the values from before a window's start or end.
func (j jobAssessor) assessLateSwitch() (Assessment, bool) {
	input := j.BuildScheduleInput()
	if j.isVerifiedReady() {
		input.EffectiveTime = schedule.MaxTime(input.EffectiveTime, j.baseline.started)
	}
	moment := input.FindLateSwitch(j.Now)
	if moment.IsZero() {
		return Assessment{}, false
	}
	assessment := newAssessment(NotReady, "the switch to the values for %s is late", j.formatTime(moment))
	if input.IsPaused {
		assessment.Reason += "; the job is paused"
	} else if !j.HasDaemon {
		assessment.Reason += "; no daemon is alive"
	} else if failure := j.Record.SwitchFailure; failure != nil && failure.Moment.Equal(moment) {
		assessment.Reason += ": " + DescribeError(failure.Error)
	}
	return assessment, true
}

// assessSwitchFailure applies while a daemon cannot prepare the pending switch.
func (in Input) assessSwitchFailure() (Assessment, bool) {
	failure := in.Record.SwitchFailure
	if failure == nil || !failure.Moment.Equal(in.BuildScheduleInput().FindPendingSwitch(in.Now)) {
		return Assessment{}, false
	}
	return newAssessment(NotReady, "the switch to the values for %s cannot be prepared: %s", in.formatTime(failure.Moment), DescribeError(failure.Error)), true
}

// hasStaleUnlistedKeys reports whether the last load found keys from before a switch that it could not delete, since the key list was lost.
func (j jobAssessor) hasStaleUnlistedKeys() bool {
	lastSuccess := j.Record.LastSuccess
	return !j.Record.KeyListLostAt.IsZero() && lastSuccess != nil && lastSuccess.UncheckedReason != "" && !j.isVerifiedReady()
}

// findNearSwitch returns the moment of the next switch, if it is within windowHorizon; otherwise zero.
func (in Input) findNearSwitch() time.Time {
	if moment := in.BuildScheduleInput().FindNextSwitch(in.Now); moment.Sub(in.Now) <= windowHorizon {
		return moment
	}
	return time.Time{}
}

// assessSwitchDaemon applies if a near switch has no daemon to make it.
func (in Input) assessSwitchDaemon() (Assessment, bool) {
	moment := in.findNearSwitch()
	if moment.IsZero() || in.HasDaemon {
		return Assessment{}, false
	}
	return newAssessment(NotReady, "no daemon runs the job to switch its values at %s; start `preheat serve`", in.formatTime(moment)), true
}

// findClockSkew returns the largest difference between the clocks of the shards that is certain, since the replies of
// info arrived within elapsed.
func findClockSkew(info redisconn.Info, elapsed time.Duration) time.Duration {
	var times []int64
	for _, shard := range info {
		if micros, err := strconv.ParseInt(shard["server_time_usec"], 10, 64); err == nil {
			times = append(times, micros)
		}
	}
	if len(times) == 0 {
		return 0
	}
	return max(time.Duration(slices.Max(times)-slices.Min(times))*time.Microsecond-elapsed, 0)
}

// verifyShardClocks adds a finding to result if the clocks differ so much that a switch would be early on a shard.
func verifyShardClocks(ctx context.Context, env *runner.Env, result *jobs.Result) error {
	if env.NextSwitch.IsZero() || !env.Cache.IsCluster() {
		return nil
	}
	startedAt := time.Now()
	info, err := env.Cache.ReadShardInfoWithRetry(ctx, "server")
	if skew := findClockSkew(info, time.Since(startedAt)); err == nil && skew > cache.MaxClockSkew && result.Check.NotReadyReason == "" {
		result.Check.NotReadyReason = fmt.Sprintf("the clocks of the Cluster's shards differ by %s, so values could switch early; synchronize them", human.FormatDuration(skew))
	}
	return err
}

// dryRunNextSwitch makes the checks of a read-ahead, and returns the result under env's params.
func dryRunNextSwitch(ctx context.Context, env *runner.Env, kind runner.Kind) (result jobs.Result, err error) {
	for _, nextEnv := range slices.Backward(env.ListNextSwitchEnvs()) {
		if result, err = kind.DryRun(ctx, nextEnv); err != nil {
			break
		}
	}
	return result, err
}

// verifyNextValues reads and encodes the values for the job's next switch, if it has one, and adds the finding to result.
func verifyNextValues(ctx context.Context, env *runner.Env, kind runner.Kind, result *jobs.Result) error {
	if env.NextSwitch.IsZero() {
		return nil
	}
	momentText := human.FormatTime(env.NextSwitch, env.Job.Location)
	next, err := dryRunNextSwitch(ctx, env, kind)
	switch {
	case err == nil:
		result.Check.NextValues = &jobs.NextValues{EffectiveTime: env.NextSwitch, RowCount: next.RowCount, KeyCount: next.KeyCount}
	case ctx.Err() != nil:
		return err
	case result.Check.NotReadyReason == "":
		// The error may contain row data, which a stored reason must not.
		result.Check.NotReadyReason = fmt.Sprintf("the values for %s cannot be read: %s", momentText, DescribeError(err.Error()))
		result.Warnings = append(result.Warnings, fmt.Sprintf("read the values for %s: %v", momentText, err))
	}
	return nil
}
