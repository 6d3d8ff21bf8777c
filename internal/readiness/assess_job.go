package readiness

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

const (
	// maxMissingRatio tolerates the keys that an application has invalidated and not yet loaded again.
	maxMissingRatio = 0.01
	// coldMissingRatio is the ratio of expired or deleted keys from which a job is not warm.
	coldMissingRatio = 0.5
	// overdueTolerance is how long a due run may take to start before the keys count as outdated.
	overdueTolerance = time.Minute
)

// AssessJob returns a job's readiness without querying its database. The baseline is the later of its
// last good run and its last verification, and each rule looks for a reason why that no longer holds.
func AssessJob(in Input) Assessment {
	if in.Service != nil {
		return in.assessService()
	}
	j := newJobAssessor(in)
	assessment := j.applyRules()
	if assessment.Evidence == "" && j.baseline.evidence != "" {
		assessment = assessment.withEvidence(j.baseline.evidence, j.baseline.ended, in.Now)
	}
	assessment.IsQueryFailing = j.findQueryError() != ""
	if in.Job.HasParamFrom(jobs.EffectiveTime) {
		_, assessment.IsSwitchOverdue = j.assessLateSwitch()
	}
	if in.Job.Follow != nil {
		assessment.Follow = cmp.Or(in.Follow, &state.FollowStatus{State: state.FollowDown})
	}
	if j.isInCache() {
		missingRatio := j.estimateMissingRatio(in.Now)
		// A ready job can be missing most keys, if they are seeded and used up.
		assessment.IsWarm = assessment.Status == Ready || missingRatio < coldMissingRatio && in.FilterDefect == ""
		assessment.LiveKeyCount = int64(math.Round(float64(j.baseline.keyCount) * (1 - missingRatio)))
	}
	return assessment
}

// baseline is the latest time at which the cache was loaded from, or compared with, the query.
type baseline struct {
	evidence       Evidence
	started, ended time.Time
	keyCount       int64
}

type jobAssessor struct {
	Input
	baseline baseline
	// verified is the result of the verification that is the baseline; zero if a run is.
	verified Assessment
	// eventParamsDigest and eventID are empty unless an event replaces params of the job now.
	eventParamsDigest, eventID string
}

func newJobAssessor(in Input) jobAssessor {
	eventParamsDigest, eventID := in.DigestEventParams(in.Now)
	if in.Verification != nil && (in.Verification.Definition != in.getDefinition() || in.Verification.EventParamsDigest != eventParamsDigest) {
		in.Verification = nil
	}
	j := jobAssessor{Input: in, eventParamsDigest: eventParamsDigest, eventID: eventID}
	if lastSuccess := in.Record.LastSuccess; lastSuccess != nil {
		j.baseline = baseline{FromRun, lastSuccess.Started, lastSuccess.Ended, lastSuccess.Keys}
	}
	if in.Verification == nil || j.isVerificationSuperseded() {
		return j
	}
	verification := *in.Verification
	// A low --min-coverage is one caller's tolerance, and must not show an empty cache as ready to all others.
	verification.MinCoverage = max(verification.MinCoverage, 1-maxMissingRatio)
	j.verified = assessCheck(verification)
	j.baseline.evidence, j.baseline.started, j.baseline.ended = FromVerify, verification.Started, verification.Ended
	if verification.KeyCount > 0 {
		j.baseline.keyCount = verification.KeyCount
	}
	return j
}

func (j jobAssessor) isVerificationSuperseded() bool {
	last, lastSuccess := j.Record.Last, j.Record.LastSuccess
	return lastSuccess != nil && lastSuccess.Ended.After(j.Verification.Ended) ||
		last != nil && last.Purpose == state.Retire && last.GetEndTime().After(j.Verification.Ended)
}

func (j jobAssessor) isVerifiedReady() bool { return j.verified.Status == Ready }

// isOutdatedByVerification reports whether a passing verification started after eventTime.
func (j jobAssessor) isOutdatedByVerification(eventTime time.Time) bool {
	return j.isVerifiedReady() && j.baseline.started.After(eventTime)
}

// isInCache reports whether the cache has had no flush, restart or failover since the baseline.
func (j jobAssessor) isInCache() bool { return j.IsProven || j.isVerifiedReady() }

