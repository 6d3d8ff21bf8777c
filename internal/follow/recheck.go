package follow

import (
	"time"

	"github.com/preheat/preheat/internal/schedule"
)

// recheckDelays are the times after a change at which its keys are updated again. The last is far beyond any request's timeout.
var recheckDelays = [...]time.Duration{time.Second, 5 * time.Second, 30 * time.Second, 2 * time.Minute, 10 * time.Minute}

const (
	// recheckChunkSize bounds how long a recheck delays a change.
	recheckChunkSize = 64
	// recheckGranularity gathers the keys of close changes into one query.
	recheckGranularity = 20 * time.Millisecond
	// maxRechecksPerStage bounds the memory. Reloads replace the remaining stages of a key that does not fit.
	maxRechecksPerStage = 50_000
)

// recheckQueue schedules further updates of changed keys. They correct a cache-aside fill that lands late:
//
//  1. The application misses the key, and reads v1.
//  2. v2 is committed, and the follower writes it.
//  3. The application writes v1.
type recheckQueue struct {
	// stages has a list, in order of dueAt, for each of recheckDelays.
	stages [len(recheckDelays)][]recheck
	// generations holds the generation of each key's latest change, which supersedes the rechecks of earlier ones.
	generations    map[tuple]uint32
	lastGeneration uint32
	// onOverflow receives the stage in which a key did not fit.
	onOverflow func(stage int)
}

type recheck struct {
	key        tuple
	generation uint32
	// dueAt is in Unix nanoseconds, which take a third of the memory of a time.Time.
	dueAt int64
}

func (q *recheckQueue) addKeys(keys tupleSet, now time.Time) {
	if len(q.generations) == 0 {
		q.generations = map[tuple]uint32{} // a map never shrinks
	}
	q.lastGeneration++
	for key := range keys {
		q.generations[key] = q.lastGeneration
		q.addRecheck(0, recheck{key: key, generation: q.lastGeneration}, now)
	}
}

func (q *recheckQueue) addRecheck(stage int, r recheck, now time.Time) {
	if stage == len(q.stages) || len(q.stages[stage]) == maxRechecksPerStage {
		if delete(q.generations, r.key); stage < len(q.stages) {
			q.onOverflow(stage)
		}
		return
	}
	interval := recheckDelays[stage]
	if stage > 0 {
		interval -= recheckDelays[stage-1]
	}
	r.dueAt = now.Add(interval + recheckGranularity).Truncate(recheckGranularity).UnixNano()
	q.stages[stage] = append(q.stages[stage], r)
}

// takeDueKeys returns up to recheckChunkSize keys that are due, and schedules their next stage.
func (q *recheckQueue) takeDueKeys(now time.Time) (keys []tuple) {
	for stage := range q.stages {
		for len(q.stages[stage]) > 0 && q.stages[stage][0].dueAt <= now.UnixNano() && len(keys) < recheckChunkSize {
			r := q.stages[stage][0]
			if q.stages[stage] = q.stages[stage][1:]; q.generations[r.key] == r.generation {
				keys = append(keys, r.key)
				q.addRecheck(stage+1, r, now)
			}
		}
	}
	return keys
}

// getNextDueTime returns zero if the queue is empty.
func (q *recheckQueue) getNextDueTime() (dueAt time.Time) {
	for _, stage := range q.stages {
		if len(stage) > 0 {
			dueAt = schedule.MinTime(dueAt, time.Unix(0, stage[0].dueAt))
		}
	}
	return dueAt
}
