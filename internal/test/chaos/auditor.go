package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/state"
)

const (
	auditInterval = 100 * time.Millisecond
	// A job's keys are read after each of its runs, after each fault, and otherwise every reauditInterval.
	reauditInterval = 2 * time.Second
	// maxRunAge is the maximum time since the start of the last successful run of one of frequentJobs.
	maxRunAge = 7 * time.Second
)

// auditor checks the promises continuously, so that a job's next run cannot hide an error of the previous one.
//
// It trusts only preheat's record that a run is complete. A wrong key after that is an
// immediate violation, with two exceptions that must be repaired within waitTimeout: data that
// Redis lost during or after the run, and late writes on a Cluster.
type auditor struct {
	app      *application
	redis    redis.UniversalClient
	store    *state.Store
	calendar calendar
	checks   map[string]keyCheck

	// mu is held during auditAllJobs and while data loss is injected.
	mu              sync.Mutex
	dataLossPeriods []period
	// isStockSuspect is true from a possible loss of data until the next reseed: no run can restore lost sales.
	isStockSuspect bool
	// pendingErrors holds, by job, the reason that it has not passed an audit since the last fault.
	pendingErrors map[string]error
	// lastAudits holds, by job, the term of the last audited run and the time of that audit.
	lastAudits map[string]auditRecord
	// successfulRuns holds each job's runs in the order in which they were observed.
	successfulRuns map[string][]state.Run
	auditCount     int
}

type auditRecord struct {
	term string
	at   time.Time
}

// keyCheck checks a job's keys after the successful run that began at started.
type keyCheck func(ctx context.Context, started time.Time) error

func newAuditor(app *application, c calendar) *auditor {
	client := &redisconn.Client{UniversalClient: app.redis, Names: format.DefaultPrefix}
	a := &auditor{
		app: app, redis: app.redis, store: state.New(client, client), calendar: c,
		pendingErrors: map[string]error{}, lastAudits: map[string]auditRecord{}, successfulRuns: map[string][]state.Run{},
	}
	a.checks = map[string]keyCheck{
		"items":    a.newWarmupCheck(formatItemKey, readJSON, c.evening),
		"cards":    a.newWarmupCheck(formatCardKey, readHash, c.sale),
		"shelves":  a.newWarmupCheck(formatShelfKey, readSortedSet, c.evening),
		"listings": a.newWarmupCheck(formatListingKey, readJSON, c.evening),
		"prices":   a.newRefreshCheck(hotProductCount, formatPriceKey, readNumber),
		"feed":     a.newRefreshCheck(productCount, func(int) string { return "feed" }, readList),
		"stock":    a.checkStock,
		"skus":     a.checkWholeFilter,
		"pages":    a.checkPages,
	}
	return a
}

