package readiness

import (
	"fmt"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// OrphanedPreload is a one-off preload of a job that was renamed or removed.
type OrphanedPreload struct {
	ID  string `json:"id"`
	Job string `json:"job"`
	schedule.Window
}

// ListOrphanedPreloads returns the preloads that end after now, are not cancelled, and name no job of config.
func ListOrphanedPreloads(config *jobs.Config, controls state.Controls, now time.Time) (orphans []OrphanedPreload) {
	hasJob := make(map[string]bool, len(config.Jobs))
	for _, job := range config.Jobs {
		hasJob[job.Name] = true
	}
	for _, preload := range controls.ListPreloads() {
		if preload.IsActive(now) && !hasJob[preload.Job] {
			orphans = append(orphans, OrphanedPreload{preload.ID, preload.Job, preload.Window})
		}
	}
	return orphans
}

// DeleteServedPreloads removes the preloads that one of daemons runs from another jobs file.
func DeleteServedPreloads(orphans []OrphanedPreload, daemons []state.Daemon) []OrphanedPreload {
	isServed := map[string]bool{}
	for _, daemon := range daemons {
		for _, jobName := range daemon.PreloadJobNames {
			isServed[jobName] = true
		}
	}
	return slices.DeleteFunc(orphans, func(orphan OrphanedPreload) bool { return isServed[orphan.Job] })
}

// FormatWarning returns the problem and its fix.
func (p OrphanedPreload) FormatWarning(location *time.Location) string {
	return fmt.Sprintf("preload %s for the window from %s has no job: %q is not in the jobs file, so nothing will be loaded; "+
		"add the preload under the job's new name, and run `preheat schedule cancel %s`", p.ID, human.FormatTime(p.Start, location), p.Job, p.ID)
}
