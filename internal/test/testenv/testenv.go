// Package testenv gives tests real servers on loopback, and cleans up after them.
package testenv

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/jobs"
)

var (
	exitCleanupsMu sync.Mutex
	exitCleanups   []func()
)

// Main runs a package's tests, then removes what they shared. Call it from TestMain.
func Main(m *testing.M) {
	code := m.Run()
	for _, cleanup := range exitCleanups {
		cleanup()
	}
	os.Exit(code)
}

func addExitCleanup(cleanup func()) {
	exitCleanupsMu.Lock()
	defer exitCleanupsMu.Unlock()
	exitCleanups = append(exitCleanups, cleanup)
}

// RequireStarted fails the test if err, from starting a server, is not nil. A server that is
// not installed skips the test instead, except in CI and under `make test-all`. `make test`
// sets the paths of PostgreSQL and Redis, so it never skips those.
func RequireStarted(t testing.TB, err error) {
	t.Helper()
	if errors.Is(err, servers.ErrNotInstalled) && os.Getenv("PREHEAT_REQUIRE_SERVERS") == "" {
		t.Skipf("%v; `make test` installs PostgreSQL and Redis, and `make test-all` everything", err)
	}
	require.NoError(t, err)
}

// Database is an empty database of one test.
type Database struct {
	*sqlx.DB
	Name string
	URL  string
	// Server is shared by the package's tests, so a test must not stop it.
	Server *servers.Postgres
}

var (
	databaseCount  atomic.Int64
	sharedPostgres = sync.OnceValues(func() (*servers.Postgres, error) {
		// A time zone far from UTC exposes values that depend on the server's zone.
		// Autovacuum would start a worker each minute for every database of a finished test.
		pg, err := servers.StartPostgresFromTemplate("-c", "timezone=Asia/Kathmandu", "-c", "max_connections=300",
			"-c", "autovacuum=off", "-c", "wal_init_zero=off")
		if err == nil {
			addExitCleanup(pg.Close)
		}
		return pg, err
	})
)

// CreateDatabase returns a new database in which the setup statements have run.
func CreateDatabase(t testing.TB, setup ...string) *Database {
	t.Helper()
	server, err := sharedPostgres()
	RequireStarted(t, err)
	name := fmt.Sprintf("test%d", databaseCount.Add(1))
	admin := sqlx.MustOpen("postgres", server.URL("postgres"))
	defer admin.Close()
	admin.MustExec("CREATE DATABASE " + name)

	db := &Database{DB: sqlx.MustOpen("postgres", server.URL(name)), Name: name, URL: server.URL(name), Server: server}
	t.Cleanup(func() { db.Close() })
	for _, statement := range setup {
		_, err := db.Exec(statement)
		require.NoError(t, err)
	}
	return db
}

// Cache is a Redis of one test, with a client.
type Cache struct {
	*redisconn.Client
	Settings jobs.Redis
	Server   *servers.Redis
}

// StartRedis starts an empty server with extra options such as "--maxmemory", "2mb".
func StartRedis(t testing.TB, args ...string) *Cache {
	t.Helper()
	server, err := servers.StartRedis(args...)
	RequireStarted(t, err)
	t.Cleanup(server.Close)
	settings := jobs.Redis{URL: server.URL(), Mode: jobs.Standalone}
	return &Cache{Client: OpenClient(t, settings), Settings: settings, Server: server}
}

// OpenClient opens a client that is closed when the test ends.
func OpenClient(t testing.TB, settings jobs.Redis) *redisconn.Client {
	t.Helper()
	client, err := redisconn.Open(settings, format.DefaultPrefix)
	require.NoError(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}
