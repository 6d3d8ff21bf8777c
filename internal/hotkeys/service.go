package hotkeys

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/preheat/preheat/internal/ratelimit"
	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/lock"
)

const (
	// continuousDutyCycle is shared by all jobs of a file.
	continuousDutyCycle = 0.04
	pollInterval        = time.Second
	errorRetryDelay     = 10 * time.Second
	// A period doubles from minPeriod, so that a new job soon has a set.
	minPeriod, maxPeriod = 4 * time.Second, 32 * time.Second
	// shutdownTimeout bounds the storing of an unfinished period.
	shutdownTimeout = time.Second
	// leaseSuffix distinguishes the learner's lease from that of the job's runs. No job's name has a slash.
	leaseSuffix = "/learn"
)

// Learner is the daemon's service that learns the hot sets, and restores them after a flush.
type Learner struct{}

// Serve implements runner.Service. It restarts the learners when the jobs file is reloaded.
func (Learner) Serve(ctx context.Context, r *runner.Runner) {
	for ctx.Err() == nil {
		config := r.GetConfig()
		configCtx, cancel := context.WithCancel(ctx)
		var learners sync.WaitGroup
		var jobCount atomic.Int64
		for _, job := range config.Jobs {
			if job.HasParamFrom(jobs.HotKeys) && job.Shape() != nil {
				jobCount.Add(1)
				learner := &jobLearner{runner: r, job: job, getDutyCycle: func() float64 { return continuousDutyCycle / float64(jobCount.Load()) }}
				learners.Go(func() { learner.preserveSets(configCtx) })
				learners.Go(func() { learner.learnWhenDue(configCtx) })
			}
		}
		for config == r.GetConfig() && ctx.Err() == nil {
			_ = retry.WaitForTick(ctx, pollInterval) // the loop tests ctx
		}
		cancel()
		learners.Wait()
	}
}

type jobLearner struct {
	runner       *runner.Runner
	job          *jobs.Job
	getDutyCycle func() float64
}

// preserveSets keeps the store's copies current, which ReadHotSet writes back after a flush.
func (l *jobLearner) preserveSets(ctx context.Context) {
	for ctx.Err() == nil {
		for _, kind := range []state.HotSetKind{state.LearnedHotSet, state.LoadedHotSet} {
			_, _ = l.runner.Store.ReadHotSet(ctx, kind, l.job.Name) // the daemon reports an outage, and a run a damaged set
		}
		_ = retry.Sleep(ctx, pollInterval/2) // the loop tests ctx
	}
}

func (l *jobLearner) learnWhenDue(ctx context.Context) {
	for ctx.Err() == nil {
		delay := pollInterval
		if err := l.learnUnderLease(ctx); err != nil && ctx.Err() == nil && !errors.As(err, new(*lock.HeldError)) {
			l.runner.Log.Warn("cannot learn hot keys; will retry", "job", l.job.Name, "error", err)
			delay = errorRetryDelay
		}
		_ = retry.Sleep(ctx, delay) // the loop tests ctx
	}
}

// isDue is true inside the job's windows, and always if none lies ahead. A job that has learned nothing does not wait for
// a window, since its first preload would have no IDs.
func (l *jobLearner) isDue(ctx context.Context) bool {
	controls, err := l.runner.Store.ReadControls(ctx)
	if _, isPaused := controls.GetPause(l.job.Name); isPaused || err != nil {
		return false
	}
	now := time.Now()
	hasWindow := false
	for _, calendar := range controls.MergeTriggers(l.job.Name, l.job.Triggers).ListCalendars() {
		window, isFound := calendar.NextWindow(now)
		if isFound && !now.Before(window.Start) {
			return true
		}
		hasWindow = hasWindow || isFound
	}
	set, err := l.runner.Store.ReadHotSet(ctx, state.LearnedHotSet, l.job.Name)
	return err == nil && (!hasWindow || len(set.IDs) == 0)
}

// learnUnderLease learns while isDue. The lease makes one replica do so.
func (l *jobLearner) learnUnderLease(ctx context.Context) (err error) {
	defer recovery.CapturePanic(&err)
	if !l.isDue(ctx) {
		return nil
	}
	lease, err := l.runner.NewLocker().Acquire(ctx, l.job.Name+leaseSuffix, l.runner.Name)
	if err != nil {
		return err
	}
	defer lease.Release()
	s, err := newSampler(ctx, l.runner, l.job, ratelimit.New(), l.getDutyCycle)
	if err != nil {
		return err
	}
	passCtx, cancel := context.WithCancel(lease.Context())
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	go func() {
		for retry.Sleep(passCtx, pollInterval) == nil && l.isDue(passCtx) {
			continue
		}
		cancel()
	}()

	for period := minPeriod; ; {
		if err := s.runPass(passCtx); passCtx.Err() != nil {
			return l.storeUnfinishedPeriod(ctx, s)
		} else if err != nil {
			return err
		}
		if s.estimator.passCount >= minPassCount && s.estimator.observedSeconds >= period.Seconds() {
			_, readKeyCount, err := s.storePeriod(ctx, math.Inf(1))
			if err != nil {
				return err
			}
			if readKeyCount > 0 {
				period = min(2*period, maxPeriod)
			}
		}
	}
}

func (l *jobLearner) storeUnfinishedPeriod(ctx context.Context, s *sampler) error {
	if s.estimator.passCount == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownTimeout)
	defer cancel()
	_, _, err := s.storePeriod(ctx, math.Inf(1))
	return err
}
