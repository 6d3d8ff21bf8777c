package counter

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// The texts by which a proxy recognizes a step.
const readStep, commitStep, writeStep = "evalsha", "preheat_writer", "\r\nadd\r\n"

// counterFixture is a table whose rows 1 to 3 have the stock 100, and a job on it.
type counterFixture struct {
	*testenv.JobFixture
	job *jobs.Job
}

// newFixture gives the job a table and keys named name, so that fixtures can share servers.
func newFixture(t *testing.T, db *testenv.Database, client *redisconn.Client, name, settings string) *counterFixture {
	t.Helper()
	db.MustExec(fmt.Sprintf(`CREATE TABLE %s (id int PRIMARY KEY, stock int CHECK (stock >= 0), is_listed bool DEFAULT true);
		INSERT INTO %[1]s SELECT generate_series(1, 3), 100`, name))
	f := &counterFixture{JobFixture: &testenv.JobFixture{T: t, DB: db, Client: client}}
	f.setJob(name, settings)
	setupSQL, err := Kind{}.BuildSetupSQL(t.Context(), jobs.Postgres{URL: db.URL}, []*jobs.Job{f.job})
	require.NoError(t, err)
	db.MustExec(setupSQL)
	return f
}

func newStandaloneFixture(t *testing.T, settings string) *counterFixture {
	return newFixture(t, testenv.CreateDatabase(t), testenv.StartRedis(t).Client, "stock", settings)
}

func (f *counterFixture) setJob(name, settings string) {
	f.job = testenv.ParseJob(f.T, "SELECT id, stock FROM "+name+" WHERE is_listed",
		fmt.Sprintf(`counter: {key: "%s:{id}", value: stock, table: %[1]s, %s}`, name, settings))
}

func (f *counterFixture) buildKey(id int) string {
	return fmt.Sprint(f.job.Counter.Table.Name, ":", id)
}

// executeSQL replaces %s in statement by the table.
func (f *counterFixture) executeSQL(statement string) {
	f.DB.MustExec(fmt.Sprintf(statement, f.job.Counter.Table.Name))
}

func (f *counterFixture) decrementKey(id int, amount int64) {
	require.NoError(f.T, f.DecrBy(f.T.Context(), f.buildKey(id), amount).Err())
}

func (f *counterFixture) openWriterVia(databaseURL string, client *redisconn.Client) *writer {
	f.T.Helper()
	w, err := openWriter(f.T.Context(), jobs.Postgres{URL: databaseURL}, client, f.job, false)
	require.NoError(f.T, err)
	f.T.Cleanup(w.db.Close)
	return w
}

func (f *counterFixture) requirePass(w *writer, isReseed bool) storedStatus {
	f.T.Helper()
	result, err := w.runPass(f.T.Context(), isReseed)
	require.NoError(f.T, err)
	require.NoError(f.T, result.redisErr)
	require.NoError(f.T, result.refusal)
	return buildStatus(w.state, result)
}

// runTakeoverPass runs one pass of a new leader.
func (f *counterFixture) runTakeoverPass() storedStatus {
	f.T.Helper()
	w := f.openWriterVia(f.DB.URL, f.Client)
	defer w.db.Close()
	return f.requirePass(w, false)
}

func (f *counterFixture) readColumn(id int) (stock int) {
	f.T.Helper()
	require.NoError(f.T, f.DB.Get(&stock, "SELECT stock FROM "+f.job.Counter.Table.Name+" WHERE id = $1", id))
	return stock
}

// requireStock requires the same value in PostgreSQL and in Redis.
func (f *counterFixture) requireStock(id, expected int) {
	f.T.Helper()
	require.Equal(f.T, expected, f.readColumn(id), "the column")
	require.Equal(f.T, fmt.Sprint(expected), f.GetStringValue(f.buildKey(id)), "the key")
}
