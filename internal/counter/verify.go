package counter

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

// Verify implements runner.Kind. It always compares all keys. A repair is one pass, which respects after_loss.
func (Kind) Verify(ctx context.Context, env *runner.Env, options runner.VerifyOptions) (jobs.Result, error) {
	before, err := compareCounters(ctx, env)
	if err != nil || !options.Repair {
		return before, err
	}
	if _, _, err := runSinglePass(ctx, env); err != nil {
		return before, err
	}
	after, err := compareCounters(ctx, env)
	if err != nil {
		return before, err
	}
	check := before.Check
	check.Repaired = max(check.Missing+check.Wrong-after.Check.Missing-after.Check.Wrong, 0)
	check.NotReadyReason, after.Check = after.Check.NotReadyReason, check
	return after, nil
}

// comparison reads a job's log, rows and keys without stopping its writer.
type comparison struct {
	state  *logState
	status storedStatus
	// isWriterActive is true if a batch has committed during the comparison. That writer checks the markers and the versions itself.
	isWriterActive bool
	check          jobs.Check
	// hasLostKey is true if a key that was seeded is lost.
	hasLostKey bool
}

func compareCounters(ctx context.Context, env *runner.Env) (result jobs.Result, err error) {
	t, err := openJobTable(ctx, env)
	if err != nil {
		return result, err
	}
	defer t.db.Close()
	var c comparison
	if c.state, err = t.readLog(ctx); err != nil {
		return result, err
	}
	k := newKeyspace(env.Cache, env.Job)
	rows := newRowCache(t, k, c.state)
	err = rows.updateCounters(ctx)
	if err = cmp.Or(err, t.newDifferenceError(rows.differingRowCount)); err != nil {
		return result, err
	}
	counters := append(rows.counters, rows.listRetiredCounters()...)
	k.readMarkers(ctx)
	keys := listKeys(counters)
	k.readValuesInChunks(ctx, keys)
	if k.readExpiries(ctx, keys); k.firstErr != nil {
		return result, k.firstErr
	}
	err = t.checkLatestBatch(ctx, c.state)
	if c.isWriterActive = errors.Is(err, errSuperseded); err != nil && !c.isWriterActive {
		return result, err
	}
	if c.status, err = readStatus(ctx, env.Cache, env.Job); err != nil {
		return result, err
	}
	// A difference is normal only while passes keep running.
	isCurrent := c.status.Error == "" && time.Since(c.status.UpdatedAt) <= 2*env.Job.Counter.Interval+lagTolerance
	for _, counter := range counters {
		if !counter.isRetired {
			result.RowCount++
		}
		c.compareCounter(counter, isCurrent && c.status.BlockedRows[counter.name] == "")
	}
	switch {
	case c.hasLostKey && env.Job.Counter.AfterLoss == jobs.StopAfterLoss:
		c.check.NotReadyReason = "Redis has lost keys; correct the table, then run `preheat run " + env.Job.Name + " --reseed`"
	case c.status.Error != "":
		c.check.NotReadyReason = "the last write-back failed"
	case c.status.Backlog > 0 && c.check.Wrong > 0:
		c.check.NotReadyReason = human.FormatCount(c.status.Backlog, "counter") + " could not be written back"
	}
	result.Check, result.KeyCount = &c.check, c.check.Checked-c.check.Missing
	result.Warnings = append(c.status.listWarnings(env.Job, time.Now()), c.status.listNotes()...)
	return result, nil
}

// findFault returns "" for a key that is as preheat seeded it, whatever its value.
func (c *comparison) findFault(key *counterKey) jobs.Fault {
	version, recorded := key.observed.getVersion(), key.state
	isPendingMade := recorded.Pending != nil && recorded.Pending.Version == version
	isRolledBack := key.slot.marker != "" && key.slot.marker.isBefore(c.state.tokens[key.slot.index])
	switch {
	case !key.observed.exists():
		return jobs.Missing
	case key.observed.expiryMillis == -1:
		return jobs.NoTTL
	case version == 0 || !key.observed.isInteger,
		!c.isWriterActive && (isRolledBack || version != recorded.Version && !isPendingMade):
		return jobs.Different
	}
	return ""
}

func (c *comparison) compareCounter(counter *counter, isCurrent bool) {
	var sum int64
	isIntact := true
	for i := range counter.keys {
		key := &counter.keys[i]
		if counter.isRetired {
			if !isCurrent && key.observed.exists() {
				c.check.AddFault(jobs.Orphaned, key.name)
			}
			c.hasLostKey = c.hasLostKey || key.state.Loss != ""
			continue
		}
		c.check.Checked++
		if fault := c.findFault(key); fault != "" {
			c.check.AddFault(fault, key.name)
			isIntact, c.hasLostKey = false, c.hasLostKey || key.state.Version != 0 || key.state.Loss != ""
		}
		sum += key.observed.value
	}
	switch {
	case counter.isRetired || !isIntact || sum == counter.columnValue:
	case isCurrent:
		c.check.Consumed++
	default:
		c.check.AddFault(jobs.Different, counter.name)
	}
}
