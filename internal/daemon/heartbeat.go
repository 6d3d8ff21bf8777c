package daemon

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/state"
)

// heartbeatInterval must be well under state.DaemonTTL.
const heartbeatInterval = time.Second

// heartbeat is the last state that this replica published, and the time of that write.
type heartbeat struct {
	daemon state.Daemon
	sentAt time.Time
}

// sendHeartbeat publishes, for `status` and `schedule add`, that this replica is alive,
// the newest control that it has read, and its jobs' wait reasons.
func (s *scheduler) sendHeartbeat(ctx context.Context) error {
	elapsed, newestControl := time.Since(s.lastHeartbeat.sentAt), s.controls.Newest
	isRequired := elapsed >= heartbeatInterval || !newestControl.Equal(s.lastHeartbeat.daemon.NewestControl)
	if !isRequired && elapsed < pollInterval {
		return nil
	}
	self := state.Daemon{Name: s.jobRunner.Name, Started: s.started.UTC(), NewestControl: newestControl, ReloadError: s.reloadError, Waiting: map[string]string{}}
	jobNamesByFilterKey := map[string]string{}
	for _, e := range s.entries {
		if e.job.Bloom != nil {
			self.FilterKeys = append(self.FilterKeys, e.job.Bloom.Key)
			jobNamesByFilterKey[e.job.Bloom.Key] = e.job.Name
		}
		if slices.ContainsFunc(s.controls.ListJobPreloads(e.job.Name), isActivePreload) {
			self.PreloadJobNames = append(self.PreloadJobNames, e.job.Name)
		}
		if reason := e.getWaitReason(); reason != "" {
			self.Waiting[e.job.Name] = reason
		}
	}
	if !isRequired && maps.Equal(self.Waiting, s.lastHeartbeat.daemon.Waiting) && slices.Equal(self.PreloadJobNames, s.lastHeartbeat.daemon.PreloadJobNames) {
		return nil
	}
	if err := s.jobRunner.Store.PublishFilterJobs(ctx, self.Name, jobNamesByFilterKey); err != nil {
		return err
	}
	if err := s.jobRunner.Store.WriteHeartbeat(ctx, self); err != nil {
		return err
	}
	s.lastHeartbeat = heartbeat{self, time.Now()}
	return nil
}

func isActivePreload(preload state.Control) bool { return preload.IsActive(time.Now()) }