func (a *auditor) auditContinuously(ctx context.Context) error {
	for retry.Sleep(ctx, auditInterval) == nil {
		if err := a.auditAllJobs(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (a *auditor) auditAllJobs(ctx context.Context) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.checkRecentSKUs(ctx); isViolation(err) && a.isStrict(time.Now()) {
		return err
	}
	for job := range a.checks {
		switch err := a.auditJob(ctx, job); {
		case isViolation(err):
			return fmt.Errorf("job %s, at %s: %w", job, formatTime(time.Now()), err)
		case err == nil:
			delete(a.pendingErrors, job)
		case a.pendingErrors[job] != nil || errors.Is(err, errAwaitingRepair):
			a.pendingErrors[job] = err
		}
	}
	return nil
}

func isViolation(err error) bool { return errors.As(err, new(violation)) }

func formatTime(t time.Time) string { return t.Format("15:04:05.000") }

var errAwaitingRepair = errors.New("not repaired")

// auditJob returns nil if the job passes, a violation, or another error if the audit is inconclusive.
func (a *auditor) auditJob(ctx context.Context, job string) error {
	record, err := a.store.ReadJobRecord(ctx, job)
	if err != nil {
		return err
	}
	if err := a.recordRun(record.Last); err != nil {
		return err
	}
	if !isRunComplete(record) {
		return errors.New("promise 5: its last run has not completed")
	}
	if last := a.lastAudits[job]; a.pendingErrors[job] == nil && last.term == record.Last.Term && time.Since(last.at) < reauditInterval {
		return nil
	}
	started := record.LastSuccess.Started
	checkErr := a.checks[job](ctx, started)
	if after, err := a.store.ReadJobRecord(ctx, job); err != nil || !isRunComplete(after) || after.Last.Term != record.Last.Term {
		return errors.Join(err, errors.New("a run began during the audit"))
	}
	a.auditCount++
	a.lastAudits[job] = auditRecord{record.Last.Term, time.Now()}
	switch {
	case isViolation(checkErr) && (!a.isStrict(started) || job == "stock" && a.isStockSuspect):
		return fmt.Errorf("%w: %s", errAwaitingRepair, checkErr.Error())
	case checkErr == nil && record.LateWriteCount > record.RepairedLateWriteCount && job != "pages":
		return errors.New("it has not run again after a late write")
	case checkErr == nil && slices.Contains(frequentJobs, job) && time.Since(started) > maxRunAge:
		return fmt.Errorf("its last successful run began at %s", formatTime(started))
	}
	return checkErr
}

func isRunComplete(record state.Record) bool {
	return record.LastSuccess != nil && record.Last != nil && record.Running == nil && !record.Unfinished
}

// isStrict reports whether a wrong key of a run that began at started is an immediate violation.
func (a *auditor) isStrict(started time.Time) bool {
	_, isCluster := a.redis.(*redis.ClusterClient)
	return !isCluster && !a.hasDataLoss(period{started, time.Now()})
}

func (a *auditor) hasDataLoss(during period) bool {
	return slices.ContainsFunc(a.dataLossPeriods, during.overlaps)
}

// recordRun checks promise 3 for a successful run: no other overlaps it or served its slot, unless Redis lost data in between.
func (a *auditor) recordRun(run *state.Run) error {
	if run == nil || run.Outcome != state.OK ||
		slices.ContainsFunc(a.successfulRuns[run.Job], func(seen state.Run) bool { return seen.Term == run.Term }) {
		return nil
	}
	for _, other := range a.successfulRuns[run.Job] {
		isOverlapping := period{run.Started, run.GetEndTime()}.overlaps(period{other.Started, other.GetEndTime()})
		isSameSlot := !run.At.IsZero() && run.At.Equal(other.At)
		if (isOverlapping || isSameSlot) && !a.hasDataLoss(period{other.Started, run.GetEndTime()}) {
			return newViolation("promise 3: these runs overlap or serve one slot:\n%+v\n%+v", other, *run)
		}
	}
	a.successfulRuns[run.Job] = append(a.successfulRuns[run.Job], *run)
	return nil
}

// suspendAudits blocks audits until resume, which records the time from since until then as a period of possible data loss.
func (a *auditor) suspendAudits(since time.Time) (resume func()) {
	a.mu.Lock()
	return func() {
		a.dataLossPeriods, a.isStockSuspect = append(a.dataLossPeriods, period{since, time.Now()}), true
		a.mu.Unlock()
	}
}

// requireNewAudits marks every job as pending until it passes another audit.
func (a *auditor) requireNewAudits() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for job := range a.checks {
		a.pendingErrors[job] = errors.New("not yet audited")
	}
}

// getPendingErrors joins the pendingErrors of all jobs but ignoredJobs.
func (a *auditor) getPendingErrors(ignoredJobs ...string) (err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, job := range slices.Sorted(maps.Keys(a.pendingErrors)) {
		if !slices.Contains(ignoredJobs, job) {
			err = errors.Join(err, fmt.Errorf("job %s: %w", job, a.pendingErrors[job]))
		}
	}
	return err
}

func (a *auditor) formatSummary() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	runCount := 0
	for _, completed := range a.successfulRuns {
		runCount += len(completed)
	}
	return fmt.Sprintf("%d completed runs, %d audits", runCount, a.auditCount)
}
