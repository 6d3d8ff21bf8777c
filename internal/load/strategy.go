package load

import (
	"context"
	"fmt"

	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

const (
	// A range has stepsPerRange steps of the rate limiter: about a second of a limited run, and 25,000 rows of another.
	stepsPerRange   = 25
	minRowsPerRange = 250
	// minVersionedRows is the size from which comparing versions saves more than planning for it costs.
	minVersionedRows = 2000
)

// readStrategy is how a job's query is read. The zero value reads it whole.
type readStrategy struct {
	// expectedRowCount is an estimate; 0 means unknown.
	expectedRowCount int64
	// firstRange is nil unless the query is read in ranges. obstacle says why it cannot be.
	firstRange *source.Range
	obstacle   string
	// boundsQuery gives the bounds of the ranges.
	boundsQuery source.Query
	// versioned is nil unless PostgreSQL computes a version for each row.
	versioned *source.VersionedQuery
}

func (l *Loader) getRowsPerRange() int {
	return max(stepsPerRange*l.RateLimiter.GetStepSize(), minRowsPerRange)
}

// chooseStrategy asks the planner whether the query can be narrowed, unless the job is known to be small.
func (l *Loader) chooseStrategy(ctx context.Context) error {
	s, rowsPerRange := &l.strategy, l.getRowsPerRange()
	if !l.IsPartial && !l.DefinitionChanged {
		s.expectedRowCount = l.LastRowCount
	}
	if l.Job.HasParamFrom(jobs.HotKeys) {
		s.obstacle = "the hottest keys are written first"
		return nil
	}
	isSmall := func() bool { return s.expectedRowCount < int64(min(2*rowsPerRange, minVersionedRows)) }
	if s.expectedRowCount > 0 && isSmall() {
		return nil
	}
	return source.Retry(ctx, l.Log, func() error {
		plan, err := l.DB.ExplainQuery(ctx, source.NewJobQuery(l.Job))
		if s.expectedRowCount == 0 {
			s.expectedRowCount = plan.GetRowCount()
		}
		if err != nil || isSmall() {
			return err
		}
		if l.encoder.IsGrouped() {
			s.obstacle = "a collection is built from one snapshot"
			return nil
		}
		return l.planRanges(ctx, plan, rowsPerRange)
	})
}

func (l *Loader) planRanges(ctx context.Context, plan source.Plan, rowsPerRange int) error {
	s := &l.strategy
	var keyColumns source.Columns
	for _, name := range l.shape.Key.Columns {
		column, _ := l.columns.Find(name) // the encoder has checked it
		keyColumns = append(keyColumns, column)
	}
	// The test is the same for a small job, whose rows that changed are then cheap to look up.
	narrowing, err := l.DB.FindNarrowing(ctx, plan, l.columns, keyColumns, s.expectedRowCount, min(rowsPerRange, int(s.expectedRowCount/2)))
	if err != nil {
		return err
	}
	versioned, err := l.DB.AddVersions(ctx, plan)
	if s.obstacle = narrowing.Obstacle; s.obstacle == "" || versioned.HasTupleVersion {
		s.versioned = &versioned
	}
	if s.obstacle == "" && s.expectedRowCount >= int64(2*rowsPerRange) {
		s.firstRange, s.boundsQuery = &narrowing.First, narrowing.BoundsQuery
	}
	return err
}

// DescribeStrategy says how a run reads the query. It follows SimulateRun.
func (l *Loader) DescribeStrategy() string {
	switch s := l.strategy; {
	case s.firstRange != nil:
		return fmt.Sprintf("in ranges of %q, each in a short transaction", s.firstRange.Column.Name)
	case s.obstacle != "":
		return "whole, through the spool: " + s.obstacle
	}
	return "whole, since it returns few rows"
}
