package readiness

import "github.com/preheat/preheat/internal/state"

// ProblemKind classifies a Problem.
type ProblemKind string

// The kinds of problem, in the order in which they are looked for.
const (
	FailingProblem  ProblemKind = "failing"
	LateProblem     ProblemKind = "late"
	NotReadyProblem ProblemKind = "not_ready"
)

// Problem is a reason for an operator to act. It contains no row data.
type Problem struct {
	Kind   ProblemKind `json:"kind"`
	Reason string      `json:"reason"`
}

// FindProblem returns nil unless the job is failing, is late, may have the values for another time,
// or is not ready for a near window with no preload pending.
// assessment is the result of AssessJob for the same input.
func FindProblem(in Input, assessment Assessment) *Problem {
	if in.Service != nil {
		return in.findServiceProblem(assessment)
	}
	if isFailing(in.Record) {
		if failure := findLastFailure(in.Record); failure != nil {
			return &Problem{FailingProblem, "the job is failing: " + DescribeFailure(*failure)}
		}
		return &Problem{FailingProblem, "no run has succeeded since the last failure"}
	}
	// A start or a reload ends by itself, and a pause is intended.
	if unfollowed, applies := in.assessFollower(); applies && !in.isPaused() && !in.HasReadError &&
		(in.Follow == nil || in.Follow.State == state.FollowDown || in.Follow.State == state.FollowBehind) {
		return &Problem{FailingProblem, unfollowed.Reason}
	}
	assessor := newJobAssessor(in)
	if late, isLate := assessor.assessLateSwitch(); isLate {
		return &Problem{LateProblem, late.Reason}
	}
	if overdue, isOverdue := assessor.assessOverdueRun(); isOverdue {
		if in.Record.LastSuccess == nil && assessment.Status != Ready {
			overdue = assessment // without a baseline, the due time is not meaningful
		}
		return &Problem{LateProblem, overdue.Reason}
	}
	_, hasWindow := in.findOwnWindow()
	isBlockingWindow := hasWindow && assessment.Status != Ready && !assessment.IsPreloadPending && !assessment.isCorrectionOnTime
	if isBlockingWindow || assessor.mayHaveValuesOfAnotherTime() || assessor.hasStaleUnlistedKeys() || in.HasReadError || in.Job.Kind() == "" {
		return &Problem{NotReadyProblem, assessment.Reason}
	}
	return nil
}
