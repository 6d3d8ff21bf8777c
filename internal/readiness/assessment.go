// Package readiness decides whether a job's keys are ready: present, correct, and
// unexpired until its next window ends. `verify`, `status`, the status page and
// the metrics only present its result.
//
// AssessJob and AssessVerification are the decision, and are pure. Reader and
// RunVerification collect their inputs.
package readiness

import (
	"fmt"
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
)

// Status is the result of an assessment.
type Status string

// Unchecked means that there is evidence neither for Ready nor for NotReady.
const (
	Ready     Status = "ready"
	NotReady  Status = "not_ready"
	Unchecked Status = "unchecked"
)

// Statuses lists every Status.
var Statuses = []Status{Ready, NotReady, Unchecked}

// FormatText returns the status as words.
func (s Status) FormatText() string {
	if s == NotReady {
		return "not ready"
	}
	return string(s)
}

// FormatVerdict returns the status as `verify` prints it.
func (s Status) FormatVerdict() string {
	switch s {
	case Ready:
		return "GO"
	case NotReady:
		return "NO-GO"
	}
	return "UNCHECKED"
}

// Evidence is the source of an assessment.
type Evidence string

// The sources of an assessment.
const (
	FromRun        Evidence = "run"
	FromVerify     Evidence = "verify"
	FromKeySample  Evidence = "key sample"
	FromQueryCheck Evidence = "query check"
)

// Assessment is the readiness of one job at one time. It contains no row data.
type Assessment struct {
	Status Status `json:"status"`
	Reason string `json:"reason"`
	// Evidence is empty, and EvidenceAt zero, for a job with no good run and no verification.
	Evidence           Evidence  `json:"evidence,omitempty"`
	EvidenceAt         time.Time `json:"evidence_at,omitzero"`
	EvidenceAgeSeconds float64   `json:"evidence_age_seconds,omitempty"`
	// IsPreloadPending is true if the job is not ready yet, and a daemon will preload it before its next window.
	IsPreloadPending bool `json:"preload_pending,omitempty"`
	// IsWarm is true if the cache still has most of the job's keys, and LiveKeyCount estimates how many.
	IsWarm       bool  `json:"-"`
	LiveKeyCount int64 `json:"-"`
	// IsQueryFailing is true if the daemon's last check of the query failed, and IsSwitchOverdue while the cache has the values from before a switch.
	IsQueryFailing  bool `json:"-"`
	IsSwitchOverdue bool `json:"-"`
	// Follow is nil unless the job is followed.
	Follow *state.FollowStatus `json:"-"`
	// Gauges are those of the job's service.
	Gauges []runner.Gauge `json:"-"`
	// isCorrectionOnTime is true if the job only waits for the run after a switch, which is in progress or about to start.
	isCorrectionOnTime bool
}

func newAssessment(status Status, format string, args ...any) Assessment {
	return Assessment{Status: status, Reason: fmt.Sprintf(format, args...)}
}

func (a Assessment) withEvidence(evidence Evidence, evidenceAt, now time.Time) Assessment {
	a.Evidence, a.EvidenceAt, a.EvidenceAgeSeconds = evidence, evidenceAt, max(now.Sub(evidenceAt), 0).Seconds()
	return a
}

// Input is everything that an assessment depends on.
type Input struct {
	runner.StoredJobState
	Now time.Time
	// Windows are those in which the job's keys must not expire.
	Windows schedule.Calendars
	// IsRunning is true while a run holds the job's lease.
	IsRunning bool
	HasDaemon bool
	// Verification is the job's latest; nil if there is none.
	Verification *state.Verification
	// KeySample is nil if the job has no key list, or the list was not read.
	KeySample *KeySample
	// FilterDefect is why a bloom job's live filter cannot be trusted; empty if it can.
	FilterDefect string
	// IsCatchUpDeferred is true while the filter waits for transactions that were open when it was swapped in.
	IsCatchUpDeferred bool
	// Service is nil unless the job is of a runner.ServiceKind.
	Service *runner.ServiceStatus
	// Follow is nil unless the job has a live follower.
	Follow *state.FollowStatus
	// QueryCheck is the job's latest; nil if there is none.
	QueryCheck *state.QueryCheck
	// IsHotSetMissing is true if the job has a hot_keys param, and nothing has been learned.
	IsHotSetMissing bool
	// HasReadError is true if the job's record or filter could not be read.
	HasReadError bool
	// definition caches Job.Digest, which costs more than an assessment. It may be empty.
	definition string
}

func (in *Input) getDefinition() string {
	if in.definition == "" {
		return in.Job.Digest()
	}
	return in.definition
}

// windowHorizon is how soon a window must start for today's keys to be compared with it.
const windowHorizon = 24 * time.Hour

// findWindow returns the open or next window, if it starts within the horizon.
func (in Input) findWindow() (schedule.Window, bool) {
	window, found := in.Windows.NextWindow(in.Now)
	return window, found && window.Start.Sub(in.Now) <= max(windowHorizon, 2*in.Job.VerifyBefore)
}

// findOwnWindow is findWindow without the windows of other jobs on the same keys, which start no preload of this job.
func (in Input) findOwnWindow() (schedule.Window, bool) {
	in.Windows = in.BuildScheduleInput().ListCalendars()
	return in.findWindow()
}

func (in Input) isPaused() bool {
	_, isPaused := in.Controls.GetPause(in.Job.Name)
	return isPaused
}

func (in Input) formatTime(t time.Time) string { return human.FormatTime(t, in.Job.Location) }

func isFailedRun(run *state.Run) bool {
	return run != nil && run.Outcome != state.OK && run.Outcome != state.Cancelled && run.Outcome != state.Missed
}

// isFailing is true from a failed run until a successful one, also during a retry.
func isFailing(record state.Record) bool { return record.Failures > 0 || isFailedRun(record.Last) }

// findLastFailure returns the run that makes the job failing; nil if it is not on record.
func findLastFailure(record state.Record) *state.Run {
	if record.LastFailure != nil {
		return record.LastFailure
	}
	if isFailedRun(record.Last) {
		return record.Last // a released record has no LastFailure
	}
	return nil
}
