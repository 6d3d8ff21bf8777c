package follow_test

import (
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	itemsTable = "CREATE TABLE items (id int PRIMARY KEY, price int); INSERT INTO items SELECT id, 1 FROM generate_series(1, 10) id"
	itemsJob   = `[{name: items, query: "SELECT id, price FROM items", follow: true, refresh: {key: "item:{id}", value: price}}]`
	missingKey = "(none)"
)

type followFixture struct {
	*testenv.CLIFixture
	daemon *servers.Preheat
	// baseURL is the daemon's listener.
	baseURL string
}

func newFollowFixture(t *testing.T, schema string) *followFixture {
	return &followFixture{CLIFixture: testenv.NewCLIFixture(t, schema)}
}

// newFixtureWithOwnServer is for a test that changes the server, or holds a transaction open, which delays every new slot.
func newFixtureWithOwnServer(t *testing.T, schema string, args ...string) *followFixture {
	server, err := servers.StartPostgres(args...)
	testenv.RequireStarted(t, err)
	t.Cleanup(server.Close)
	db := &testenv.Database{DB: sqlx.MustOpen("postgres", server.URL("postgres")), Name: "postgres", URL: server.URL("postgres"), Server: server}
	t.Cleanup(func() { db.Close() })
	db.MustExec(schema)
	cache := testenv.StartRedis(t)
	f := &followFixture{CLIFixture: testenv.NewCLIFixtureOn(t, db, cache.Client, cache.Settings)}
	f.RedisServer = cache
	return f
}

// followItems returns a fixture whose daemon follows jobsYAML on itemsTable.
func followItems(t *testing.T, jobsYAML string) *followFixture {
	f := newFollowFixture(t, itemsTable)
	f.startFollowing(jobsYAML)
	return f
}

// startHeldRun starts a manual run of the job items, and returns once its first request that contains marker is held.
// finishRun releases that request, and waits for the run.
func (f *followFixture) startHeldRun(jobsYAML, marker string) (finishRun func() testenv.CommandResult) {
	manual := f.WithNewFile()
	proxiedCache, proxy := f.RedisServer.ConnectViaProxy(f.T)
	manual.RedisSettings = proxiedCache.Settings
	manual.WriteJobs(jobsYAML)
	request := proxy.HoldRequest(marker)
	run := manual.StartCommand("run", "items")
	testenv.WaitForInterceptor(f.T, request)
	return func() testenv.CommandResult {
		request.Release()
		return testenv.WaitForExit(f.T, run)
	}
}

// pauseJobs returns once no job is followed.
func (f *followFixture) pauseJobs() {
	f.RunCommand("pause", "--all").RequireExit(0)
	f.waitForState("")
}

func (f *followFixture) resumeJobs() {
	f.RunCommand("resume", "--all").RequireExit(0)
	f.waitForState(state.Following)
}

func (f *followFixture) runSetup() { f.DB.MustExec(f.RunCommand("setup").RequireExit(0).Stdout) }

// startFollowing sets the database up for the jobs, and returns once a daemon follows them all.
func (f *followFixture) startFollowing(jobsYAML string) {
	f.WriteJobs(jobsYAML)
	f.runSetup()
	f.startDaemon()
}

func (f *followFixture) startDaemon() {
	f.daemon, f.baseURL = f.StartDaemon()
	f.waitForStatuses("the jobs are followed", func(status state.FollowStatus) bool { return status.State == state.Following })
}

// waitForStatuses waits until predicate holds for every job's status, which is zero without a follower. It returns the last job's.
func (f *followFixture) waitForStatuses(description string, predicate func(state.FollowStatus) bool) (status state.FollowStatus) {
	f.T.Helper()
	config, err := jobs.LoadConfig(f.ConfigPath)
	require.NoError(f.T, err)
	if f.RedisServer != nil { // the file may name a proxy
		config.Redis = f.RedisServer.Settings
	}
	r, err := runner.Open(config, nil)
	require.NoError(f.T, err)
	defer r.Close()
	testenv.WaitUntil(f.T, description, func() bool {
		statuses, err := r.Store.ReadFollowStatuses(f.T.Context(), config.Jobs...)
		require.NoError(f.T, err)
		for _, job := range config.Jobs {
			if status = (state.FollowStatus{}); statuses[job.Name] != nil {
				status = *statuses[job.Name]
			}
			if !predicate(status) {
				return false
			}
		}
		return true
	})
	return status
}

func (f *followFixture) waitForState(expected state.FollowState) state.FollowStatus {
	f.T.Helper()
	return f.waitForStatuses("the state is "+string(expected), func(status state.FollowStatus) bool { return status.State == expected })
}

func (f *followFixture) waitForValue(key, expected string) {
	f.T.Helper()
	testenv.WaitUntil(f.T, fmt.Sprintf("%s is %q", key, expected), func() bool { return f.GetStringValue(key) == expected })
}

// readReadiness returns the readiness of the first job.
func (f *followFixture) readReadiness() readiness.Assessment {
	var report readiness.Report
	f.RunCommand("status", "--json").RequireExit(0).DecodeJSON(&report)
	return report.Jobs[0].Readiness
}

func (f *followFixture) readHTTPBody(path string) string {
	response, err := http.Get(f.baseURL + path)
	require.NoError(f.T, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(f.T, err)
	return string(body)
}

func (f *followFixture) countSlots() (slotCount int) {
	require.NoError(f.T, f.DB.Get(&slotCount, "SELECT count(*) FROM pg_replication_slots WHERE database = current_database()"))
	return slotCount
}
