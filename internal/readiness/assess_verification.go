package readiness

import (
	"errors"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// AssessVerification returns the verdict on in.Verification, which has just ended. A comparison of all
// keys outranks the job's record, so a lost record or an earlier failure does not prevent Ready.
func AssessVerification(in Input) Assessment {
	verification := *in.Verification
	assessment := assessCheck(verification)
	if assessment.Status != NotReady {
		if blocked, isBlocked := in.assessPause(verification.Started); isBlocked {
			assessment = blocked
		} else if unswitched, applies := in.assessSwitchDaemon(); applies {
			assessment = unswitched
		} else if unprepared, applies := in.assessSwitchFailure(); applies {
			assessment = unprepared
		} else if unfollowed, applies := in.assessFollower(); applies {
			assessment = unfollowed
		} else if in.Service != nil {
			if service := in.assessService(); service.Status != Ready {
				assessment = newAssessment(service.Status, "%s", service.Reason)
			}
		}
	}
	if assessment.Status == Ready && verification.IsSample && isFailing(in.Record) {
		assessment = newAssessment(Unchecked, "the job is failing, and a sample does not cover all keys; verify without --sample")
	}
	for _, rule := range []func() (Assessment, bool){in.assessUncheckedKeys, in.assessNextEventParams, in.assessPendingScan} {
		if unchecked, applies := rule(); applies && assessment.Status == Ready {
			assessment = unchecked
		}
	}
	return assessment.withEvidence(FromVerify, verification.Ended, in.Now)
}

// AssessVerifyError returns the verdict on a verify that ended with err. Unlike other reasons, this one may contain row data.
func AssessVerifyError(err error) Assessment {
	if errors.Is(err, runner.ErrRefused) {
		return newAssessment(NotReady, "%s", err)
	}
	return newAssessment(Unchecked, "%s", err)
}

// assessCheck considers only what the verify found.
func assessCheck(verification state.Verification) Assessment {
	const floatError = 1e-12
	check := verification.Check
	faultCount := check.Missing + check.Wrong
	isWithinTolerance := check.Wrong == 0 && check.ComputeCoverage()+floatError >= verification.MinCoverage
	switch {
	case check.NotReadyReason != "":
		return newAssessment(NotReady, "%s", check.NotReadyReason)
	case verification.IsRepair && check.Repaired < faultCount:
		return newAssessment(NotReady, "%s of %s could not be repaired", humanize.Comma(faultCount-check.Repaired), human.FormatCount(faultCount, "fault"))
	case verification.IsRepair && verification.IsSample && !isWithinTolerance:
		return newAssessment(NotReady, "only the sample was repaired; repair again without --sample")
	case !verification.IsRepair && check.Wrong > 0:
		problem := "are wrong"
		if expiryFaultCount := CountExpiryFaults(check); expiryFaultCount == check.Wrong {
			problem = "have an incorrect expiry"
		} else if expiryFaultCount > 0 {
			problem += " or have an incorrect expiry"
		}
		if keyCount := check.Faults[jobs.ExpiresEarly]; keyCount > 0 {
			problem += " (" + humanize.Comma(keyCount) + " expire before the window ends)"
		}
		return newAssessment(NotReady, "%s of %s %s; fix with `verify --repair`", humanize.Comma(check.Wrong), humanize.Comma(check.Checked), problem)
	case !verification.IsRepair && !isWithinTolerance:
		return newAssessment(NotReady, "coverage is %s, under %s; fix with `verify --repair`",
			human.FormatPercent(ComputeCoverage(check)), human.FormatPercent(verification.MinCoverage))
	case check.UncheckedReason != "":
		return newAssessment(Unchecked, "%s", check.UncheckedReason)
	case check.Checked == 0:
		return newAssessment(Unchecked, "the query gives nothing to compare")
	case 2*check.Changing > check.Checked:
		return newAssessment(Unchecked, "%s of %s could not be compared, because their rows changed during every read",
			humanize.Comma(check.Changing), human.FormatCount(check.Checked, "key"))
	case check.Repaired > 0:
		return newAssessment(Ready, "the cache matched the query after a repair")
	}
	return newAssessment(Ready, "the cache matched the query")
}

// CountExpiryFaults returns how many of check.Wrong are reported for their TTL or logical expiry.
func CountExpiryFaults(check jobs.Check) (keyCount int64) {
	for _, fault := range []jobs.Fault{jobs.NoTTL, jobs.HasTTL, jobs.ExpiresEarly, jobs.ExpiresLate, jobs.LogicallyExpired} {
		keyCount += check.Faults[fault]
	}
	return keyCount
}

// ComputeCoverage returns the ratio of checked keys that were present and could be compared; 0 if none was checked.
func ComputeCoverage(check jobs.Check) float64 {
	if check.Checked == 0 {
		return 0
	}
	return float64(max(check.Checked-check.Missing-check.Changing, 0)) / float64(check.Checked)
}

// assessPause reports whether a pause prevents a near switch, or the preload of the job's next window. A run
// or a verification that started at evidenceStart replaces the preload if the lead had begun.
func (in Input) assessPause(evidenceStart time.Time) (assessment Assessment, isBlocked bool) {
	if !in.isPaused() {
		return Assessment{}, false
	}
	if moment := in.findNearSwitch(); !moment.IsZero() {
		return newAssessment(NotReady, "the job is paused, which prevents the switch of its values at %s; run `preheat resume %s`",
			in.formatTime(moment), in.Job.Name), true
	}
	window, found := in.findOwnWindow()
	if !found || !evidenceStart.Before(window.From) || in.Record.Checkpoint.HasPreloaded(window) {
		return Assessment{}, false
	}
	return newAssessment(NotReady, "the job is paused, which prevents its preload at %s for the window from %s; run `preheat resume %s`",
		in.formatTime(window.From), in.formatTime(window.Start), in.Job.Name), true
}
