package web

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// maxDetailWindows is the number of windows on a job's page.
const maxDetailWindows = 20

// jobDetail is a job's own page.
type jobDetail struct {
	Row      jobRow
	Query    string
	Settings []fact
	// Stream describes the job's follower or counter, and StreamTitle names which.
	StreamTitle string
	Stream      []fact
	Windows     []windowLine
	Commands    []fact
	History     []historyRow
}

type fact struct{ Label, Value string }

type historyRow struct{ Started, Cause, Tone, Outcome, Duration, Result, Actor string }

func newJobDetail(job readiness.Job, c timeFormatter) *jobDetail {
	detail := &jobDetail{
		Row: newJobRow(job, c), Query: formatQuery(job.Definition.Query), Settings: listSettings(job, c),
		Windows: listWindowLines(job, maxDetailWindows, c), Commands: listCommands(job),
	}
	detail.Row.Windows = nil
	if job.Follow != nil {
		detail.StreamTitle, detail.Stream = "Follow", listFollowFacts(job.Follow)
	} else if job.Service != nil {
		detail.StreamTitle, detail.Stream = "Counter", listCounterFacts(job, c)
	}
	for _, run := range job.History {
		detail.History = append(detail.History, newHistoryRow(job.Definition, run, c))
	}
	return detail
}

var (
	// secretHintPattern matches a query that may pass a password or an encryption key as a literal.
	secretHintPattern = regexp.MustCompile(`(?i)passw|pwd|secret|token|api_?key|crypt|hmac|dblink|://[^/\s]*@`)
	// literalStartPattern matches the start of a string literal or a comment.
	literalStartPattern = regexp.MustCompile(`'|\$[\pL_]?[\pL\pN_]*\$|--|/\*`)
)

// formatQuery keeps line breaks and tabs. It ends a query that may hold a secret at its first literal, which needs no SQL parser.
func formatQuery(query string) string {
	if start := literalStartPattern.FindStringIndex(query); start != nil && secretHintPattern.MatchString(query) {
		query = query[:start[0]] + "… (the rest may hold a secret; see the jobs file)"
	}
	lines := strings.Split(strings.NewReplacer("\r\n", "\n", "\t", "    ").Replace(query), "\n")
	for i, line := range lines {
		lines[i] = human.EscapeUnprintable(line)
	}
	return strings.Join(lines, "\n")
}

// listSettings omits the values of params and headers and a request's URL, which may be row data or secrets.
func listSettings(job readiness.Job, c timeFormatter) []fact {
	definition := job.Definition
	facts := []fact{{"Key", definition.GetKeyTemplate()}, {"Kind", job.Kind}}
	if shape := definition.Shape(); shape != nil {
		facts = append(facts, fact{"Type", string(shape.Type)}, fact{"Encoding", string(shape.Encoding)})
		if shape.Backup != nil {
			facts = append(facts, fact{"Backup key", shape.Backup.Key.String()})
		}
	}
	if warmup := definition.Warmup; warmup != nil {
		facts = append(facts, fact{"TTL", human.FormatDuration(warmup.TTL) + " to " + human.FormatDuration(warmup.TTL+warmup.Jitter)})
	}
	if counter := definition.Counter; counter != nil {
		facts = append(facts, fact{"Column", counter.Table.Name + "." + counter.Value}, fact{"Every", human.FormatDuration(counter.Interval)})
	}
	if cron := job.Triggers.Schedule; cron != nil {
		facts = append(facts, fact{"Schedule", cron.String()})
	}
	var paramNames []string
	for i, param := range definition.Params {
		paramNames = append(paramNames, fmt.Sprintf("$%d %s", i+1, param.Name))
	}
	facts = append(facts, fact{"Params", strings.Join(paramNames, ", ")}, fact{"Time zone", cmp.Or(definition.Location, c.zone).String()})
	if job.Throttle != nil {
		facts = append(facts, fact{"Throttle", human.FormatCount(int64(job.Throttle.Rate), "row") + " a second"})
	}
	if check := job.QueryCheck; check != nil {
		facts = append(facts, fact{"Query check", cmp.Or(check.Error, "passed") + ", " + c.formatRelative(check.CheckedAt)})
	}
	return slices.DeleteFunc(facts, func(f fact) bool { return f.Value == "" })
}

