package cli

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

func newScheduleCommand() *cli.Command {
	return &cli.Command{
		Name: "schedule", Usage: "add, list, move and cancel one-off preloads",
		Subcommands: []*cli.Command{{
			Name: "add", ArgsUsage: "JOB...", Usage: "preload jobs before an event, without a redeploy",
			Description: `Any replica runs each job at the start less the lead. From now on no run of the
jobs, by hand or by a daemon, lets a key expire between then and the window's end.
Every run in that time uses the event's params.`,
			Flags: []cli.Flag{
				&cli.StringFlag{Name: "name", Usage: "call the event `NAME`, for move and cancel (default: a random ID)"},
				newStartFlag(),
				markRequired(newDurationFlag("duration", 0, "the window lasts for `DURATION`")),
				newDurationFlag("lead", 0, "preload `DURATION` before the start (default: 5m, or the duration if that is less)"),
				newParamFlag(), newAllJobsFlag(),
			},
			Action: newStateAction(addEvent),
		}, {
			Name: "move", ArgsUsage: "NAME", Usage: "move an event, for all of its jobs at once",
			Description: "NAME may also be an ID. The jobs are preloaded again for the new window.",
			Flags: []cli.Flag{
				newStartFlag(),
				newDurationFlag("duration", 0, "the window lasts for `DURATION` (default: as before)"),
				newDurationFlag("lead", 0, "preload `DURATION` before the start (default: as before)"),
			},
			Action: newStateAction(moveEvent),
		}, {
			Name: "list", Usage: "list the one-off preloads that are not over",
			Flags:  []cli.Flag{&cli.BoolFlag{Name: "all", Usage: "also list cancelled ones, and those of the past week"}},
			Action: newIncidentAction(listPreloads),
		}, {
			Name: "cancel", ArgsUsage: "NAME", Usage: "cancel an event, for all of its jobs at once",
			Description: `NAME may also be an ID. A daemon stops a preload that is running. Keys whose expiry
was moved past the window get the job's usual TTL again; their values do not change.`,
			Action: newIncidentAction(cancelPreload),
		}},
	}
}

func newStartFlag() cli.Flag {
	return &cli.StringFlag{Name: "start", Required: true,
		Usage: "the window starts at `TIME`: \"2027-11-26 00:00\" in the job's zone, RFC 3339, or +10m"}
}

// preloadReport is one job's part of an event.
type preloadReport struct {
	// ID is the event's name, if it has one.
	ID  string `json:"id"`
	Job string `json:"job"`
	schedule.Window
	Params map[string]string `json:"params,omitempty"`
	// State is scheduled, due, preloaded, over or cancelled.
	State string `json:"state"`
	// RestoredKeys counts the keys to which a cancellation gave their usual TTL again.
	RestoredKeys int64    `json:"restored_keys,omitempty"`
	Warnings     []string `json:"warnings,omitempty"`
}

func describePreload(preload state.Control, record state.Record) preloadReport {
	report := preloadReport{ID: preload.ID, Job: preload.Job, Window: preload.Window, Params: preload.GetParams(), State: "scheduled"}
	switch now := time.Now(); {
	case preload.IsCancelled:
		report.State = "cancelled"
	case !preload.End.After(now):
		report.State = "over"
	case record.Checkpoint.HasPreloaded(preload.Window):
		report.State = "preloaded"
	case !preload.From.After(now):
		report.State = "due"
	}
	return report
}

func listPreloads(c *invocation, r *runner.Runner) error {
	controls, err := r.Store.ReadControls(c.ctx)
	if err != nil {
		return err
	}
	records := r.Store.NewRecordMirror()
	if _, err := records.Sync(c.ctx); err != nil {
		return err
	}
	daemons, err := r.Store.ListDaemons(c.ctx)
	if err != nil {
		return err
	}
	reports := []preloadReport{}
	for _, preload := range controls.ListPreloads() {
		if !c.Bool("all") && !preload.IsActive(time.Now()) {
			continue
		}
		record, err := records.Get(preload.Job)
		if err != nil {
			return err
		}
		if _, err := r.GetConfig().FindJob(preload.Job); err != nil {
			c.log.Warn("a preload's job is not in the file", "id", preload.ID, "job", preload.Job)
		}
		reports = append(reports, describePreload(preload, record))
	}
	if len(daemons) == 0 && len(reports) > 0 {
		c.log.Warn(noDaemonWarning)
	}
	return c.printResult(reports, func() { c.printPreloads(r.GetConfig(), reports...) })
}

