package daemon

import (
	"context"
	"time"

	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// probeKeyLists polls, until ctx ends, the key lists of the jobs that have the values of a window. A lost list must be
// rebuilt while the query still gives that window's rows, since only the list names their keys after a cancellation.
func (s *scheduler) probeKeyLists(ctx context.Context, r *runner.Runner) {
	for retry.Sleep(ctx, probeInterval) == nil {
		var switchingJobs []*jobs.Job
		for _, job := range r.GetConfig().Jobs {
			if job.HasParamFrom(jobs.EffectiveTime) {
				switchingJobs = append(switchingJobs, job)
			}
		}
		if err := healLostKeyLists(ctx, r, switchingJobs); err != nil {
			s.log.Debug("cannot probe a key list", "error", err) // the next run detects a loss too
		}
	}
}

// healLostKeyLists deletes the proof of each job that is in a window and has no key list.
func healLostKeyLists(ctx context.Context, r *runner.Runner, switchingJobs []*jobs.Job) error {
	if len(switchingJobs) == 0 {
		return nil
	}
	controls, err := r.Store.ReadControls(ctx)
	if err != nil {
		return err
	}
	for _, job := range switchingJobs {
		_, isPaused := controls.GetPause(job.Name)
		if isPaused || controls.MergeTriggers(job.Name, job.Triggers).CountStartedWindows(time.Now()) == 0 {
			continue
		}
		// Unlike EXISTS, LLEN counts as an access, which keeps the list from being evicted as idle.
		length, err := r.Cache.LLen(ctx, r.Cache.Names.BuildJobKey(job.Name, keylist.ListName)).Result()
		if err == nil && length == 0 {
			err = r.Store.DeleteProof(ctx, job.Name, state.Target{KeyTemplate: job.GetKeyTemplate()})
		}
		if err != nil {
			return err
		}
	}
	return nil
}
