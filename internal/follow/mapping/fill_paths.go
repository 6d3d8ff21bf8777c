package mapping

import (
	"context"
	"slices"

	"github.com/preheat/preheat/internal/source"
)

// addFillPaths sets FillPaths from the job's query without its outermost LIMIT.
func (a *analyzer) addFillPaths(ctx context.Context) error {
	if a.job.Shape() == nil || len(a.keyColumns) == 0 || slices.ContainsFunc(a.Paths, func(path *Path) bool { return path.Kind != Reload }) {
		return nil
	}
	job, hadLimit := source.RemoveJobLimit(a.job)
	if !hadLimit {
		return nil
	}
	query := source.NewJobQuery(job)
	root, _, err := a.db.ExplainKeyLookup(ctx, query, a.keyColumns)
	if err != nil {
		return err
	}
	unlimited := &analyzer{Mapping: Mapping{Relations: a.Relations}, db: a.db, job: job, publication: a.publication, keyColumns: a.keyColumns}
	if err := unlimited.addPlanPaths(ctx, query, root); err != nil {
		return err
	}
	for _, path := range unlimited.Paths {
		if path.applyStreamLimits(); path.Kind != Reload {
			a.FillPaths = append(a.FillPaths, path)
		}
	}
	return nil
}