func (j jobAssessor) applyRules() Assessment {
	if j.IsHotSetMissing {
		return newAssessment(NotReady, "%s", state.ErrNoHotSet)
	}
	if assessment, applies := j.assessFailure(); applies {
		return assessment
	}
	if j.HasReadError {
		return newAssessment(Unchecked, "the job's state in Redis cannot be read")
	}
	if j.Job.Kind() == "" {
		return newAssessment(Unchecked, "the job has an error in the jobs file; `preheat validate` prints it")
	}
	if !j.Job.HasOwnKeys() {
		return newAssessment(Ready, "a spread job has no keys of its own")
	}
	// Every rule that gives NotReady precedes those that give Unchecked.
	for _, rule := range []func() (Assessment, bool){
		j.assessQueryCheck, j.assessVerifiedFaults, j.assessLoad, j.assessLateSwitch, j.assessSwitchFailure,
		j.assessFollower, j.assessInterruptedWrites, j.assessExpiry, j.assessWindow, j.assessLogicalExpiry,
		func() (Assessment, bool) { return j.assessPause(j.baseline.started) }, j.assessSwitchDaemon,
		j.assessMissingEvidence, j.assessSeededValues, j.assessOverdueRun, j.assessChangedColumns, j.assessUncheckedKeys, j.assessNextEventParams,
		j.assessPendingCorrection,
	} {
		if assessment, applies := rule(); applies {
			return assessment
		}
	}
	if j.isVerifiedReady() {
		return j.verified
	}
	if !j.Job.HasCheckableKeys() {
		return newAssessment(Ready, "the requests of the last good run succeeded; no key was checked")
	}
	return newAssessment(Ready, "the keys of the last good run are in the cache")
}

func (j jobAssessor) assessFailure() (Assessment, bool) {
	if !isFailing(j.Record) {
		return Assessment{}, false
	}
	failure := findLastFailure(j.Record)
	if failure == nil {
		return newAssessment(NotReady, "no run has succeeded since the last failure"), !j.isOutdatedByVerification(j.Record.Retry.Since)
	}
	assessment := newAssessment(NotReady, "the job is failing: %s", DescribeFailure(*failure))
	return assessment.withEvidence(FromRun, failure.GetEndTime(), j.Now), !j.isOutdatedByVerification(failure.GetEndTime())
}

func (j jobAssessor) assessVerifiedFaults() (Assessment, bool) {
	if j.verified.Status != NotReady {
		return Assessment{}, false
	}
	if j.Verification.Check.NotReadyReason != "" {
		return j.verified, true
	}
	return j.addPreloadNote(j.verified), true
}

func (j jobAssessor) assessLoad() (Assessment, bool) {
	var reason string
	switch lastSuccess := j.Record.LastSuccess; {
	case j.FilterDefect != "" && lastSuccess != nil:
		reason = j.FilterDefect
	case j.FilterDefect == "" && j.isVerifiedReady():
		return Assessment{}, false
	case j.Record.IsKeyTemplateNew():
		reason = "not loaded under the job's current key"
	case lastSuccess == nil:
		reason = "not loaded: no good run is on record"
	case !j.IsProven:
		reason = "cold: Redis was flushed, restarted or replaced after the last good run"
	case lastSuccess.Definition != j.getDefinition():
		reason = "the job's definition changed after the last good run"
	case lastSuccess.EventParamsDigest != j.eventParamsDigest && j.eventID != "":
		reason = fmt.Sprintf("not loaded with the params of event %q", j.eventID)
	case lastSuccess.EventParamsDigest != j.eventParamsDigest:
		reason = "the last good run used the params of an event that is over, moved or cancelled"
	default:
		return Assessment{}, false
	}
	return j.addPreloadNote(newAssessment(NotReady, "%s", reason)), true
}

func (j jobAssessor) assessInterruptedWrites() (Assessment, bool) {
	record := j.Record
	lastWriteTime := record.LateWriteDeadline
	if record.Running != nil && !j.IsRunning {
		lastWriteTime = schedule.MaxTime(lastWriteTime, record.Running.Started)
	}
	if record.Last != nil && record.Last.Outcome != state.OK {
		lastWriteTime = schedule.MaxTime(lastWriteTime, record.Last.GetEndTime())
	}
	switch {
	case j.isOutdatedByVerification(lastWriteTime):
	case record.LateWriteCount > record.RepairedLateWriteCount:
		return newAssessment(NotReady, "a run may have written stale values after it lost its lease"), true
	case record.Unfinished && !j.IsRunning:
		return newAssessment(NotReady, "the last run did not finish"), true
	}
	return Assessment{}, false
}

