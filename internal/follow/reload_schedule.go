package follow

import (
	"time"

	"github.com/preheat/preheat/internal/schedule"
)

const (
	// recheckCostFactor is the least ratio of a recheck's delay to its duration, which bounds its share of the time.
	recheckCostFactor = 30
	// clockReloadInterval is the time between the reloads of a query that reads the clock and has no schedule.
	clockReloadInterval = time.Minute
)

// reloadSchedule holds the reloads that no commit triggers. They are the recheckQueue of changes whose keys are not known.
type reloadSchedule struct {
	// stages has an entry for each of recheckDelays.
	stages [len(recheckDelays)]struct {
		// dueAt serves the first change, and finalDueAt the latest. Later changes never postpone dueAt.
		dueAt, finalDueAt time.Time
	}
	clockDueAt time.Time
}

// addRechecks schedules the stages from firstStage on, and returns when the last is due. It omits the early ones of a job that loads slowly.
func (s *reloadSchedule) addRechecks(firstStage int, loadDuration time.Duration, now time.Time) (lastDueAt time.Time) {
	var minDelay time.Duration
	if loadDuration > maxBriefLoad {
		minDelay = recheckCostFactor * loadDuration
	}
	for i := firstStage; i < len(s.stages); i++ {
		if stage := &s.stages[i]; recheckDelays[i] >= minDelay || i == len(s.stages)-1 {
			stage.finalDueAt = now.Add(max(recheckDelays[i], minDelay))
			stage.dueAt = schedule.MinTime(stage.dueAt, stage.finalDueAt)
		}
	}
	return s.stages[len(s.stages)-1].finalDueAt
}

func (s *reloadSchedule) addClockReload(loadDuration time.Duration, now time.Time) {
	s.clockDueAt = schedule.MinTime(s.clockDueAt, now.Add(max(clockReloadInterval, recheckCostFactor*loadDuration)))
}

// takeDueReloads reports whether a reload is due. The caller must start one.
func (s *reloadSchedule) takeDueReloads(now time.Time) (isDue bool) {
	hasPassed := func(t time.Time) bool { return !t.IsZero() && !t.After(now) }
	for i := range s.stages {
		if stage := &s.stages[i]; hasPassed(stage.dueAt) {
			if isDue, stage.dueAt = true, stage.finalDueAt; hasPassed(stage.dueAt) {
				stage.dueAt = time.Time{}
			}
		}
	}
	if hasPassed(s.clockDueAt) {
		isDue, s.clockDueAt = true, time.Time{}
	}
	return isDue
}

// getNextDueTime returns zero if no reload is scheduled.
func (s *reloadSchedule) getNextDueTime() time.Time {
	dueAt := s.clockDueAt
	for _, stage := range s.stages {
		dueAt = schedule.MinTime(dueAt, stage.dueAt)
	}
	return dueAt
}
