package state

import (
	"strings"
	"time"

	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/jobs"
)

// Purpose is what a run does to a job's keys.
type Purpose string

// The purposes of a run.
const (
	// Load is the job itself.
	Load Purpose = "load"
	// Repair is a verify that rewrites missing and wrong keys.
	Repair Purpose = "repair"
	// TopUp adds new IDs to a filter. It is frequent, so history shows only its failures.
	TopUp Purpose = "top-up"
	// Reload rewrites some keys for the delete queue. It is brief and frequent, as a top-up is.
	Reload Purpose = "reload"
	// Switchover writes the values that were read ahead for the start or the end of a window.
	Switchover Purpose = "switch"
	// Retire deletes the job's keys.
	Retire Purpose = "retire"
)

// IsBrief reports whether runs of this purpose are short and frequent. They
// are not recorded as running, and a manual run waits for their lease.
func (p Purpose) IsBrief() bool { return p == TopUp || p == Reload || p == Switchover }

// GetOperation returns the purpose's name on the command line.
func (p Purpose) GetOperation() string {
	if p == Retire {
		return "prune"
	}
	return string(p)
}

// Outcome is how a run ended.
type Outcome string

// The outcomes of a run.
const (
	OK       Outcome = "ok"
	Failed   Outcome = "failed"
	TimedOut Outcome = "timeout"
	// Cancelled is a run that a signal, a stop, a pause or a reload ended.
	Cancelled Outcome = "cancelled"
	LostLease Outcome = "lost_lease"
	// Abandoned is a run that its successor found still recorded as running.
	Abandoned Outcome = "abandoned"
	// Missed stands for slots or a window that passed with no run.
	Missed Outcome = "missed"
)

// Run is one entry of a job's history.
type Run struct {
	Job string `json:"job"`
	// Term is the run's unique fencing token.
	Term    string  `json:"term,omitempty"`
	Purpose Purpose `json:"purpose"`
	schedule.Due
	// Holder names the process that led the run.
	Holder string `json:"holder"`
	// By is the user@host that started a manual run, and StoppedBy the one whose `preheat stop` cancelled a run.
	By        string    `json:"by,omitempty"`
	StoppedBy string    `json:"stopped_by,omitempty"`
	Started   time.Time `json:"started"`
	Seconds   float64   `json:"seconds"`
	// Outcome is empty while the run lasts.
	Outcome Outcome `json:"outcome,omitempty"`
	Error   string  `json:"error,omitempty"`
	// Missed counts the slots or windows of a Missed entry.
	Missed int `json:"missed,omitempty"`
	// IsPartial is true if params were overridden.
	IsPartial bool `json:"partial,omitempty"`
	// EventParamsDigest identifies the params if an open event replaced some of the job's; otherwise it is empty.
	EventParamsDigest string `json:"event_params_digest,omitempty"`
	// EffectiveTime is the value of the job's effective_time param; zero if it has none.
	EffectiveTime time.Time `json:"effective_time,omitzero"`
	// Switch is set if Purpose is Switchover.
	Switch *Switch `json:"switch,omitempty"`
	jobs.Result
}

// GetActor returns the run's process, preceded by the user of a manual run.
func (r Run) GetActor() string {
	if separatorIndex := strings.LastIndex(r.By, "@"); separatorIndex >= 0 {
		return r.By[:separatorIndex+1] + r.Holder // which starts with the host
	}
	return r.Holder
}

// GetDuration returns how long the run took.
func (r Run) GetDuration() time.Duration { return time.Duration(r.Seconds * float64(time.Second)) }

// GetEndTime returns when the run ended.
func (r Run) GetEndTime() time.Time { return r.Started.Add(r.GetDuration()) }

