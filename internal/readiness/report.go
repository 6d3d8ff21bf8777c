package readiness

import (
	"time"

	"github.com/preheat/preheat/internal/ratelimit"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// Report is the state of all jobs at one moment. Its texts come from users and servers, so they
// must be escaped. Job.Waiting and the errors and warnings of runs may contain row data.
type Report struct {
	Now time.Time `json:"now"`
	// Location is the file's time zone.
	Location *time.Location `json:"-"`
	// Daemons are those that are alive.
	Daemons []state.Daemon `json:"daemons"`
	Jobs    []Job          `json:"jobs"`
	// OrphanedPreloads are the pending one-off preloads whose job is not in the file.
	OrphanedPreloads []OrphanedPreload `json:"orphaned_preloads,omitempty"`
}

// State is what a job is doing.
type State string

// The states of a job.
const (
	Running State = "running"
	Paused  State = "paused"
	// Failing lasts from a failed run until a successful one, also during retries, unless the job is paused.
	Failing State = "failing"
	// Waiting is a job that is due and does not run.
	Waiting State = "waiting"
	Idle    State = "idle"
)

// Throttle is a limit that `preheat throttle` has set.
type Throttle struct {
	// Rate is in rows a second.
	Rate int       `json:"rate"`
	By   string    `json:"by"`
	At   time.Time `json:"at"`
}

// Stop is a `preheat stop` that keeps daemons from starting the job.
type Stop struct {
	By string    `json:"by"`
	At time.Time `json:"at"`
	// Until is the job's next slot or preload; zero if it has none.
	Until time.Time `json:"until,omitzero"`
}

// Job is the state of one job.
type Job struct {
	Name string `json:"job"`
	// Kind is warmup, refresh, bloom or spread.
	Kind      string     `json:"kind"`
	State     State      `json:"state"`
	Paused    bool       `json:"paused"`
	Readiness Assessment `json:"readiness"`
	// Problem is nil unless `status --check` fails for the job.
	Problem *Problem `json:"problem,omitempty"`
	// LateSwitch is nil unless a switch of values is overdue, or the last one was late.
	LateSwitch *LateSwitch `json:"late_switch,omitempty"`
	// Throttle and Stop are the operator's commands that apply to the job now. Either may be nil.
	Throttle *Throttle `json:"throttle,omitempty"`
	Stop     *Stop     `json:"stop,omitempty"`
	// Leader names the process that holds the lease; empty between runs.
	Leader string `json:"leader,omitempty"`
	// Running is the run in progress, and Progress its phase and row count. Either may be nil.
	Running  *state.Run        `json:"running,omitempty"`
	Progress *ratelimit.Status `json:"progress,omitempty"`
	// Waiting is why the job is blocked or throttled: a pause, the queue, a lease, a rate limit or a backoff.
	Waiting string `json:"waiting,omitempty"`
	// Last is the last run, and LastSuccess the last good, full load, with its keys and their range of expiry.
	Last        *state.Run            `json:"last_run,omitempty"`
	LastSuccess *state.SuccessfulLoad `json:"last_success,omitempty"`
	// Failures counts the consecutive failed runs. LastFailure is the run that makes the job failing, and may be nil.
	Failures    int        `json:"consecutive_failures,omitempty"`
	LastFailure *state.Run `json:"last_failure,omitempty"`
	// Warm is Readiness.IsWarm.
	Warm bool `json:"warm"`
	// KeySample may be nil.
	KeySample *KeySample `json:"-"`
	// Missed counts the slots and windows that passed with no run.
	Missed int `json:"missed"`
	// Coverage is what the last repairing verify found, before it repaired.
	Coverage *state.Coverage `json:"coverage,omitempty"`
	// Verification is the verify that Readiness is based on; nil if a later run has superseded it.
	Verification *state.Verification `json:"-"`
	Filter       *jobs.FilterStats   `json:"filter,omitempty"`
	// Service is nil unless the job is of a runner.ServiceKind.
	Service *runner.ServiceStatus `json:"service,omitempty"`
	// Follow is nil unless the job is followed. Its Error may contain row data.
	Follow *state.FollowStatus `json:"follow,omitempty"`
	// NextRun is the next slot or preload, however far away; zero if there is none.
	NextRun time.Time `json:"next_run,omitzero"`
	// NextWindow is the open or next window.
	NextWindow *schedule.Window `json:"next_window,omitempty"`
	// Windows are the events that have not ended and the next window of each peak, by start.
	Windows []JobWindow `json:"-"`
	// QueryCheck is a daemon's last check of the current query. It may be nil.
	QueryCheck *state.QueryCheck `json:"query_check,omitempty"`
	// Triggers are the job's own, with its one-off preloads among the events.
	Triggers schedule.Triggers `json:"-"`
	// Definition is the job as the file has it.
	Definition *jobs.Job `json:"-"`
	// History holds the latest runs, newest first, up to Options.HistoryLength.
	History []state.Run `json:"history,omitempty"`
	// Warnings contain no row data.
	Warnings []string `json:"warnings,omitempty"`
}