// estimateMissingRatio returns the ratio of the job's keys that will have expired or been deleted at time t.
func (j jobAssessor) estimateMissingRatio(t time.Time) float64 {
	if j.KeySample == nil {
		return j.estimateExpiredRatio(t)
	}
	missingRatio := j.KeySample.estimateMissingRatio(t, j.baseline.keyCount)
	// Other listed keys, such as those of a run with --param, may outlive the job's own and hide their expiry.
	if float64(j.KeySample.ListedCount) > (1+maxMissingRatio)*float64(j.baseline.keyCount) && !j.Job.IsSeeded() {
		return max(missingRatio, j.estimateExpiredRatio(t))
	}
	return missingRatio
}

// estimateExpiredRatio is estimateMissingRatio from the expiry range that the last good run recorded.
func (j jobAssessor) estimateExpiredRatio(t time.Time) float64 {
	lastSuccess := j.Record.LastSuccess
	switch {
	case lastSuccess == nil || lastSuccess.ExpiresTo.IsZero() || t.Before(lastSuccess.ExpiresFrom):
		return 0
	case j.isVerifiedReady() && (t.Before(j.Verification.WindowEnd) || lastSuccess.ExpiresFrom.Before(j.baseline.ended)):
		return 0 // the keys were renewed after the run, so its range is obsolete
	case !t.Before(lastSuccess.ExpiresTo):
		return 1
	}
	return float64(t.Sub(lastSuccess.ExpiresFrom)) / float64(lastSuccess.ExpiresTo.Sub(lastSuccess.ExpiresFrom))
}

func (j jobAssessor) withSampleEvidence(assessment Assessment) Assessment {
	if j.KeySample == nil {
		return assessment
	}
	return assessment.withEvidence(FromKeySample, j.KeySample.ReadAt, j.Now)
}

func (j jobAssessor) assessExpiry() (Assessment, bool) {
	missingRatio := j.estimateMissingRatio(j.Now)
	// An application deletes seeded keys that are used up, so only the recorded range shows that they expired.
	if lastSuccess := j.Record.LastSuccess; j.Job.IsSeeded() && (lastSuccess != nil && !lastSuccess.ExpiresTo.IsZero() || missingRatio < 1) {
		missingRatio = min(missingRatio, j.estimateExpiredRatio(j.Now))
	}
	if missingRatio <= maxMissingRatio || j.isUsedUp() {
		return Assessment{}, false
	}
	assessment := newAssessment(NotReady, "%s of the keys have expired or were deleted", formatRatio(missingRatio))
	if missingRatio >= coldMissingRatio {
		assessment.Reason = "cold: " + assessment.Reason
	}
	return j.addPreloadNote(j.withSampleEvidence(assessment)), true
}

func (j jobAssessor) isWindowVerified(window schedule.Window) bool {
	return j.isVerifiedReady() && !j.Verification.WindowEnd.Before(window.End)
}

func (j jobAssessor) assessWindow() (Assessment, bool) {
	window, found := j.findWindow()
	if !found || j.isWindowVerified(window) {
		return Assessment{}, false
	}
	if !j.Job.HasCheckableKeys() && j.baseline.started.Before(window.From) {
		return j.addPreloadNote(newAssessment(NotReady, "the requests for the window from %s have not been sent", j.formatTime(window.Start))), true
	}
	expiringRatio := j.estimateMissingRatio(window.End.Add(-time.Millisecond)) - j.estimateMissingRatio(j.Now)
	if expiringRatio <= 0 {
		return Assessment{}, false
	}
	return j.addPreloadNote(j.withSampleEvidence(newAssessment(NotReady, "%s of the keys expire before the window from %s ends",
		formatRatio(expiringRatio), j.formatTime(window.Start)))), true
}

func (j jobAssessor) assessLogicalExpiry() (Assessment, bool) {
	if j.KeySample == nil || j.KeySample.FirstLogicalExpiry.IsZero() {
		return Assessment{}, false
	}
	firstExpiry := j.KeySample.FirstLogicalExpiry
	assessment := newAssessment(NotReady, "values have been past their logical_ttl since %s", j.formatTime(firstExpiry))
	if firstExpiry.After(j.Now) {
		window, found := j.findWindow()
		if !found || !firstExpiry.Before(window.End) {
			return Assessment{}, false
		}
		assessment = newAssessment(NotReady, "values pass their logical_ttl before the window from %s ends", j.formatTime(window.Start))
	}
	return j.addPreloadNote(j.withSampleEvidence(assessment)), true
}

