package readiness

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/jobs"
)

func (s snapshot) describeJob(in Input, filter *jobs.FilterStats, filterWarning string) Job {
	name, record, scheduleInput := in.Job.Name, in.Record, in.BuildScheduleInput()
	job := Job{
		Name: name, Kind: in.Job.Kind(), Paused: in.isPaused(), Readiness: AssessJob(in), Leader: s.leaders[name],
		Last: record.Last, LastSuccess: record.LastSuccess, Failures: record.Failures, LastFailure: findLastFailure(record),
		KeySample: in.KeySample, Missed: record.Missed, Coverage: record.Coverage, Filter: filter,
		NextRun: scheduleInput.FindNextRun(in.Now), Triggers: scheduleInput.Triggers, Definition: in.Job, History: s.history[name],
	}
	job.LateSwitch = in.findLateSwitch()
	job.Warm, job.Problem = job.Readiness.IsWarm, FindProblem(in, job.Readiness)
	assessor := newJobAssessor(in)
	job.Windows, job.QueryCheck = assessor.listJobWindows(job.Readiness), in.findQueryCheck()
	if assessor.baseline.evidence == FromVerify {
		job.Verification = in.Verification
	}
	if window, found := scheduleInput.ListCalendars().NextWindow(in.Now); found {
		job.NextWindow = &window
	}
	job.Warnings = slices.DeleteFunc(append(s.listWarnings(in, job), filterWarning), func(warning string) bool { return warning == "" })

	if throttle := s.controls.GetThrottle(name); throttle.Rate > 0 {
		job.Throttle = &Throttle{Rate: throttle.Rate, By: throttle.By, At: throttle.Changed}
	}
	if until, isStopped := scheduleInput.FindStopEnd(in.Now); isStopped {
		stop, _ := s.controls.GetStop(name)
		job.Stop = &Stop{By: stop.By, At: stop.StoppedAt, Until: until}
	}

	switch pause, _ := s.controls.GetPause(name); {
	case in.IsRunning:
		job.State, job.Running = Running, record.Running
		if progress, found := s.progress[name]; found {
			job.Progress, job.Waiting = &progress, progress.Waiting
		}
	case job.Paused:
		job.State, job.Waiting = Paused, fmt.Sprintf("paused by %s at %s", pause.By, in.formatTime(pause.Changed))
	default:
		job.State, job.Waiting = Idle, s.findWaitReason(name, scheduleInput.FindDue(in.Now))
		if job.Waiting != "" {
			job.State = Waiting
		}
	}
	if isFailing(record) && job.State != Paused {
		job.State = Failing
	}
	if in.Service != nil {
		job.applyServiceStatus(in.Service)
	}
	return job
}

// listWarnings returns "" for a warning that does not apply.
func (s snapshot) listWarnings(in Input, job Job) (warnings []string) {
	record := in.Record
	if _, err := s.records.Get(job.Name); err != nil {
		warnings = append(warnings, err.Error())
	}
	warnings = append(warnings, in.FormatClockWarning(in.Now))
	if job.Readiness.IsQueryFailing && job.Readiness.Evidence != FromQueryCheck && !isFailing(record) {
		warnings = append(warnings, "the query check failed: "+in.QueryCheck.Error+"; `preheat validate --connect` prints the error")
	}
	if window := job.NextWindow; window != nil && in.Now.Before(window.Start) {
		warnings = append(warnings, in.FormatLeadWarning(*window))
	}
	warnings = append(warnings, in.ListThrottleWarnings(in.Now)...)
	if record.Running != nil && !in.IsRunning {
		warnings = append(warnings, fmt.Sprintf("the run that %s began at %s did not end", record.Running.Holder, in.formatTime(record.Running.Started)))
	}
	if in.Job.HasOwnKeys() && record.LateWriteCount > record.RepairedLateWriteCount {
		warnings = append(warnings, "a leader lost its lease and may have written late, so the job must run again")
	}
	if in.Job.HasOwnKeys() && s.proofs.IsRestartCheckOff() {
		warnings = append(warnings, "the server reports no run_id, so a restart from an older snapshot is not detected")
	}
	if in.Job.Kind() == "" {
		return warnings // an invalid job's current keys are unknown
	}
	for _, filterKey := range s.oldFilterKeys[job.Name] {
		warnings = append(warnings, fmt.Sprintf("old filter %s gets no new IDs; `preheat prune %s` deletes it", filterKey, job.Name))
	}
	for _, template := range slices.Sorted(maps.Keys(record.RetiredKeys)) {
		templateText := "an earlier key template"
		if template != "" {
			templateText = fmt.Sprintf("the earlier key template %q", template)
		}
		warnings = append(warnings, fmt.Sprintf("%s of %s: kept until `preheat prune %s`", human.FormatCount(record.RetiredKeys[template], "key"), templateText, job.Name))
	}
	return warnings
}

// findWaitReason returns why a job that is neither running nor paused does not start.
func (s snapshot) findWaitReason(jobName string, due schedule.Due) (reason string) {
	if due.Cause != "" && len(s.daemons) == 0 {
		return fmt.Sprintf("due (%s), but no daemon is alive", due.Cause)
	}
	for _, daemon := range s.daemons {
		reason = cmp.Or(reason, daemon.Waiting[jobName])
	}
	return reason
}
