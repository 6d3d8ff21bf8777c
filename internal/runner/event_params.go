package runner

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"time"

	"github.com/preheat/preheat/jobs"
)

// DigestEventParams identifies the run's params if an open event replaced some of the job's; otherwise it returns "".
func (env *Env) DigestEventParams() string {
	if !env.HasEventParams {
		return ""
	}
	return digestParams(env.Job.Params)
}

// DigestEventParams returns Env.DigestEventParams of a run that starts at t, and the ID of the event that it is from.
func (s StoredJobState) DigestEventParams(t time.Time) (digest, eventID string) {
	event, params := s.Controls.FindEventParams(s.Job.Name, t)
	if params == nil {
		return "", ""
	}
	eventJob, err := s.Job.WithParams(params)
	if err != nil {
		return "invalid", event.ID // such a run is refused, so no load has this digest
	}
	if slices.Equal(eventJob.Params, s.Job.Params) {
		return "", ""
	}
	return digestParams(eventJob.Params), event.ID
}

// findEventParamsEnd returns schedule.Load.EventParamsEnd of the last successful load.
func (s StoredJobState) findEventParamsEnd() time.Time {
	load := s.Record.LastSuccess
	if load.EventParamsDigest == "" {
		return time.Time{}
	}
	if event, params := s.Controls.FindEventParams(s.Job.Name, load.Started); params != nil {
		return event.End
	}
	return load.Started // the event was cancelled or moved
}

// digestParams skips the computed params, whose values change with each run.
func digestParams(params []jobs.Param) string {
	hash := sha256.New()
	for _, param := range params {
		if param.From == "" {
			fmt.Fprintf(hash, "%q %d %s", param.Name, len(param.Value), param.Value)
		}
	}
	return hex.EncodeToString(hash.Sum(nil)[:8])
}