// getEventName returns the NAME argument, normalised as --name is. An invalid name matches no event.
func (c *invocation) getEventName() string {
	name, _ := jobs.ParseName(c.args[0])
	return name
}

func cancelPreload(c *invocation, r *runner.Runner) error {
	event, err := r.Store.CancelPreload(c.ctx, c.getEventName(), runner.GetOperator())
	if err != nil {
		return classifyEventError(err)
	}
	c.recordEventCommand(r, event)
	if _, err := c.waitForDaemons(r, event); err != nil {
		return err
	}
	var reports []preloadReport
	for _, preload := range event.SplitByJob() {
		reports = append(reports, describePreload(preload, state.Record{}))
	}
	if err := c.restoreEventTTLs(r, reports); err != nil {
		return fmt.Errorf("preload %s is cancelled, but restoring the usual TTLs failed; repeat the command: %w", event.ID, err)
	}
	return c.printEvent(r.GetConfig(), event, reports)
}

// recordEventCommand adds the subcommand to the history of each of the event's jobs.
func (c *invocation) recordEventCommand(r *runner.Runner, event state.Control) {
	for _, jobName := range event.ListJobNames() {
		c.recordCommand(r, jobName, event.ID+", from "+human.FormatTime(event.Start, getJobZone(r.GetConfig(), jobName)))
	}
}

// restoreEventTTLs sets each report's RestoredKeys. A job that fails does not stop the next.
func (c *invocation) restoreEventTTLs(r *runner.Runner, reports []preloadReport) error {
	errs := make([]error, len(reports))
	for i := range reports {
		reports[i].RestoredKeys, errs[i] = c.restoreUsualTTLs(r, reports[i].Job)
	}
	return errors.Join(errs...)
}

// printEvent prints JSON as an object for an unnamed preload of one job, and otherwise as an array.
func (c *invocation) printEvent(config *jobs.Config, event state.Control, reports []preloadReport) error {
	printText := func() {
		c.printPreloads(config, reports...)
		for _, report := range reports {
			if report.RestoredKeys > 0 {
				c.printLine("%s: restored the usual TTL of %s", report.Job, human.FormatCount(report.RestoredKeys, "key"))
			}
		}
	}
	if event.Job != "" {
		return c.printResult(reports[0], printText)
	}
	return c.printResult(reports, printText)
}

// getJobZone returns the file's zone for a job that is not in the file.
func getJobZone(config *jobs.Config, jobName string) *time.Location {
	if job, err := config.FindJob(jobName); err == nil {
		return job.Location
	}
	return config.Location
}

func (c *invocation) printPreloads(config *jobs.Config, reports ...preloadReport) {
	if len(reports) == 0 {
		c.printLine("there are no one-off preloads")
		return
	}
	rows := [][]string{{"ID", "JOB", "STATE", "PRELOAD", "START", "END"}}
	hasParams := slices.ContainsFunc(reports, func(p preloadReport) bool { return len(p.Params) > 0 })
	if hasParams {
		rows[0] = append(rows[0], "PARAMS")
	}
	for _, p := range reports {
		zone := getJobZone(config, p.Job)
		row := []string{p.ID, p.Job, p.State, human.FormatTime(p.From, zone), human.FormatTime(p.Start, zone), human.FormatTime(p.End, zone)}
		if hasParams {
			row = append(row, formatParams(p.Params))
		}
		rows = append(rows, row)
	}
	c.printTable(rows)
}

// formatParams shortens each value, since one from a file may list thousands of IDs.
func formatParams(params map[string]string) string {
	var assignments []string
	for _, name := range slices.Sorted(maps.Keys(params)) {
		value := []rune(params[name])
		if len(value) > maxPrintedParamLength {
			value = append(value[:maxPrintedParamLength], '…')
		}
		assignments = append(assignments, human.EscapeUnprintable(name+"="+string(value)))
	}
	return strings.Join(assignments, " ")
}

const maxPrintedParamLength = 40
