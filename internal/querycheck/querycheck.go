// Package querycheck checks the queries of jobs that do not run at startup, and of all jobs ahead of their
// preloads and after a migration, so that readiness reports an invalid query before a window depends on it.
package querycheck

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

const (
	pollInterval = 2 * time.Second
	// maxChecksPerPoll bounds the load on PostgreSQL, where each check opens a connection.
	maxChecksPerPoll = 20
	checkTimeout     = 5 * time.Second
	// retryInterval is how often a check that did not pass is repeated.
	retryInterval = 15 * time.Second
)

// checkOffsets are the times before a preload at which its query is checked.
var checkOffsets = []time.Duration{24 * time.Hour, time.Hour, 5 * time.Minute}

// Service is the runner.Service that checks queries. A check reads no row, so replicas do not coordinate.
type Service struct{ Kinds runner.Kinds }

// Serve implements runner.Service.
func (s Service) Serve(ctx context.Context, r *runner.Runner) {
	c := newChecker(s.Kinds, r)
	for retry.WaitForTick(ctx, pollInterval) == nil {
		_ = c.runDueChecks(ctx) // the scheduler logs an outage of Redis
	}
}

type checker struct {
	kinds        runner.Kinds
	runner       *runner.Runner
	records      *state.RecordMirror
	storedChecks state.QueryCheckMirror
	config       *jobs.Config
	entries      []*jobEntry
	// schemas is keyed by the database's name.
	schemas map[string]schemaState
}

func newChecker(kinds runner.Kinds, r *runner.Runner) *checker {
	return &checker{kinds: kinds, runner: r, records: r.Store.NewRecordMirror(), storedChecks: r.Store.NewQueryCheckMirror(), schemas: map[string]schemaState{}}
}

// checkPriority is why a probe has requested a check. A higher value is checked first.
type checkPriority int

const (
	notRequested checkPriority = iota
	// firstProbe means that the job's columns may have changed between its last check and its first probe.
	firstProbe
	afterSchemaChange
)

// jobEntry is this replica's state for one job.
type jobEntry struct {
	job        *jobs.Job
	definition string
	// last is zero until the definition has been checked.
	last state.QueryCheck
	// preloadAt is the start of the job's next preload, and checkedPreloadAt its value at the last check. Zero means none.
	preloadAt, checkedPreloadAt time.Time
	// hasLeadBegun is true from the start of a window's lead until the window ends.
	hasLeadBegun bool
	priority     checkPriority
	probe        probeState
}

// getParamsTime returns a time at which the params of the open or next window apply; zero means now.
func (e *jobEntry) getParamsTime() time.Time {
	if e.hasLeadBegun {
		return time.Time{}
	}
	return e.preloadAt
}

// updateEntries keeps the last check of each job whose definition is unchanged.
func (c *checker) updateEntries(config *jobs.Config) {
	oldEntries := make(map[string]*jobEntry, len(c.entries))
	for _, entry := range c.entries {
		oldEntries[entry.job.Name] = entry
	}
	c.config, c.entries = config, nil
	for _, job := range config.Jobs {
		if !job.HasOwnKeys() || job.Counter != nil {
			continue // a spread job has no query, and a counter job's service reports its own errors
		}
		entry, definition := oldEntries[job.Name], job.Digest()
		if entry == nil || entry.definition != definition {
			entry = &jobEntry{definition: definition}
		}
		entry.job = job
		c.entries = append(c.entries, entry)
	}
}

