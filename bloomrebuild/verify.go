package bloomrebuild

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/filter"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

const (
	// maxRecheckCount bounds the absent IDs that are checked again. A race cannot explain more than that.
	maxRecheckCount = 100_000
	// maxCommitToAddDelay is how long after its commit an application may take to add an ID.
	maxCommitToAddDelay = 250 * time.Millisecond
)

// Verify checks the query's IDs against the live filter. A repair adds those that are absent, or rebuilds a filter that is
// missing, belongs to another job or was not built by preheat.
func (Kind) Verify(ctx context.Context, env *runner.Env, options runner.VerifyOptions) (jobs.Result, error) {
	s, err := openSession(ctx, env)
	if err != nil {
		return jobs.Result{}, err
	}
	defer s.close()
	s.readsTTL = true
	snapshot, err := s.readSnapshot(ctx)
	if err != nil {
		return jobs.Result{}, err
	}
	health := snapshot.getHealth()
	result := jobs.Result{Filter: health.Filter}
	if warning := cmp.Or(health.RebuildReason, health.DeferredCatchUp); warning != "" {
		result.Warnings = []string{warning}
	}
	if snapshot.isBuiltByPreheat {
		result.KeyCount = 1
	}
	if snapshot.isBuiltByPreheat && (options.Sample == 0 || options.Repair) {
		if err := s.downloadBitmap(ctx, snapshot.parameters); err != nil {
			return result, err
		}
	}
	check, err := s.findAbsentItems(ctx, options.Sample, snapshot.isBuiltByPreheat)
	if err != nil {
		return result, err
	}
	result.Check, result.RowCount = check, check.Checked
	shrinkReason, err := s.checkRowCount(ctx, check.Checked, options.Sample, snapshot)
	if err != nil {
		return result, err
	}
	check.NotReadyReason = cmp.Or(shrinkReason, snapshot.describeDefect())
	// The shrink guard would stop the rebuild of a missing filter.
	isRepairable := snapshot.isBuiltByPreheat && snapshot.otherOwner == "" || shrinkReason == ""
	if !options.Repair || !isRepairable || (snapshot.describeDefect() == "" && check.Wrong == 0 && !snapshot.IsCatchUpDue) {
		return result, nil
	}
	repaired, err := s.repairFilter(ctx, snapshot)
	if err == nil {
		check.Repaired, check.NotReadyReason = check.Wrong, shrinkReason
		result.Filter, result.KeyCount, result.WrittenCount, result.Warnings = repaired.Filter, 1, 1, repaired.Warnings
	}
	return result, err
}

// checkRowCount returns why the shrink guard would stop a rebuild, or "" if it would not.
func (s *session) checkRowCount(ctx context.Context, checkedCount int64, sampleSize int, snapshot filterSnapshot) (reason string, err error) {
	rowCount := checkedCount
	if sampleSize > 0 {
		if rowCount, err = s.countRows(ctx); err != nil {
			return "", err
		}
	}
	// An empty filter was built with --force, and matches an empty result.
	isForcedEmpty := snapshot.isBuiltByPreheat && snapshot.BuildID != "" && snapshot.RowCount == 0
	if err := s.checkShrink(rowCount, snapshot); err != nil && !isForcedEmpty {
		reason = err.Error()
	}
	return reason, nil
}

// findAbsentItems counts the IDs that the filter reports as absent. Unless isBuiltByPreheat, every ID counts.
func (s *session) findAbsentItems(ctx context.Context, sampleSize int, isBuiltByPreheat bool) (*jobs.Check, error) {
	request := s.buildFullScan()
	if sampleSize > 0 {
		request = scanRequest{query: s.query.SelectSample(s.itemTemplate.buildSelectList(), sampleSize)}
	}
	var check jobs.Check
	var candidates map[string]bool
	recordAbsent := func(ctx context.Context, items []string) (err error) {
		if isBuiltByPreheat {
			items, err = s.filterAbsentItems(ctx, items)
		}
		for _, item := range items {
			if isBuiltByPreheat && len(candidates) < maxRecheckCount {
				candidates[item] = true
			} else {
				check.AddFault(jobs.NotInFilter, item)
			}
		}
		return err
	}
	err := s.retry(ctx, func() error {
		s.env.RateLimiter.BeginPhase("verifying", s.env.LastRowCount)
		check, candidates = jobs.Check{}, map[string]bool{}
		counts, err := s.scanUnsentItems(ctx, request, nil, recordAbsent)
		check.Checked = counts.itemCount
		return err
	})
	if err != nil || len(candidates) == 0 {
		return &check, err
	}
	confirmed, err := s.recheckAbsentItems(ctx, candidates)
	for _, item := range confirmed {
		check.AddFault(jobs.NotInFilter, item)
	}
	return &check, err
}

// recheckAbsentItems returns the candidates that the query still returns, and that are still absent after the application or
// a top-up has had time to add them.
func (s *session) recheckAbsentItems(ctx context.Context, candidates map[string]bool) ([]string, error) {
	addDeadline := time.Now().Add(maxCommitToAddDelay + min(s.job.TopUp, time.Minute))
	remainingItems := map[string]bool{}
	err := s.retry(ctx, func() error {
		s.env.RateLimiter.BeginPhase("checking again", s.env.LastRowCount)
		_, err := s.scanItems(ctx, s.buildFullScan(), func(_ context.Context, b *itemBatch) error {
			for i := range b.len() {
				if candidates[string(b.getItem(i))] {
					remainingItems[string(b.getItem(i))] = true
				}
			}
			return nil
		})
		return err
	})
	absent := slices.Sorted(maps.Keys(remainingItems))
	for err == nil {
		isPastDeadline := time.Now().After(addDeadline)
		if absent, err = s.filterAbsentItems(ctx, absent); isPastDeadline || len(absent) == 0 || err != nil {
			break
		}
		err = retry.Sleep(ctx, min(maxCommitToAddDelay, time.Until(addDeadline)))
	}
	return absent, err
}

func (s *session) filterAbsentItems(ctx context.Context, items []string) (absent []string, err error) {
	for part := range slices.Chunk(items, s.itemsPerPipeline) {
		answers, err := s.checkItems(ctx, s.live, part)
		if err != nil {
			return nil, err
		}
		for i, answer := range answers {
			if answer != filter.Present {
				absent = append(absent, part[i])
			}
		}
	}
	return absent, nil
}

// repairFilter reads all rows, since IDs that are missing from a sample imply others outside it.
func (s *session) repairFilter(ctx context.Context, snapshot filterSnapshot) (result jobs.Result, err error) {
	if err := s.removeTTL(ctx, snapshot); err != nil {
		return result, err
	}
	switch {
	case !snapshot.isBuiltByPreheat || snapshot.BuildID == "" || snapshot.otherOwner != "":
		s.freeImage()
		return s.rebuildFilter(ctx, time.Now())
	case snapshot.isCatchUpDeferred():
		var pending transactions
		if pending, err = s.filterOpenTransactions(ctx, parseTransactionIDs(snapshot.PendingIDs)); err == nil {
			err = s.finishCatchUp(ctx, snapshot.BuildID, snapshot.RowCount, pending)
		}
	case snapshot.IsCatchUpDue:
		err = s.repeatCatchUp(ctx, snapshot.BuildID)
	default:
		s.env.RateLimiter.BeginPhase("repairing", snapshot.RowCount)
		_, err = s.addAllRows(ctx)
	}
	if err == nil {
		err = s.fillResult(ctx, &result)
	}
	return result, err
}
