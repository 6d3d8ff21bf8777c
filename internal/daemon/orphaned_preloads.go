package daemon

import (
	"context"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// orphanConfirmationDelay lets a daemon with another jobs file read a new preload, and publish it in its heartbeat.
const orphanConfirmationDelay = 3 * heartbeatInterval

// orphanedPreloadLog logs each preload that no daemon has a job for, once. The zero value is usable.
type orphanedPreloadLog struct {
	config           *jobs.Config
	controlsRevision int
	// candidates are the preloads whose job is not in config.
	candidates []readiness.OrphanedPreload
	nextReadAt time.Time
	orphans    map[orphanKey]orphanState
}

type orphanKey struct{ preloadID, jobName string }

type orphanState struct {
	since    time.Time
	isLogged bool
}

// logNewOrphans reads the heartbeats only while there are candidates, and at most once in heartbeatInterval.
func (l *orphanedPreloadLog) logNewOrphans(ctx context.Context, r *runner.Runner, controls state.Controls) {
	now := time.Now()
	if config := r.GetConfig(); config != l.config || controls.Revision != l.controlsRevision {
		l.config, l.controlsRevision, l.candidates = config, controls.Revision, readiness.ListOrphanedPreloads(config, controls, now)
	}
	if now.Before(l.nextReadAt) {
		return
	}
	l.candidates = slices.DeleteFunc(l.candidates, func(preload readiness.OrphanedPreload) bool { return !preload.End.After(now) })
	if len(l.candidates) == 0 {
		l.orphans = nil
		return
	}
	l.nextReadAt = now.Add(heartbeatInterval)
	daemons, err := r.Store.ListDaemons(ctx)
	if err != nil {
		return // the scheduler logs an outage of Redis
	}
	orphans := map[orphanKey]orphanState{}
	for _, preload := range readiness.DeleteServedPreloads(slices.Clone(l.candidates), daemons) {
		key := orphanKey{preload.ID, preload.Job}
		orphan, found := l.orphans[key]
		if !found {
			orphan.since = now
		}
		if !orphan.isLogged && now.Sub(orphan.since) >= orphanConfirmationDelay {
			orphan.isLogged = true
			r.Log.Warn("a preload has no job", "job", preload.Job, "detail", preload.FormatWarning(l.config.Location))
		}
		orphans[key] = orphan
	}
	l.orphans = orphans
}
