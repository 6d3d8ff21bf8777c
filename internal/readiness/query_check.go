package readiness

import "github.com/preheat/preheat/internal/state"

// findQueryCheck returns the check of the job's current definition, or nil if there is none or a good run has superseded its error.
func (in Input) findQueryCheck() *state.QueryCheck {
	check, lastSuccess := in.QueryCheck, in.Record.LastSuccess
	if check == nil || check.Definition != in.getDefinition() || check.Error != "" && lastSuccess != nil && lastSuccess.Started.After(check.CheckedAt) {
		return nil
	}
	return check
}

// findQueryError returns the category of the error of a failed query check; empty if there is none.
func (j jobAssessor) findQueryError() string {
	if check := j.findQueryCheck(); check != nil && !check.IsInconclusive && !j.isOutdatedByVerification(check.CheckedAt) {
		return check.Error
	}
	return ""
}

// assessQueryCheck applies if a run for the job's open or next window would fail.
func (j jobAssessor) assessQueryCheck() (Assessment, bool) {
	if j.findQueryError() == "" {
		return Assessment{}, false
	}
	window, found := j.BuildScheduleInput().ListCalendars().NextWindow(j.Now)
	if !j.Record.Checkpoint.HasPreloaded(window) {
		return j.newQueryAssessment(failedPreload), found
	}
	return j.newQueryAssessment(failedUpdate), found && !j.QueryCheck.IsForLaterWindow
}

// The consequences of a failed query check.
const (
	failedPreload = "the preload will fail"
	failedUpdate  = "the keys cannot be verified, updated or healed"
)

func (j jobAssessor) newQueryAssessment(consequence string) Assessment {
	assessment := newAssessment(NotReady, "the query check failed, so %s: %s", consequence, j.QueryCheck.Error)
	return assessment.withEvidence(FromQueryCheck, j.QueryCheck.CheckedAt, j.Now)
}

// assessChangedColumns applies if a migration has left the query valid, and may have changed its values. A follower reloads its job itself.
func (j jobAssessor) assessChangedColumns() (Assessment, bool) {
	check := j.QueryCheck
	if check == nil || check.Definition != j.getDefinition() || j.Job.Follow != nil || !check.ColumnsChangedAt.After(j.baseline.started) {
		return Assessment{}, false
	}
	assessment := newAssessment(Unchecked, "the query's columns changed after the last good run; run `preheat verify %s`", j.Job.Name)
	return assessment.withEvidence(FromQueryCheck, check.ColumnsChangedAt, j.Now), true
}
