package daemon

import (
	"context"
	"io/fs"
	"os"
	"reflect"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/jobs"
)

// filePollInterval is how often the jobs file is checked. Polling, unlike file events, also
// detects a symlink swap in a parent directory, which is how a ConfigMap changes.
const filePollInterval = 500 * time.Millisecond

// reloadResult is the result of reading the jobs file again.
type reloadResult struct {
	cfg *jobs.Config
	err error
}

type watchedFile struct {
	path string
	// loadedInfo describes the file that was last read; nil if there was none.
	loadedInfo fs.FileInfo
}

func (f *watchedFile) readInfo() fs.FileInfo {
	info, _ := os.Stat(f.path) // loadConfig reports the error
	return info
}

func (f *watchedFile) loadConfig() (*jobs.Config, error) {
	f.loadedInfo = f.readInfo()
	return jobs.LoadConfigFor(f.path, jobs.RequireWebhook)
}

func isSameFile(a, b fs.FileInfo) bool {
	if a == nil || b == nil {
		return a == b
	}
	return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}

// watchChanges reads the file on each hangup, and after a change once two consecutive
// polls agree, so that a partially written file is not loaded.
func (f *watchedFile) watchChanges(ctx context.Context, hangups <-chan os.Signal, reloads chan<- reloadResult) {
	for currentInfo := f.loadedInfo; ; {
		select {
		case <-ctx.Done():
			return
		case <-hangups:
		case <-time.After(retry.GetTickDelay(time.Now(), filePollInterval)):
			previousInfo := currentInfo
			if currentInfo = f.readInfo(); isSameFile(currentInfo, f.loadedInfo) || !isSameFile(currentInfo, previousInfo) {
				continue
			}
		}
		cfg, err := f.loadConfig()
		select {
		case reloads <- reloadResult{cfg, err}:
		case <-ctx.Done():
		}
	}
}

func (s *scheduler) applyReload(ctx context.Context, next reloadResult) {
	if next.err == nil {
		next.err = s.reconfigureRunner(ctx, next.cfg)
	}
	s.metrics.SetReloadOK(next.err == nil)
	s.lastHeartbeat.sentAt = time.Time{} // forces a heartbeat at the next full pass
	if next.err != nil {
		s.reloadError = next.err.Error()
		s.log.Error("reload failed; the old jobs keep running", "error", next.err)
		return
	}
	s.reloadError = ""
	s.replaceJobs(next.cfg)
	s.log.Info("reloaded", "file", next.cfg.Path, "jobs", len(next.cfg.Jobs))
}

// reconfigureRunner applies cfg to new runs. Changed Redis settings need new
// connections, so all runs are then stopped and become due again.
func (s *scheduler) reconfigureRunner(ctx context.Context, cfg *jobs.Config) error {
	old := s.jobRunner
	if oldConfig := old.GetConfig(); oldConfig.Prefix == cfg.Prefix && reflect.DeepEqual(oldConfig.Redis, cfg.Redis) && reflect.DeepEqual(oldConfig.State, cfg.State) {
		old.Reconfigure(cfg)
		return nil
	}
	r, err := runner.Open(cfg, s.log)
	if err != nil {
		return err
	}
	s.detachRunner(ctx, newStopError("the Redis settings changed"))
	r.Store.InheritControls(old.Store)
	s.attachRunner(ctx, r)
	_ = old.Close() // nothing uses it any more
	return nil
}

// replaceJobs replaces the entries with the jobs of cfg. It stops the run of a job that was removed or whose definition changed.
func (s *scheduler) replaceJobs(cfg *jobs.Config) {
	old := s.byName
	s.entries, s.byName = nil, map[string]*jobEntry{}
	for _, job := range cfg.Jobs {
		e, definition := old[job.Name], job.Digest()
		delete(old, job.Name)
		switch {
		case e == nil:
			e = &jobEntry{}
		case e.job.Kind() != job.Kind():
			s.metrics.RemoveJob(job.Name)
		}
		if e.Definition != definition {
			e.LocalState = schedule.LocalState{Definition: definition, DefinitionReadAt: time.Now(), HasUnrecordedLateWrite: e.HasUnrecordedLateWrite}
			e.filter = runner.FilterHealth{}
			if e.job != nil && e.job.GetKeyTemplate() != job.GetKeyTemplate() {
				e.IsKeyEdited, e.lastCheckpoint = true, schedule.Checkpoint{} // that checkpoint is another target's
			}
			s.stopRun(job.Name, "the job's definition changed")
		}
		e.job, e.isStale, e.ReloadedAt = job, true, time.Now()
		s.entries, s.byName[job.Name] = append(s.entries, e), e
		s.metrics.AddJob(job.Name, job.Kind())
	}
	for name := range old {
		s.stopRun(name, "the job was removed from the file")
		s.metrics.RemoveJob(name)
	}
}

func (s *scheduler) stopRun(job, reason string) {
	if a := s.activeAttempts[job]; a != nil {
		a.stop(newStopError(reason))
	}
}
