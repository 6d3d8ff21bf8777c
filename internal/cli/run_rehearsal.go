package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/jobs"
)

// rehearsal is what --at adds to a dry run.
type rehearsal struct {
	At time.Time `json:"at"`
	// Event names the event whose params were bound, if any.
	Event string `json:"event,omitempty"`
	// Window is the job's window that is open at At, or else the next; nil if there is none.
	Window *schedule.Window `json:"window,omitempty"`
	// OutlivesWindow is true if no key would expire before Window ends.
	OutlivesWindow bool `json:"outlives_window"`
	jobCost
}

// parseAtFlag reads --at in each job's zone. A spread job has no rehearsal, since its keys at a later time are unknown.
func (c *invocation) parseAtFlag(selected []*jobs.Job) (timesByJob map[*jobs.Job]time.Time, err error) {
	if !c.IsSet("at") {
		return nil, nil
	}
	if !c.Bool("dry-run") {
		return nil, newUsageError("--at only rehearses, so it needs --dry-run; `preheat schedule add` runs a job later")
	}
	timesByJob = map[*jobs.Job]time.Time{}
	for _, job := range selected {
		if !job.HasOwnKeys() {
			c.log.Warn("--at does not apply to this kind of job; its dry run is for now", "job", job.Name)
		} else if timesByJob[job], err = c.parseTimeFlag("at", job.Location); err != nil {
			return nil, err
		} else if at := timesByJob[job]; time.Since(at) > time.Minute {
			c.log.Warn("--at is in the past; check the date", "job", job.Name, "at", human.FormatTime(at, job.Location))
		}
	}
	return timesByJob, nil
}

// rehearseRun follows a dry run as of options.At. It adds its warnings to dryRun.
func (c *invocation) rehearseRun(r *runner.Runner, job *jobs.Job, options runner.Options, dryRun *jobs.Result) (*rehearsal, error) {
	stored, err := r.ReadStoredState(c.ctx, job)
	if err != nil {
		return nil, err
	}
	memory, err := readRedisMemory(c.ctx, r)
	if err != nil {
		return nil, err
	}
	event, _ := stored.Controls.FindEventParams(job.Name, options.At)
	report := &rehearsal{At: options.At.UTC(), Event: event.ID, jobCost: jobCost{redisMemory: memory, Eviction: memory.describeEviction(job)}}
	if lastLoad := stored.Record.LastSuccess; lastLoad != nil {
		report.LastSeconds = lastLoad.GetDuration().Seconds()
	}
	options.OnStart = nil
	_, err = r.RunReadOnly(c.ctx, job, func(ctx context.Context, env *runner.Env) (_ jobs.Result, err error) {
		report.Estimate, err = kinds.GetKind(job).EstimateRun(ctx, env)
		return jobs.Result{}, err
	}, options)
	if err != nil {
		return nil, err
	}
	if window, found := stored.BuildScheduleInput().ListCalendars().NextWindow(options.At); found {
		report.Window, report.LeadSeconds = &window, new(window.Start.Sub(window.From).Seconds())
		report.OutlivesWindow = dryRun.ExpiresFrom.IsZero() || !dryRun.ExpiresFrom.Before(window.End)
	}
	dryRun.Warnings = append(dryRun.Warnings, report.listWarnings(job.Timeout)...)
	if _, isPaused := stored.Controls.GetPause(job.Name); isPaused {
		dryRun.Warnings = append(dryRun.Warnings, "the job is paused, so no daemon runs it until `preheat resume`")
	}
	return report, nil
}

func (c *invocation) printRehearsal(report *rehearsal, zone *time.Location) {
	if report == nil {
		return
	}
	formatTime := func(t time.Time) string { return human.FormatTime(t, zone) }
	asOf, memory := formatTime(report.At), formatBytes(report.Bytes)+"; Redis has no maxmemory"
	if report.Event != "" {
		asOf += ", with the params of event " + report.Event
	}
	if report.Max > 0 {
		memory = fmt.Sprintf("%s; %s of %s is free", formatBytes(report.Bytes), formatBytes(report.Max-report.Used), formatBytes(report.Max))
	}
	duration, windowText := "about "+human.FormatDuration(convertSeconds(max(report.Seconds, report.LastSeconds))), "none from then on"
	if window := report.Window; window != nil {
		duration += ", in a lead of " + human.FormatDuration(window.Start.Sub(window.From))
		windowText = formatTime(window.Start) + " to " + formatTime(window.End)
		if report.OutlivesWindow {
			windowText += "; no key expires before it ends"
		} else {
			windowText += "; these keys expire before it, and its preload at " + formatTime(window.From) + " writes them again"
		}
	}
	c.printTable([][]string{{"  as of", asOf}, {"  memory", memory}, {"  duration", duration}, {"  window", windowText}})
}