func (j jobAssessor) assessMissingEvidence() (Assessment, bool) {
	lastSuccess, shape := j.Record.LastSuccess, j.Job.Shape()
	isRangeCurrent := lastSuccess != nil && !lastSuccess.ExpiresTo.IsZero() && j.Now.Before(lastSuccess.ExpiresTo)
	switch {
	case j.verified.Status == Unchecked:
		return j.verified, true
	case j.IsCatchUpDeferred && !j.HasDaemon && !j.isVerifiedReady():
		return newAssessment(Unchecked, "no daemon is alive to add the IDs of transactions that were open during the last rebuild"), true
	case j.baseline.evidence == FromRun && lastSuccess.UncheckedReason != "":
		return newAssessment(Unchecked, "%s", lastSuccess.UncheckedReason), true
	case shape != nil && j.baseline.keyCount == 0 && !j.isVerifiedReady() && !j.isUsedUp():
		return newAssessment(Unchecked, "the last good run loaded no keys"), true
	case j.KeySample == nil && j.Job.Refresh != nil && j.Job.Refresh.Logical != nil,
		j.KeySample == nil && j.Job.Warmup != nil && !isRangeCurrent && (j.Verification == nil || j.Now.After(j.Verification.WindowEnd)):
		return newAssessment(Unchecked, "the keys' expiry times are unknown, because the job's key list is missing or was not read"), true
	}
	return Assessment{}, false
}

// isUsedUp reports whether a window is open, and the application has changed or deleted all seeded keys.
func (j jobAssessor) isUsedUp() bool {
	window, found := j.findWindow()
	if !j.Job.IsSeeded() || !found || j.Now.Before(window.Start) {
		return false
	}
	if j.isVerifiedReady() {
		return j.Verification.Check.Consumed == j.Verification.Check.Checked
	}
	return j.Record.LastSuccess != nil && j.Record.LastSuccess.Keys == 0 && j.Record.LastSuccess.Rows > 0
}

// assessSeededValues applies if the baseline is a run that kept existing keys, whose values it does not compare.
func (j jobAssessor) assessSeededValues() (Assessment, bool) {
	last := j.Record.Last
	if !j.Job.IsSeeded() || j.baseline.evidence != FromRun || last != nil && last.KeyCount > 0 && last.WrittenCount >= last.KeyCount && !last.IsPartial {
		return Assessment{}, false
	}
	window, found := j.findWindow()
	isLead := found && !j.Now.Before(window.From) && j.Now.Before(window.Start)
	hadWrongKeys := j.Verification != nil && j.Verification.Check.Repaired < j.Verification.Check.Wrong
	return newAssessment(Unchecked, "the last run kept seeded keys, which may differ from the query; run `preheat verify %s`", j.Job.Name), isLead || hadWrongKeys
}

// assessOverdueRun applies if rows may have changed for longer than the job's schedule allows.
func (j jobAssessor) assessOverdueRun() (Assessment, bool) {
	var dueAt time.Time
	if cron := j.Job.Triggers.Schedule; cron != nil {
		dueAt = cron.Next(j.baseline.started)
	}
	if bloom := j.Job.Bloom; bloom != nil && bloom.TopUp > 0 {
		dueAt = schedule.MinTime(dueAt, schedule.MaxTime(j.baseline.started, j.Record.Checkpoint.ToppedUp).Add(bloom.TopUp))
	}
	if window, found := j.findOwnWindow(); found && j.baseline.started.Before(window.From) && !j.Record.Checkpoint.HasPreloaded(window) {
		dueAt = schedule.MinTime(dueAt, window.From)
	}
	if dueAt.IsZero() || j.Now.Before(dueAt) || j.IsRunning {
		return Assessment{}, false
	}
	cause := ""
	switch {
	case j.isPaused():
		cause = ", because the job is paused"
	case j.Now.Sub(schedule.MaxTime(dueAt, j.baseline.ended)) < overdueTolerance:
		return Assessment{}, false
	case !j.HasDaemon:
		cause = ", because no daemon is alive"
	}
	return newAssessment(Unchecked, "the run due at %s has not started%s, so the keys may be stale", j.formatTime(dueAt), cause), true
}

// addPreloadNote adds to a NotReady assessment whether a preload is going to fix it.
func (j jobAssessor) addPreloadNote(assessment Assessment) Assessment {
	window, found := j.BuildScheduleInput().ListCalendars().NextWindow(j.Now)
	switch {
	case j.isPaused():
		assessment.Reason += "; the job is paused"
	case !found || !j.Now.Before(window.From):
	case j.HasDaemon:
		assessment.Reason += "; the preload is at " + j.formatTime(window.From)
		assessment.IsPreloadPending = true
	default:
		assessment.Reason += "; no daemon is alive to run the preload at " + j.formatTime(window.From)
	}
	return assessment
}

func formatRatio(ratio float64) string {
	if ratio >= 1 {
		return "all"
	}
	return "about " + human.FormatPercent(min(max(math.Round(ratio*100), 1), 99)/100)
}
