package mapping

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// Mapping is how the tables that a job reads map to its keys.
type Mapping struct {
	// Paths are ordered by table.
	Paths []*Path
	// FillPaths find the keys that the application may have filled for rows outside the query's LIMIT. If there
	// are any, all of Paths are Reload.
	FillPaths []*Path
	// Relations holds every table and view that the job depends on, by OID.
	Relations map[uint32]*source.Table
	// FunctionNames are the users' functions that the query calls.
	FunctionNames []string
	// ReadsClock is true if the result can change with no commit, as it does with now().
	ReadsClock bool
}

type analyzer struct {
	Mapping
	db          *source.DB
	job         *jobs.Job
	publication string
	keyColumns  []source.KeyColumn
}

// AnalyzeQuery returns the mapping of a followed job. keyColumns are the columns of its query that identify a key; with
// none, every change reloads the job. It reads no rows, unless the query calls a function with dynamic SQL.
func AnalyzeQuery(ctx context.Context, db *source.DB, job *jobs.Job, keyColumns source.Columns, publication string) (_ *Mapping, err error) {
	a := &analyzer{Mapping: Mapping{Relations: map[uint32]*source.Table{}}, db: db, job: job, publication: publication}
	query := source.NewJobQuery(job)
	if a.keyColumns, err = db.ReadKeyColumns(ctx, query, keyColumns); err != nil {
		return nil, err
	}
	root, planText, err := db.ExplainKeyLookup(ctx, query, a.keyColumns)
	if err != nil {
		return nil, err
	}
	if err := a.addPlanPaths(ctx, query, root); err != nil {
		return nil, err
	}
	if err := a.addInlinedFunctions(ctx, query); err != nil {
		return nil, err
	}
	if err := a.addFunctionPaths(ctx, query, planText); err != nil {
		return nil, err
	}
	for _, override := range job.Follow.Tables {
		if err := a.applyOverride(ctx, override); err != nil {
			return nil, fmt.Errorf("follow.tables: %s: %w", override.Name, err)
		}
	}
	for _, path := range a.Paths {
		if table := path.Table; table.Kind != "r" || !table.IsPermanent {
			return nil, fmt.Errorf("the query reads %s, and PostgreSQL's log has no changes of a materialized view, a foreign table "+
				"or an unlogged table; use a schedule instead of follow", table.QualifiedName)
		}
		path.applyStreamLimits()
	}
	if err := a.addFillPaths(ctx); err != nil {
		return nil, err
	}
	slices.SortStableFunc(a.Paths, func(a, b *Path) int {
		return cmp.Or(cmp.Compare(a.Table.QualifiedName, b.Table.QualifiedName), cmp.Compare(a.Kind, b.Kind))
	})
	return &a.Mapping, nil
}

// readLeaves records the relations with their partitions, and returns those that hold rows.
func (a *analyzer) readLeaves(ctx context.Context, relationOIDs []uint32) ([]*source.Table, error) {
	tables, err := a.readTables(ctx, relationOIDs)
	return slices.DeleteFunc(tables, func(table *source.Table) bool { return table.Kind == "v" || table.Kind == "p" }), err
}

func (a *analyzer) readTables(ctx context.Context, relationOIDs []uint32) ([]*source.Table, error) {
	tables, err := a.db.ReadTables(ctx, relationOIDs, a.publication)
	for i, table := range tables {
		tables[i] = cmp.Or(a.Relations[table.OID], table)
		a.Relations[table.OID] = tables[i]
	}
	return tables, err
}

func (a *analyzer) addPlanPaths(ctx context.Context, query source.Query, root *node) error {
	relationOIDs, err := a.db.ListLockedRelations(ctx, query, 0)
	if err != nil {
		return err
	}
	tables, err := a.readTables(ctx, relationOIDs)
	if err != nil {
		return err
	}
	plan, err := findScans(root, tables)
	if err != nil {
		return err
	}
	plan.connectScans(a.keyColumns)
	hasAmbiguousKey := plan.hasKeyOfSeveralScales(a.keyColumns)
	for _, s := range plan.scans {
		for _, leaf := range s.leaves {
			path := s.buildPath(leaf, len(a.keyColumns))
			if hasAmbiguousKey {
				path = newReloadPath(leaf, "the key is in numeric columns whose equal values can differ in text, as 1.0 and 1.00 do",
					"declare the same scale for those columns")
			}
			// A filter never loses an ID, and the removal of a row from a plain scan adds none.
			path.IgnoresOldRows = a.job.Bloom != nil && len(s.nodes) == 1 && len(plan.scans) == 1
			a.addPath(path)
		}
	}
	return nil
}

const functionReason = "a function that the query calls names it"

// addInlinedFunctions follows addPlanPaths. A table that planning has locked, a function names and the plan does not
// scan may have been read for a constant of the plan.
func (a *analyzer) addInlinedFunctions(ctx context.Context, query source.Query) error {
	reads, err := findSourceReads(ctx, a.db, query)
	if a.ReadsClock = reads.readsClock; err != nil || len(reads.functionNames) == 0 {
		return err
	}
	a.FunctionNames = reads.functionNames
	leaves, err := a.readLeaves(ctx, slices.DeleteFunc(reads.relationOIDs, func(oid uint32) bool { return a.Relations[oid] == nil }))
	for _, leaf := range leaves {
		if !slices.ContainsFunc(a.Paths, func(path *Path) bool { return path.Table == leaf }) {
			a.addPath(newReloadPath(leaf, functionReason, overrideAdvice))
		}
	}
	return err
}

func (a *analyzer) addFunctionPaths(ctx context.Context, query source.Query, planText string) error {
	reads, err := findFunctionReads(ctx, a.db, query, planText)
	if err != nil || len(reads.functionNames) == 0 {
		return err
	}
	a.FunctionNames = append(a.FunctionNames, reads.functionNames...)
	leaves, err := a.readLeaves(ctx, reads.relationOIDs)
	reason := functionReason
	if reads.opaqueFunction != "" {
		reason = fmt.Sprintf("the function %s may read any table", reads.opaqueFunction)
		for _, path := range a.Paths {
			leaves = append(leaves, path.Table)
		}
	}
	for _, leaf := range leaves {
		a.addPath(newReloadPath(leaf, reason, overrideAdvice))
	}
	return err
}

// addPath keeps one of equal paths. A Reload path replaces the others of its table.
func (a *analyzer) addPath(path *Path) {
	if slices.ContainsFunc(a.Paths, func(other *Path) bool {
		return other.isEqual(path) || other.Table == path.Table && other.Kind == Reload
	}) {
		return
	}
	a.Paths = append(slices.DeleteFunc(a.Paths, func(other *Path) bool { return other.Table == path.Table && path.Kind == Reload }), path)
}