func (c *checker) runDueChecks(ctx context.Context) error {
	if config := c.runner.GetConfig(); config != c.config {
		c.updateEntries(config)
	}
	controls, err := c.runner.Store.ReadControls(ctx)
	if err != nil {
		return err
	}
	now := time.Now()
	var activeEntries []*jobEntry
	nearEntriesByDatabase := map[string][]*jobEntry{}
	for _, entry := range c.entries {
		if _, isPaused := controls.GetPause(entry.job.Name); isPaused {
			continue // a pause may be meant to keep preheat off a table
		}
		triggers := controls.MergeTriggers(entry.job.Name, entry.job.Triggers)
		triggers.Schedule = nil
		window, hasWindow := triggers.ListCalendars().NextWindow(now)
		entry.preloadAt, entry.hasLeadBegun = triggers.FindNextRun(now), hasWindow && !now.Before(window.From)
		if hasWindow || entry.last.Error != "" || !entry.isRunAtStartup() {
			activeEntries = append(activeEntries, entry)
		}
		if hasWindow && window.From.Sub(now) <= checkOffsets[0] {
			nearEntriesByDatabase[entry.job.Database] = append(nearEntriesByDatabase[entry.job.Database], entry)
		}
	}
	if len(activeEntries) == 0 {
		return nil
	}
	if _, err := c.records.Sync(ctx); err != nil {
		return err
	}
	if err := c.adoptStoredFailures(ctx, activeEntries, now); err != nil {
		return err
	}
	for databaseName, entries := range nearEntriesByDatabase {
		if err := c.probeDatabase(ctx, databaseName, entries); err != nil {
			return err
		}
	}
	dueEntries := slices.DeleteFunc(activeEntries, func(entry *jobEntry) bool {
		record, err := c.records.Get(entry.job.Name)
		return err != nil || !entry.isDue(record, now)
	})
	// The oldest check is first, so that failing jobs starve no other. Among new jobs, the nearest preload is.
	slices.SortStableFunc(dueEntries, func(a, b *jobEntry) int {
		return cmp.Or(cmp.Compare(b.priority, a.priority), a.last.CheckedAt.Compare(b.last.CheckedAt), cmp.Compare(a.preloadAt.Sub(now).Abs(), b.preloadAt.Sub(now).Abs()))
	})
	for _, entry := range dueEntries[:min(len(dueEntries), maxChecksPerPoll)] {
		if err := c.checkEntry(ctx, entry, controls); err != nil {
			return err
		}
	}
	return nil
}

// adoptStoredFailures makes a check due if another replica stored a failure and has not repeated the check
// within retryInterval. That replica may have stopped, and nothing else would replace its result.
func (c *checker) adoptStoredFailures(ctx context.Context, entries []*jobEntry, now time.Time) error {
	if _, err := c.storedChecks.Sync(ctx); err != nil {
		return err
	}
	for _, entry := range entries {
		stored := c.storedChecks.GetCheck(entry.job.Name)
		if entry.last.Error == "" && stored != nil && stored.HasFailed() && stored.Definition == entry.definition && now.Sub(stored.CheckedAt) >= retryInterval {
			entry.last = *stored
		}
	}
	return nil
}

func (e *jobEntry) isRunAtStartup() bool {
	return e.job.Triggers.Schedule != nil || e.job.Triggers.IsFollowed
}

func (e *jobEntry) isDue(record state.Record, now time.Time) bool {
	switch {
	case record.Running != nil:
		return false
	case e.priority != notRequested:
		return true
	case e.last.Error != "":
		return now.Sub(e.last.CheckedAt) >= retryInterval
	case !e.isRunAtStartup():
		// No run at startup tests this job's query, and none may follow a failure.
		if e.last.CheckedAt.IsZero() || record.LastFailure != nil && record.LastFailure.GetEndTime().After(e.last.CheckedAt) && now.Sub(e.last.CheckedAt) >= retryInterval {
			return true
		}
	}
	if e.preloadAt.IsZero() {
		return false
	}
	return !e.preloadAt.Equal(e.checkedPreloadAt) || slices.ContainsFunc(checkOffsets, func(offset time.Duration) bool {
		checkAt := e.preloadAt.Add(-offset)
		return e.last.CheckedAt.Before(checkAt) && !now.Before(checkAt)
	})
}