// Record is the stored state of one target of a job.
type Record struct {
	Target Target `json:"target,omitzero"`
	// OtherTargets are the other records under the job's name, most recently written first.
	OtherTargets []Record `json:"other_targets,omitempty"`

	Checkpoint schedule.Checkpoint `json:"ledger,omitzero"`
	// Running is the run that has begun and not ended. Its leader may have died.
	Running *Run `json:"running,omitempty"`
	// Last is the newest entry of the history that is not merely a count of slots.
	Last *Run `json:"last,omitempty"`
	// LastSuccess is the last successful, full load; nil if there is none.
	LastSuccess *SuccessfulLoad `json:"good,omitempty"`
	// LastSwitch is the last successful switch of values; nil if there is none.
	LastSwitch *Switch `json:"last_switch,omitempty"`
	// ValuesChangedAt is the effective time of the last switch, or of a later load that followed or replaced one.
	ValuesChangedAt time.Time `json:"values_changed_at,omitzero"`
	// KeyCountOutsideWindows is the size of the last successful, full load for a time in no window; 0 if there is none.
	KeyCountOutsideWindows int64 `json:"keys_outside_windows,omitempty"`
	// StartedWindowCount counts the windows that had started at the effective time of the last successful, full load.
	StartedWindowCount int `json:"started_windows,omitempty"`
	// KeyListLostAt is jobs.Result.KeyListLostAt of the last successful, full load, or of a later repair that set it.
	KeyListLostAt time.Time `json:"key_list_lost_at,omitzero"`
	// SwitchFailure is nil unless the latest attempt to prepare or make a switch has failed.
	SwitchFailure *SwitchFailure `json:"switch_failure,omitempty"`
	// Unfinished is true if a load has begun since the last successful one.
	Unfinished bool `json:"unfinished,omitempty"`
	// LateWriteCount counts the runs that may have written after their lease, and
	// RepairedLateWriteCount those of them that a successful load has followed.
	LateWriteCount         int `json:"late_writes,omitempty"`
	RepairedLateWriteCount int `json:"late_writes_mended,omitempty"`
	// LateWriteDeadline is the time until which a timed-out batch may be applied. A load that starts earlier does not repair it.
	LateWriteDeadline time.Time `json:"late_until,omitzero"`
	// BatchDeadline is the latest deadline, by Redis's clock, of a batch that was sent again with a longer timeout.
	BatchDeadline time.Time `json:"batch_deadline,omitzero"`
	// ReloadRequestCount counts the loads that followers have requested, and ServedReloadCount those of them that a successful load has followed.
	ReloadRequestCount int `json:"reload_requests,omitempty"`
	ServedReloadCount  int `json:"reloads_served,omitempty"`
	// Failures counts the consecutive failed runs, and Retry delays the next run.
	Failures int              `json:"failures,omitempty"`
	Retry    schedule.Backoff `json:"retry,omitzero"`
	// LastFailure is the run that explains Failures: the newest failed load, or else the newest failed run. It is nil while Failures is 0.
	LastFailure *Run `json:"last_failure,omitempty"`
	// Missed counts all the slots and windows that passed with no run.
	Missed   int               `json:"missed,omitempty"`
	Coverage *Coverage         `json:"coverage,omitempty"`
	Filter   *jobs.FilterStats `json:"filter,omitempty"`
	// RetiredKeys is jobs.Result.RetiredKeys of the last successful load or prune.
	RetiredKeys map[string]int64 `json:"retired_keys,omitempty"`
}

// ResetFailures ends the series of failed runs and its backoff.
func (r *Record) ResetFailures() { r.Failures, r.Retry, r.LastFailure = 0, schedule.Backoff{}, nil }

// SuccessfulLoad describes a successful, full load.
type SuccessfulLoad struct {
	// Started also identifies the load in proofs, so it increases despite clock skew.
	Started time.Time `json:"started"`
	Ended   time.Time `json:"ended"`
	// Definition is a digest of the job as it was then.
	Definition  string    `json:"definition"`
	Rows        int64     `json:"rows"`
	Keys        int64     `json:"keys"`
	ExpiresFrom time.Time `json:"expires_from,omitzero"`
	ExpiresTo   time.Time `json:"expires_to,omitzero"`
	// EventParamsDigest and EffectiveTime are those of the Run.
	EventParamsDigest string    `json:"event_params_digest,omitempty"`
	EffectiveTime     time.Time `json:"effective_time,omitzero"`
	// WindowDigest identifies the windows of the jobs file that had started at EffectiveTime; empty if none had.
	WindowDigest string `json:"window_digest,omitempty"`
	// UncheckedReason is that of the load's jobs.Result.
	UncheckedReason string `json:"unchecked_reason,omitempty"`
}

// GetDuration returns how long the load took.
func (l *SuccessfulLoad) GetDuration() time.Duration { return l.Ended.Sub(l.Started) }

// Coverage is what the last repairing verify found, before it repaired.
type Coverage struct {
	At time.Time `json:"at"`
	// Ratio is the fraction of keys that were present, from 0 to 1.
	Ratio    float64 `json:"ratio"`
	Checked  int64   `json:"checked"`
	Missing  int64   `json:"missing"`
	Wrong    int64   `json:"wrong"`
	Repaired int64   `json:"repaired"`
}
