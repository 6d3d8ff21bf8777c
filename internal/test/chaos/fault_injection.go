package main

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/retry"
)

const (
	// maxFaultDuration is about two leases. maxFaultDelay bounds the time from a run's start to the fault.
	maxFaultDuration = 2200 * time.Millisecond
	maxFaultDelay    = 300 * time.Millisecond
	// runWaitTimeout is how long a fault waits for a run of its job.
	runWaitTimeout = 6 * time.Second
)

// fault is one injection of a faultKind. The seed determines all but the last four fields.
type fault struct {
	faultKind
	// isOrdinary and affectedJobs are set for an ordinaryKind.
	isOrdinary   bool
	affectedJobs []string

	job string
	// flushesFirst flushes Redis before the fault, so that the fault interrupts a healing run.
	flushesFirst    bool
	delay, duration time.Duration
	// variant is a random number that selects the shard, the request or the rows that the fault affects.
	variant int

	// targetDaemon is the index of the daemon that leads the job, if isMidRun.
	targetDaemon int
	isMidRun     bool
	startTime    time.Time
	// followUp, if not nil, has the checks and the operator's actions that follow the first verdicts.
	followUp func() error
}

func (f *fault) String() string {
	if f.isOrdinary {
		return fmt.Sprintf("%s at %s, delay %v, duration %v, variant %d", f.name, formatTime(f.startTime), f.delay, f.duration, f.variant)
	}
	text := fmt.Sprintf("%s at %s, %v into a run of %s", f.name, formatTime(f.startTime), f.delay, f.job)
	if f.flushesFirst {
		text += " after a flush"
	}
	text += fmt.Sprintf(", daemon %c, duration %v, variant %d", 'A'+f.targetDaemon, f.duration, f.variant)
	if !f.isMidRun {
		text += ", missed the run"
	}
	return text
}

// newFaultGenerator returns an infinite sequence of faults. Each shuffled cycle contains every matching kind once.
func newFaultGenerator(o options, topology string) (next func() *fault, err error) {
	namePattern, err := regexp.Compile(o.faultPattern)
	if err != nil {
		return nil, err
	}
	var candidates []fault
	for _, k := range infrastructureKinds {
		candidates = append(candidates, fault{faultKind: k})
	}
	for _, k := range ordinaryKinds {
		candidates = append(candidates, fault{faultKind: faultKind{name: k.name, inject: k.inject}, isOrdinary: true, affectedJobs: k.affectedJobs})
	}
	candidates = slices.DeleteFunc(candidates, func(f fault) bool {
		return !namePattern.MatchString(f.name) || o.isOrdinaryOnly && !f.isOrdinary || f.topologies != nil && !slices.Contains(f.topologies, topology)
	})
	if len(candidates) == 0 {
		return nil, fmt.Errorf("select faults: -only %q matches no fault of this topology", o.faultPattern)
	}
	random, generatedCount := rand.New(rand.NewPCG(o.seed, uint64(len(topology)))), 0
	randomDuration := func(limit time.Duration) time.Duration {
		return time.Duration(random.Int64N(limit.Milliseconds())) * time.Millisecond
	}
	jobs := slices.Concat(frequentJobs, healOnlyJobs, healOnlyJobs, []string{"items", "listings", "skus"})
	return func() *fault {
		if generatedCount%len(candidates) == 0 {
			random.Shuffle(len(candidates), func(i, j int) { candidates[i], candidates[j] = candidates[j], candidates[i] })
		}
		f := candidates[generatedCount%len(candidates)]
		f.job, f.delay, f.duration, f.variant = jobs[random.IntN(len(jobs))], randomDuration(maxFaultDelay), randomDuration(maxFaultDuration), random.IntN(60)
		f.flushesFirst = !f.isOrdinary && (random.IntN(8) == 0 || slices.Contains(healOnlyJobs, f.job))
		if f.job == "pages" && !f.isOrdinary {
			f.delay = 0 // its runs are too short for a delay
		}
		if f.job == "listings" {
			f.delay *= 5 // so that a fault can follow a settled range
		}
		generatedCount++
		return &f
	}, nil
}

// injectFault waits for a run of f.job, injects f, and returns when the fault has ended.
func (s *suiteFixture) injectFault(f *fault) error {
	if f.flushesFirst {
		if err := flushRedis(s, f); err != nil {
			return err
		}
	}
	if err := s.app.writeCliff(s.ctx, s.auditor.calendar.cliff); err != nil {
		return err
	}
	if !f.isOrdinary {
		s.pollCondition(func() bool { return s.targetLeader(f) })
		if err := retry.Sleep(s.ctx, f.delay); err != nil {
			return err
		}
		f.isMidRun = s.targetLeader(f)
	}
	f.startTime = time.Now()
	s.faultPeriods = append(s.faultPeriods, period{f.startTime, f.startTime.Add(f.duration)})
	return f.inject(s, f)
}

// pollCondition reports whether condition became true within runWaitTimeout.
func (s *suiteFixture) pollCondition(condition func() bool) bool {
	for start := time.Now(); !condition(); {
		if time.Since(start) > runWaitTimeout || retry.Sleep(s.ctx, pollInterval/4) != nil {
			return false
		}
	}
	return true
}

// targetLeader sets f.targetDaemon to the daemon that is running f.job, and reports whether there is one.
func (s *suiteFixture) targetLeader(f *fault) bool {
	leader := slices.IndexFunc(s.daemons, func(d *daemon) bool { return d.isRunningJob(f.job) })
	if leader >= 0 {
		f.targetDaemon = leader
	}
	return leader >= 0
}
