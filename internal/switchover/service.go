// Package switchover replaces the values of jobs that have an effective_time param, at each start and end of their windows.
//
// Every replica reads the query ahead of that moment, and keeps the difference in memory. One of them takes the job's lease
// just before the moment, which fences any run in progress, and writes the difference when Redis's clock reaches it. The
// job's record then makes an ordinary load due, which settles the rows that changed after they were read.
package switchover

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

const (
	pollInterval = 250 * time.Millisecond
	// A read-ahead starts readAheadFactor times the last load's duration before the moment, and at least minReadAheadTime.
	minReadAheadTime = 30 * time.Second
	readAheadFactor  = 5
)

// Service is the daemon's service that makes the switches.
type Service struct{}

// Serve implements runner.Service.
func (Service) Serve(ctx context.Context, r *runner.Runner) {
	p := &planner{
		runner: r, records: r.Store.NewRecordMirror(), tasksByJob: map[string]*task{},
		readPermits: semaphore.NewWeighted(int64(r.GetConfig().MaxConcurrent)),
	}
	defer p.workers.Wait()
	for ctx.Err() == nil {
		if err := p.updateTasks(ctx); err != nil {
			r.Log.Debug("cannot plan switches", "error", err) // the scheduler reports an unreachable Redis
		}
		_ = retry.WaitForTick(ctx, pollInterval) // the loop's condition checks ctx
	}
}

// planner keeps one task for each job whose next switch is near or late.
type planner struct {
	runner     *runner.Runner
	records    *state.RecordMirror
	tasksByJob map[string]*task
	workers    sync.WaitGroup
	// readPermits bounds this replica's concurrent read-aheads.
	readPermits *semaphore.Weighted

	// switchingJobs are the jobs of config that have an effective_time param.
	config        *jobs.Config
	switchingJobs map[string]*jobs.Job
}

func (p *planner) updateJobs() {
	if config := p.runner.GetConfig(); config != p.config {
		p.config, p.switchingJobs = config, map[string]*jobs.Job{}
		for _, job := range config.Jobs {
			if job.HasParamFrom(jobs.EffectiveTime) {
				p.switchingJobs[job.Name] = job
			}
		}
	}
}

// updateTasks sends no request to Redis unless a job has an effective_time param.
func (p *planner) updateTasks(ctx context.Context) error {
	p.updateJobs()
	for name, t := range p.tasksByJob {
		if job := p.switchingJobs[name]; t.isEnded.Load() || job == nil || job != t.job && job.Digest() != t.job.Digest() {
			p.removeTask(name)
		}
	}
	if len(p.switchingJobs) == 0 {
		return nil
	}
	controls, err := p.runner.Store.ReadControls(ctx)
	if err != nil {
		return err
	}
	if _, err := p.records.Sync(ctx); err != nil {
		return err
	}
	now, err := p.runner.ReadRedisTime(ctx)
	if err != nil {
		return err
	}
	for name, job := range p.switchingJobs {
		if record, err := p.records.Get(name); err == nil { // status reports a record that cannot be read
			p.updateTask(ctx, runner.StoredJobState{Job: job, Record: record, Controls: controls}, now)
		}
	}
	return nil
}

func (p *planner) removeTask(jobName string) {
	p.tasksByJob[jobName].cancel()
	delete(p.tasksByJob, jobName)
}

func (p *planner) updateTask(ctx context.Context, stored runner.StoredJobState, now time.Time) {
	job, input := stored.Job, stored.BuildScheduleInput()
	moment := input.FindPendingSwitch(now)
	if t := p.tasksByJob[job.Name]; t != nil {
		// A task continues after a load that ends after its moment, since a load does not delete every key that a switch does.
		isPreceded := !moment.IsZero() && moment.Before(t.moment)
		if !isPreceded && t.isStillDue(stored) && getEventRevision(stored, t.moment) == t.eventRevision {
			return
		}
		p.removeTask(job.Name)
	}
	if moment.IsZero() || input.IsPaused || moment.Sub(now) > computeReadAheadTime(stored.Record) {
		return
	}
	t := &task{
		runner: p.runner, readPermits: p.readPermits, job: job, log: p.runner.Log.With("job", job.Name, "moment", moment),
		moment: moment, eventRevision: getEventRevision(stored, moment), previousTime: input.EffectiveTime,
		readAheadTime: computeReadAheadTime(stored.Record),
	}
	if t.previousTime.IsZero() {
		t.previousTime = schedule.MinTime(now, moment.Add(-time.Microsecond))
	}
	ctx, t.cancel = context.WithCancel(ctx)
	p.tasksByJob[job.Name] = t
	p.workers.Go(func() {
		defer t.isEnded.Store(true)
		t.runUntilSwitched(ctx)
	})
}

// getEventRevision identifies the event whose params the job has at moment; 0 means none.
func getEventRevision(stored runner.StoredJobState, moment time.Time) int64 {
	event, _ := stored.Controls.FindEventParams(stored.Job.Name, moment)
	return event.Revision
}

func computeReadAheadTime(record state.Record) time.Duration {
	if record.LastSuccess == nil {
		return minReadAheadTime
	}
	return max(minReadAheadTime, readAheadFactor*record.LastSuccess.GetDuration())
}
