// Package follow keeps the keys of followed jobs equal to their queries, from PostgreSQL's log.
//
// The log says only which keys a commit affects. Their values come from the job's query, in a snapshot that has the commit:
//
//	sharedStream -> changeQueue -> session: wait for visibility, look up keys -> keyWriter -> Redis
//	                                   \-> reloader, if the keys are unknown or too many
//
// Each job has one follower among the daemons, under a lease of its own, so that it works beside the job's runs.
package follow

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

// pollInterval is how often the jobs file, the pauses and a lease that another replica holds are checked.
const pollInterval = 500 * time.Millisecond

// Service is the runner.Service of all followed jobs.
type Service struct{ Kinds runner.Kinds }

// followerHandle controls a follower's goroutine.
type followerHandle struct {
	settings string
	stop     func()
}

// Serve runs a follower for each followed job that is not paused.
func (s Service) Serve(ctx context.Context, r *runner.Runner) {
	streams := newStreamSet(ctx)
	defer streams.closeStreams()
	handles := map[string]followerHandle{}
	var config *jobs.Config
	var settingsByJob map[*jobs.Job]string
	for ; ctx.Err() == nil; _ = retry.WaitForTick(ctx, pollInterval) {
		if current := r.GetConfig(); current != config {
			config, settingsByJob = current, describeFollowedJobs(current)
		}
		if len(settingsByJob) == 0 && len(handles) == 0 {
			continue
		}
		controls, err := r.Store.ReadControls(ctx)
		if err != nil {
			continue // the daemon reports it
		}
		expectedSettings := map[string]string{}
		for job, settings := range settingsByJob {
			if _, isPaused := controls.GetPause(job.Name); !isPaused {
				expectedSettings[job.Name] = settings
			}
		}
		for name, handle := range handles {
			if handle.settings != expectedSettings[name] {
				handle.stop()
				delete(handles, name)
			}
		}
		for job, settings := range settingsByJob {
			if expectedSettings[job.Name] != "" && handles[job.Name].stop == nil {
				f := &follower{runner: r, job: job, kind: s.Kinds.GetKind(job).(runner.FollowKind), streams: streams,
					database: config.Databases[job.Database].GetPrimary(), log: r.Log.With("job", job.Name)}
				handles[job.Name] = followerHandle{settings, startGoroutine(ctx, f.followJob)}
			}
		}
	}
	for _, handle := range handles {
		handle.stop()
	}
}

// describeFollowedJobs returns a text for each followed job that changes if its follower must restart, which costs a reload.
func describeFollowedJobs(config *jobs.Config) map[*jobs.Job]string {
	settingsByJob := map[*jobs.Job]string{}
	for _, job := range config.Jobs {
		if job.Follow != nil {
			settingsByJob[job] = fmt.Sprintln(job.Digest(), job.Follow.Action, job.Follow.Tables, config.Databases[job.Database])
		}
	}
	return settingsByJob
}

// startGoroutine runs work until ctx ends or stop is called. stop waits for work to return.
func startGoroutine(ctx context.Context, work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var goroutine sync.WaitGroup
	goroutine.Go(func() { work(ctx) })
	return func() {
		cancel()
		goroutine.Wait()
	}
}
