package follow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/preheat/preheat/internal/follow/mapping"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/internal/source/replication"
	"github.com/preheat/preheat/jobs"
)

// ErrNotSetUp is wrapped by the error for a prerequisite that the database is missing.
var ErrNotSetUp = errors.New("follow")

const setupAdvice = "run the SQL that `preheat setup` prints"

// AnalyzeJob returns how the tables of a followed job map to its keys.
func AnalyzeJob(ctx context.Context, db *source.DB, job *jobs.Job, publication string) (*mapping.Mapping, error) {
	keyColumns, err := findKeyColumns(ctx, db, job)
	if err != nil {
		return nil, err
	}
	return mapping.AnalyzeQuery(ctx, db, job, keyColumns, publication)
}

// ReadPaths returns the paths of a followed job whose params are bound.
func ReadPaths(ctx context.Context, settings jobs.Postgres, job *jobs.Job) ([]*mapping.Path, error) {
	db := source.Open(settings.GetPrimary())
	defer db.Close()
	jobMapping, err := AnalyzeJob(ctx, db, job, settings.GetPublication())
	if err != nil {
		return nil, err
	}
	return jobMapping.Paths, nil
}

// CheckJob returns an error that names each missing prerequisite of a followed job, with its fix.
func CheckJob(ctx context.Context, settings jobs.Postgres, job *jobs.Job) error {
	db := source.Open(settings.GetPrimary())
	defer db.Close()
	jobMapping, err := AnalyzeJob(ctx, db, job, settings.GetPublication())
	if err != nil {
		return err
	}
	setup, err := db.ReadReplicationSetup(ctx, settings.GetPublication())
	if err != nil {
		return err
	}
	problems := listPublicationProblems(setup, jobMapping, settings.GetPublication())
	if setup.WALLevel != "logical" {
		problems = append(problems, "wal_level is "+setup.WALLevel+"; run ALTER SYSTEM SET wal_level = logical, and restart the server")
	}
	if !setup.HasFreeSlot {
		problems = append(problems, "no replication slot is free; raise max_replication_slots, and restart the server")
	}
	config, err := settings.LoadReplicationConfig()
	if err == nil {
		err = replication.CheckConnection(ctx, config)
	}
	if err != nil && (setup.WALLevel == "logical" || !strings.Contains(err.Error(), "wal_level")) {
		problems = append(problems, err.Error())
	}
	return joinProblems(problems)
}

func checkPublication(ctx context.Context, db *source.DB, jobMapping *mapping.Mapping, publication string) error {
	setup, err := db.ReadReplicationSetup(ctx, publication)
	if err != nil {
		return err
	}
	return joinProblems(listPublicationProblems(setup, jobMapping, publication))
}

func joinProblems(problems []string) error {
	var errs []error
	for _, problem := range problems {
		errs = append(errs, fmt.Errorf("%w: %s", ErrNotSetUp, problem))
	}
	return errors.Join(errs...)
}

func listPublicationProblems(setup source.ReplicationSetup, jobMapping *mapping.Mapping, publication string) (problems []string) {
	switch {
	case !setup.HasPublication:
		return []string{fmt.Sprintf("publication %q does not exist; %s", publication, setupAdvice)}
	case !setup.IsPublicationComplete:
		return []string{fmt.Sprintf("publication %q omits some changes; run %s", publication, source.FormatPublicationFix(publication))}
	}
	for _, table := range listTables(jobMapping.Paths) {
		switch {
		case !table.IsPublished:
			problems = append(problems, fmt.Sprintf("table %s is not in publication %q; %s", table.QualifiedName, publication, setupAdvice))
		case table.IsFiltered:
			problems = append(problems, fmt.Sprintf("publication %q has a row filter or a column list for table %s; drop the table from it, and %s",
				publication, table.QualifiedName, setupAdvice))
		case !table.HasIdentity:
			problems = append(problems, fmt.Sprintf("table %s has no replica identity, so its publication makes UPDATE and DELETE fail; %s",
				table.QualifiedName, setupAdvice))
		}
	}
	return problems
}

// listTables returns the distinct tables of paths, by name.
func listTables(paths []*mapping.Path) []*source.Table {
	tablesByOID := map[uint32]*source.Table{}
	for _, path := range paths {
		tablesByOID[path.Table.OID] = path.Table
	}
	return slices.SortedFunc(maps.Values(tablesByOID), func(a, b *source.Table) int { return cmp.Compare(a.QualifiedName, b.QualifiedName) })
}

// BuildSetupSQL implements runner.SetupProvider.
func (Service) BuildSetupSQL(ctx context.Context, settings jobs.Postgres, databaseJobs []*jobs.Job) (string, error) {
	db := source.Open(settings.GetPrimary())
	defer db.Close()
	var paths []*mapping.Path
	var relations map[uint32]*source.Table
	for _, job := range databaseJobs {
		if job.Follow == nil {
			continue
		}
		jobMapping, err := AnalyzeJob(ctx, db, job, settings.GetPublication())
		if err != nil {
			return "", fmt.Errorf("%s: %w", job.Name, err)
		}
		maps.Copy(jobMapping.Relations, relations)
		paths, relations = append(paths, jobMapping.Paths...), jobMapping.Relations
	}
	if relations == nil {
		return "", nil
	}
	setup, err := db.ReadReplicationSetup(ctx, settings.GetPublication())
	if err != nil {
		return "", err
	}
	// The stream's own login decides whether its role needs the attribute.
	setup.CanReplicate = setup.CanReplicate || settings.ReplicationURL != ""
	return source.BuildFollowSetupSQL(setup, settings.GetPublication(), listTables(paths), relations)
}
