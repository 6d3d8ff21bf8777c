package querycheck

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/warmup"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// countingKind counts the checks, each of which opens a connection, and returns injectedErr if that is set.
type countingKind struct {
	warmup.Kind
	checkCount  int
	injectedErr error
}

func (k *countingKind) CheckJob(ctx context.Context, env *runner.Env) error {
	if k.checkCount++; k.injectedErr != nil {
		return k.injectedErr
	}
	return k.Kind.CheckJob(ctx, env)
}

// checkerFixture has a checker whose jobs share a window, the lead of which has begun.
type checkerFixture struct {
	*testenv.CLIFixture
	*checker
	kind    *countingKind
	monitor *readiness.Monitor
}

// newCheckerFixture defines a job for each of jobFields, named job0, job1 and so on.
func newCheckerFixture(t *testing.T, jobFields ...string) *checkerFixture {
	t.Parallel()
	f := &checkerFixture{kind: &countingKind{}, CLIFixture: testenv.NewCLIFixture(t,
		`CREATE TABLE deals AS SELECT 1 AS id, 'deal' AS name`, `CREATE TABLE other AS SELECT 1 AS id, 'other' AS name`)}
	var jobsYAML strings.Builder
	for i, fields := range jobFields {
		fmt.Fprintf(&jobsYAML, "\n- {name: job%d, %s, warmup: {key: \"job%[1]d:{id}\", value: name, ttl: 1h}}", i, fields)
	}
	f.WriteJobs(jobsYAML.String())
	f.RunCommand("schedule", "add", "--all", "--name", "sale", "--start", "+10m", "--duration", "1h", "--lead", "20m").RequireExit(0)
	config, err := jobs.LoadConfig(f.ConfigPath)
	require.NoError(t, err)
	r, err := runner.Open(config, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	t.Cleanup(func() { r.Close() })
	f.checker, f.monitor = newChecker(runner.Kinds{"warmup": f.kind}, r), readiness.NewMonitor(r)
	return f
}

// runPolls reads the catalog now, and polls until no probe or requested check is left. It returns the number of checks.
func (f *checkerFixture) runPolls() (checkCount int) {
	f.kind.checkCount = 0
	for name, schema := range f.schemas {
		f.schemas[name] = schemaState{digest: schema.digest}
	}
	testenv.WaitUntil(f.T, "all jobs are probed and checked", func() bool {
		require.NoError(f.T, f.runDueChecks(f.T.Context()))
		for _, entry := range f.entries {
			if entry.priority != notRequested || entry.probe.schemaDigest != f.schemas[entry.job.Database].digest {
				return false
			}
		}
		return true
	})
	return f.kind.checkCount
}

// readJobs also returns the jobs that the monitor reports as changed, which notifications depend on.
func (f *checkerFixture) readJobs() (reportedJobs []readiness.Job, changedJobs []string) {
	changedJobs, err := f.monitor.Sync(f.T.Context())
	require.NoError(f.T, err)
	report, err := f.monitor.ReadReport(f.T.Context(), f.runner.GetConfig().Jobs, readiness.Options{})
	require.NoError(f.T, err)
	return report.Jobs, changedJobs
}

func (f *checkerFixture) requireStatus(expectedStatus readiness.Status, expectedReason string) {
	f.T.Helper()
	reportedJobs, _ := f.readJobs()
	require.Equal(f.T, expectedStatus, reportedJobs[0].Readiness.Status, reportedJobs[0].Readiness.Reason)
	require.Contains(f.T, reportedJobs[0].Readiness.Reason, expectedReason)
}

func TestMigrationAfterThePreloadIsNotReadyUntilItIsReverted(t *testing.T) {
	f := newCheckerFixture(t, `query: "SELECT * FROM deals WHERE id = $1", params: {id: 1}`)
	daemon, _ := f.StartDaemon()
	testenv.WaitUntil(t, "the window is preloaded", func() bool {
		reportedJobs, _ := f.readJobs()
		return reportedJobs[0].Windows[0].IsPreloaded && reportedJobs[0].Running == nil
	})
	daemon.Kill()
	f.runPolls()
	f.requireStatus(readiness.Ready, "")

	for _, c := range []struct{ migration, reversal, expectedCause string }{
		{"ALTER TABLE deals RENAME TO offers", "ALTER TABLE offers RENAME TO deals", "PostgreSQL error 42P01 (undefined_table)"},
		// This query still runs, but has no column for the value.
		{"ALTER TABLE deals RENAME name TO title", "ALTER TABLE deals RENAME title TO name", "the query's columns or parameters do not match the job"},
	} {
		f.DB.MustExec(c.migration)
		f.runPolls()
		_, changedJobs := f.readJobs()
		require.Contains(t, changedJobs, "job0")
		f.requireStatus(readiness.NotReady, "the keys cannot be verified, updated or healed: "+c.expectedCause)

		f.kind.injectedErr, f.entries[0].priority = retry.MarkTransient(context.DeadlineExceeded), afterSchemaChange
		require.Equal(t, 1, f.runPolls())
		f.requireStatus(readiness.NotReady, c.expectedCause)

		f.kind.injectedErr = nil
		f.DB.MustExec(c.reversal)
		f.runPolls()
		f.requireStatus(readiness.Ready, "")
	}

	f.DB.MustExec("ALTER TABLE deals ALTER name TYPE jsonb USING to_jsonb(name)")
	f.runPolls()
	f.requireStatus(readiness.Unchecked, "the query's columns changed")
	f.RunCommand("verify", "job0", "--repair").RequireExit(0)
	f.requireStatus(readiness.Ready, "")

	f.RunCommand("schedule", "add", "job0", "--name", "later", "--start", "+5h", "--duration", "1h", "--param", "id=text").RequireExit(0)
	f.runPolls()
	f.requireStatus(readiness.Ready, "")
	reportedJobs, _ := f.readJobs()
	require.Contains(t, reportedJobs[0].Windows[1].Readiness.Reason, "the preload will fail: PostgreSQL error 22P02")
}

func TestMigrationOpensNoConnectionForAJobWithUnchangedColumns(t *testing.T) {
	jobFields := []string{`query: "SELECT * FROM deals"`}
	for i := range maxChecksPerPoll + 1 {
		jobFields = append(jobFields, fmt.Sprintf(`query: "SELECT id, name FROM other WHERE id <> -%d"`, i%3))
	}
	f := newCheckerFixture(t, jobFields...)
	countFailingJobs := func() (jobCount int) {
		reportedJobs, _ := f.readJobs()
		for _, job := range reportedJobs {
			if job.Readiness.IsQueryFailing {
				jobCount++
			}
		}
		return jobCount
	}
	require.Equal(t, len(jobFields), f.runPolls())
	lastProbe := f.entries[1].probe
	require.Zero(t, f.runPolls())
	require.Equal(t, lastProbe, f.entries[1].probe, "an unchanged catalog must cause no probe")

	f.DB.MustExec("ALTER TABLE deals ADD price int; ALTER TABLE other ADD price int")
	require.Equal(t, 1, f.runPolls())
	f.DB.MustExec("ALTER TABLE other RENAME name TO title")
	require.Zero(t, f.runPolls())
	require.Equal(t, len(jobFields)-1, countFailingJobs())
	f.DB.MustExec("ALTER TABLE other RENAME title TO name")
	require.Zero(t, f.runPolls())
	require.Zero(t, countFailingJobs())
}

func TestCatalogDigestChangesOnlyWithTheSchema(t *testing.T) {
	t.Parallel()
	database := testenv.CreateDatabase(t, `CREATE TABLE deals (id int, name text)`, `CREATE VIEW offers AS SELECT id FROM deals`,
		`CREATE TYPE size AS ENUM ('small')`, `CREATE SCHEMA shop`, `CREATE FUNCTION get_price() RETURNS int RETURN 1`)
	db := source.Open(jobs.Postgres{URL: database.URL})
	defer db.Close()
	for _, c := range []struct {
		statement        string
		isChangeExpected bool
	}{
		{`INSERT INTO deals VALUES (1); ANALYZE deals; TRUNCATE deals; CREATE INDEX ON deals (id)`, false},
		{`CREATE TEMPORARY TABLE scratch (id int)`, false},
		{`ALTER TABLE deals ALTER name TYPE bytea USING NULL`, true},
		{`ALTER TABLE deals DROP name`, true},
		{`ALTER TABLE deals ENABLE ROW LEVEL SECURITY`, true},
		{`GRANT SELECT ON deals TO PUBLIC`, true},
		{`CREATE OR REPLACE VIEW offers AS SELECT id FROM deals WHERE id > 0`, true},
		{`ALTER TYPE size RENAME VALUE 'small' TO 'tiny'`, true},
		{`ALTER SCHEMA shop RENAME TO store`, true},
		{`DROP FUNCTION get_price`, true},
	} {
		digestBefore, err := db.ReadCatalogDigest(t.Context())
		require.NoError(t, err)
		database.MustExec(c.statement)
		digestAfter, err := db.ReadCatalogDigest(t.Context())
		require.NoError(t, err)
		require.Equal(t, c.isChangeExpected, digestBefore != digestAfter, c.statement)
	}
}

func TestUnavailableServerDoesNotFailACheck(t *testing.T) {
	f := newCheckerFixture(t, `query: "SELECT * FROM deals"`)
	f.runPolls()
	requireInconclusiveCheck := func(expectedError string) {
		t.Helper()
		require.NoError(t, f.checkEntry(t.Context(), f.entries[0], f.monitor.GetControls()))
		require.Contains(t, f.entries[0].last.Error, expectedError)
		reportedJobs, _ := f.readJobs()
		require.False(t, reportedJobs[0].Readiness.IsQueryFailing)
	}

	f.DB.MustExec(`DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET lock_timeout = 20', current_database()); END $$`)
	migration := f.DB.MustBegin()
	migration.MustExec("LOCK deals")
	requireInconclusiveCheck("55P03")
	require.NoError(t, migration.Rollback())

	f.kind.injectedErr = retry.Do(t.Context(), 0, nil, func() error { return retry.MarkTransient(errors.New("cannot reach postgres")) })
	requireInconclusiveCheck("cannot reach postgres")
}

func TestFailureStoredByAStoppedReplicaIsCheckedAgain(t *testing.T) {
	f := newCheckerFixture(t, `query: "SELECT * FROM deals"`)
	f.runPolls()
	failedCheck := f.entries[0].newCheck(time.Now().Add(-retryInterval), errors.New("SQLSTATE 42P01"))
	require.NoError(t, f.runner.Store.WriteQueryCheck(t.Context(), "job0", failedCheck))
	require.Equal(t, 1, f.runPolls())
	reportedJobs, _ := f.readJobs()
	require.False(t, reportedJobs[0].Readiness.IsQueryFailing)
	require.Zero(t, f.runPolls())
}
