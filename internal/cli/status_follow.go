package cli

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/state"
)

// listFollowNotes describes a job's follower. status is nil for a job that is not followed.
func listFollowNotes(status *state.FollowStatus) (notes []string) {
	if status == nil || status.Leader == "" {
		return nil
	}
	var reloads []string
	for _, reason := range slices.Sorted(maps.Keys(status.ReloadCounts)) {
		reloads = append(reloads, fmt.Sprintf("%s %d", reason, status.ReloadCounts[reason]))
	}
	summary := fmt.Sprintf("follow: %s on %s, lag %s, %s, %s updated", status.State, status.Leader, human.FormatDuration(convertSeconds(status.LagSeconds)),
		human.FormatCount(status.ChangeCount, "change"), human.FormatCount(status.KeyCount, "key"))
	if len(reloads) > 0 {
		summary += "; reloads: " + strings.Join(reloads, ", ")
	}
	notes = append(notes, summary)
	if status.UncheckedKeyCount > 0 {
		notes = append(notes, fmt.Sprintf("%s may be stale, such as %.200q", human.FormatCount(status.UncheckedKeyCount, "key"), status.UncheckedKeys),
			"delete them with `preheat invalidate KEY...`, or name another application's keys in follow.ignore_keys")
	}
	for line := range strings.Lines(status.Error) {
		notes = append(notes, strings.TrimSpace(line))
	}
	return notes
}
