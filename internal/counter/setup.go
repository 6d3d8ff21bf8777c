package counter

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// batchTableSQL takes the table and the role. Compression would cost more than a batch's short life repays.
const batchTableSQL = `-- The log of counter batches, which makes each change count once.
CREATE TABLE IF NOT EXISTS %[1]s (
  counter text NOT NULL,
  sequence bigint NOT NULL,
  id text NOT NULL,
  skipped_rows bigint[] NOT NULL,
  changes text NOT NULL,
  PRIMARY KEY (counter, sequence)
);
ALTER TABLE %[1]s ALTER changes SET STORAGE EXTERNAL;
GRANT SELECT, INSERT, DELETE ON %[1]s TO %[2]s;
`

// BuildSetupSQL implements runner.SetupProvider. It needs no privilege on the jobs' tables.
func (Kind) BuildSetupSQL(ctx context.Context, settings jobs.Postgres, databaseJobs []*jobs.Job) (string, error) {
	counterJobs := slices.DeleteFunc(slices.Clone(databaseJobs), func(job *jobs.Job) bool { return job.Counter == nil })
	if len(counterJobs) == 0 {
		return "", nil
	}
	db, err := source.ConnectToPrimary(ctx, settings)
	if err != nil {
		return "", err
	}
	defer db.Close()
	role, err := source.ReadValue[string](ctx, db, source.Query{SQL: "SELECT quote_ident(current_user)"})
	if err != nil {
		return "", err
	}
	var statements []string
	for _, job := range counterJobs {
		t, err := findTable(ctx, db, job)
		var grant string
		if err == nil {
			grant, err = t.buildGrant(ctx, role)
		}
		if err != nil {
			return "", fmt.Errorf("%s: %w", job.Name, err)
		}
		if definition := fmt.Sprintf(batchTableSQL, t.batchTable, role); !slices.Contains(statements, definition) {
			statements = append(statements, definition)
		}
		statements = append(statements, grant)
	}
	return strings.Join(statements, ""), nil
}

func (t *table) buildGrant(ctx context.Context, role string) (string, error) {
	names, err := t.findColumnNames()
	if err != nil {
		return "", err
	}
	keyNames, valueNames := names[:len(names)-1], names[len(names)-1:]
	idColumns, _, err := t.findIDColumns(ctx, keyNames)
	return fmt.Sprintf("GRANT SELECT (%s), UPDATE (%s) ON %s TO %s;\n",
		joinIdentifiers(slices.Concat(valueNames, keyNames, idColumns)), joinIdentifiers(valueNames), t.name, role), err
}
