package bloomrebuild

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/preheat/preheat/internal/filter"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

const (
	// dryRunItemCount is how many items a dry run shows.
	dryRunItemCount = 5
	// timedRowCount is the number of rows that Estimate reads to measure the scan rate.
	timedRowCount = 200_000
)

// preview is a session that writes nothing.
type preview struct {
	*session
	snapshot filterSnapshot
	memory   memoryLimit
}

func openPreview(ctx context.Context, env *runner.Env) (*preview, error) {
	s, err := openSession(ctx, env)
	if err != nil {
		return nil, err
	}
	p := &preview{session: s}
	if p.snapshot, err = s.readSnapshot(ctx); err == nil {
		p.memory, err = s.readMemoryLimit(ctx, p.snapshot.parameters.GetByteCount())
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return p, nil
}

// scanFirstRows reads the first rowCount rows with no rate limit.
func (p *preview) scanFirstRows(ctx context.Context, rowCount int64, consume func(*itemBatch)) (scanCounts, error) {
	first := scanRequest{query: p.query.SelectFirst(p.itemTemplate.buildSelectList(), rowCount), unthrottledRows: rowCount}
	return p.scanItems(ctx, first, func(_ context.Context, b *itemBatch) error {
		consume(b)
		return nil
	})
}

// CheckJob validates the job against the query's columns and the server, without reading a row.
func (Kind) CheckJob(ctx context.Context, env *runner.Env) error {
	p, err := openPreview(ctx, env)
	if err != nil {
		return err
	}
	defer p.close()
	if err := cmp.Or(p.checkKeyType(ctx, p.snapshot), p.checkTransactionViews(ctx)); err != nil {
		return err
	}
	return p.memory.checkFits(p.computeParameters(0))
}

// DryRun counts the rows, and reports the filter that a run would build and its first items.
func (Kind) DryRun(ctx context.Context, env *runner.Env) (jobs.Result, error) {
	p, err := openPreview(ctx, env)
	if err != nil {
		return jobs.Result{}, err
	}
	defer p.close()
	result := jobs.Result{KeyCount: 1}
	if result.RowCount, err = p.countRows(ctx); err != nil {
		return jobs.Result{}, err
	}
	_, err = p.scanFirstRows(ctx, dryRunItemCount, func(b *itemBatch) {
		for _, item := range b.appendTo(nil) {
			result.Samples = append(result.Samples, jobs.Sample{Key: p.job.Key, Value: item})
		}
	})
	if err != nil || env.IsPartial {
		return result, err
	}
	parameters := p.computeParameters(result.RowCount)
	result.Filter = buildFilterStats(parameters, result.RowCount)
	if err := errors.Join(p.checkKeyType(ctx, p.snapshot), p.checkOwner(ctx, p.snapshot), p.checkTransactionViews(ctx),
		p.checkShrink(result.RowCount, p.snapshot)); err != nil {
		result.Warnings = []string{"a run would fail: " + err.Error()}
	}
	pruned, err := pruneOldFilters(ctx, env, true)
	if result.PrunedCount, result.DeletionSamples = pruned.PrunedCount, pruned.DeletionSamples; err != nil {
		result.Warnings = append(result.Warnings, err.Error())
	}
	return result, p.memory.checkFits(parameters)
}

// EstimateRun predicts a run's duration and peak memory, at which Redis holds both the staging filter and the live one.
func (Kind) EstimateRun(ctx context.Context, env *runner.Env) (runner.Estimate, error) {
	p, err := openPreview(ctx, env)
	if err != nil {
		return runner.Estimate{}, err
	}
	defer p.close()
	start := time.Now()
	rowCount, err := p.countRows(ctx)
	if err != nil {
		return runner.Estimate{}, err
	}
	countSeconds := time.Since(start).Seconds()

	// The time between batches excludes the query's startup time, which countSeconds includes.
	var first, last time.Time
	timed, err := p.scanFirstRows(ctx, timedRowCount, func(b *itemBatch) {
		if last = time.Now(); first.IsZero() {
			first = last
		}
		b.computeHashes(p.format)
	})
	if err != nil {
		return runner.Estimate{}, err
	}
	scan := countSeconds + last.Sub(first).Seconds()*float64(rowCount)/float64(max(timed.itemCount, 1))
	for _, rate := range []int{env.Job.Rate, env.Config.Rate} {
		if rate > 0 {
			scan = max(scan, float64(rowCount)/float64(rate))
		}
	}
	bytes := computeAllocatedBytes(p.computeParameters(rowCount).GetByteCount() + filter.HeaderBytes)
	if live := p.snapshot.parameters.GetByteCount(); live > 0 {
		bytes += computeAllocatedBytes(live + filter.HeaderBytes)
	}
	return runner.Estimate{Rows: rowCount, Keys: 1, Bytes: bytes, Seconds: 2 * scan}, nil
}