func formatLag(status *state.FollowStatus) string {
	if status.State == state.FollowDown || status.State == state.FollowStarting {
		return "unknown"
	}
	return human.FormatDuration(time.Duration(status.LagSeconds * float64(time.Second)))
}

func listFollowFacts(status *state.FollowStatus) []fact {
	var reloads []string
	for _, reason := range slices.Sorted(maps.Keys(status.ReloadCounts)) {
		if count := status.ReloadCounts[reason]; count > 0 {
			reloads = append(reloads, humanize.Comma(count)+" "+reason)
		}
	}
	return []fact{
		{"State", string(status.State)}, {"Lag", formatLag(status)}, {"Changed rows", humanize.Comma(status.ChangeCount)},
		{"Updated keys", humanize.Comma(status.KeyCount)}, {"Reloads", cmp.Or(strings.Join(reloads, ", "), "none")}, {"Leader", cmp.Or(status.Leader, "none")},
	}
}

func listCounterFacts(job readiness.Job, c timeFormatter) (facts []fact) {
	for _, gauge := range job.Service.Gauges {
		switch gauge.Name {
		case "preheat_counter_backlog":
			facts = append(facts, fact{"Backlog", human.FormatCount(int64(gauge.Value), "counter")})
		case "preheat_counter_lost_keys":
			facts = append(facts, fact{"Lost keys", humanize.Comma(int64(gauge.Value))})
		case "preheat_counter_synced_timestamp_seconds":
			facts = append(facts, fact{"Written back", "all changes until " + c.formatRelative(time.UnixMilli(int64(1000*gauge.Value)))})
		}
	}
	return append(facts, fact{"Counters", humanize.Comma(job.Service.KeyCount)}, fact{"Leader", cmp.Or(job.Service.Leader, "none")})
}

// listCommands offers no command that deletes or reseeds keys.
func listCommands(job readiness.Job) (commands []fact) {
	addCommand := func(label, subcommand string, flags ...string) {
		commands = append(commands, fact{label, formatCommand(subcommand, job.Name, flags...)})
	}
	addCommand("Show errors in full", "status")
	if job.Definition.HasOwnKeys() && job.Definition.HasCheckableKeys() {
		addCommand("Compare with PostgreSQL", "verify")
	}
	if job.Definition.Shape() != nil {
		addCommand("Repair missing and wrong keys", "verify", "--repair")
	}
	addCommand("Run now", "run")
	if job.Paused {
		addCommand("Resume", "resume")
	} else {
		addCommand("Pause", "pause")
	}
	addCommand("List runs and commands", "history")
	return commands
}

var shellWordPattern = regexp.MustCompile(`^\w[\w.:/@+-]*$`)

// formatCommand quotes jobName for a POSIX shell.
func formatCommand(subcommand, jobName string, flags ...string) string {
	if !shellWordPattern.MatchString(jobName) {
		jobName = human.QuoteForShell(jobName)
	}
	return strings.Join(append([]string{"preheat", subcommand, jobName}, flags...), " ")
}

func newHistoryRow(definition *jobs.Job, run state.Run, c timeFormatter) historyRow {
	row := historyRow{
		Started: run.Started.In(c.zone).Format("Jan 2, 15:04:05"), Cause: string(run.Cause), Tone: getOutcomeTone(run.Outcome), Outcome: formatOutcome(run),
		Duration: human.FormatDuration(run.GetDuration()), Result: describeResult(definition, run), Actor: run.Holder,
	}
	if run.Purpose != state.Load && run.Purpose != "" && string(run.Purpose) != row.Cause {
		row.Cause += " (" + string(run.Purpose) + ")"
	}
	if run.Outcome != state.OK {
		row.Result = readiness.DescribeFailure(run)
	}
	return row
}
