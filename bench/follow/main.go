// Command follow measures followed jobs: the time from a commit to its key, beside a follower
// that only copies rows, and the cost of a bulk UPDATE and of an idle daemon.
package main

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/preheat/preheat/bench/harness"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/jobs"
)

var duration = flag.Duration("duration", 10*time.Second, "how long to measure each rate, and the idle daemon")

func main() {
	harness.Main(func(b *harness.Bench) {
		for _, c := range []struct {
			title   string
			measure func(*fixture)
		}{
			{"commit to key, one table", measureTableLatency},
			{"commit to key, through a join", measureJoinLatency},
			{"an UPDATE of a million rows", measureBulkUpdate},
			{"idle", measureIdleCPU},
		} {
			if b.IsSelected(c.title) {
				fmt.Printf("\n%s\n", c.title)
				f := newFixture(b)
				c.measure(f)
				f.postgres.Close()
			}
		}
	})
}

// fixture has a server of its own, since the harness's has no logical replication.
type fixture struct {
	*harness.Bench
	postgres *servers.Postgres
	db       *sqlx.DB
	redis    *harness.Redis
	jobsPath string
	// runner reads the job's status.
	runner *runner.Runner
}

func newFixture(b *harness.Bench) *fixture {
	f := &fixture{Bench: b, redis: b.StartRedis(0)}
	f.postgres = harness.MustGet(servers.StartPostgres("-c", "shared_buffers=1GB", "-c", "max_wal_size=8GB", "-c", "autovacuum=off"))
	b.AddCleanup(f.postgres.Close)
	f.db = harness.MustGet(sqlx.Connect("postgres", f.postgres.URL("postgres")))
	return f
}

// setUpJob creates the tables of one followed job, and publishes them.
func (f *fixture) setUpJob(schema, job string) {
	harness.MustGet(f.db.Exec(schema))
	harness.MustGet(f.db.Exec("VACUUM ANALYZE"))
	f.jobsPath = f.WriteJobsFile(f.postgres.URL("postgres"), f.redis, job)
	harness.MustGet(f.db.Exec(f.runCommand("setup")))
	f.runner = harness.MustGet(runner.Open(harness.MustGet(jobs.LoadConfig(f.jobsPath)), slog.Default()))
	f.AddCleanup(func() { f.runner.Close() })
}

func (f *fixture) runCommand(args ...string) (stdout string) {
	process := harness.MustGet(servers.StartPreheat(nil, append(args, "--config", f.jobsPath)...))
	if process.Wait() != 0 {
		harness.Must(fmt.Errorf("preheat %v: %s", args, process.Stderr()))
	}
	return process.Stdout()
}

func (f *fixture) startDaemon() *servers.Preheat {
	daemon := harness.MustGet(servers.StartPreheat(nil, "serve", "--config", f.jobsPath, "--listen", "127.0.0.1:0"))
	f.AddCleanup(daemon.Kill)
	f.waitForStatus(daemon, func(status *state.FollowStatus) bool { return status.State == state.Following })
	return daemon
}

func (f *fixture) waitForStatus(daemon *servers.Preheat, predicate func(*state.FollowStatus) bool) {
	job := f.runner.GetConfig().Jobs[0]
	for deadline := time.Now().Add(servers.WaitTimeout); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		if status := harness.MustGet(f.runner.Store.ReadFollowStatuses(context.Background(), job))[job.Name]; status != nil && predicate(status) {
			return
		}
	}
	harness.Must(fmt.Errorf("timed out waiting for the follower's status; its log:\n%s", daemon.Stderr()))
}

func printResult(name, format string, args ...any) {
	fmt.Printf("  %-44s"+format+"\n", append([]any{name}, args...)...)
}
