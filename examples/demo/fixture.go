package main

import (
	"context"
	"database/sql"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/test/servers"
)

// demoFixture holds the servers. After the first error its methods do nothing, so that a step needs no error checks.
type demoFixture struct {
	ctx context.Context
	out io.Writer
	// rootDirectory is the directory of jobs.yaml.
	rootDirectory string
	err           error

	postgres   *servers.Postgres
	redis      *servers.Redis
	db         *sql.DB
	cache      *redis.Client
	daemon     *servers.Preheat
	statusAddr string
	cleanups   []func()
}

func (f *demoFixture) open() error {
	schema, err := os.ReadFile(filepath.Join(f.rootDirectory, "deploy", "shop.sql"))
	if err != nil {
		return err
	}
	f.printLine("Building preheat, and starting a throwaway PostgreSQL and Redis.")
	if _, err := servers.BuildBinary(); err != nil {
		return err
	}
	if f.postgres, err = servers.StartPostgres(); err != nil {
		return err
	}
	f.cleanups = append(f.cleanups, f.postgres.Close)
	if f.redis, err = servers.StartRedis("--maxmemory", "256mb"); err != nil {
		return err
	}
	f.cache = redis.NewClient(&redis.Options{Addr: f.redis.Addr()})
	f.cleanups = append(f.cleanups, f.redis.Close, func() { f.cache.Close() })
	if f.db, err = sql.Open("postgres", f.postgres.URL("postgres")); err != nil {
		return err
	}
	f.cleanups = append(f.cleanups, func() { f.db.Close() })
	f.printLine("PostgreSQL is at %s, with the shop of deploy/shop.sql. Redis is at %s, empty.", f.postgres.Addr(), f.redis.Addr())
	_, err = f.db.ExecContext(f.ctx, string(schema))
	return err
}

func (f *demoFixture) getJobsPath() string { return filepath.Join(f.rootDirectory, "jobs.yaml") }

func (f *demoFixture) close() {
	for _, cleanup := range slices.Backward(f.cleanups) {
		cleanup()
	}
}

func (f *demoFixture) printLine(format string, args ...any) {
	if f.err == nil {
		fmt.Fprintf(f.out, format+"\n", args...)
	}
}

func (f *demoFixture) printHeading(title string) {
	f.printLine("\n%s\n%s", title, strings.Repeat("=", len(title)))
}

// startCommand prints commandLine, and starts preheat with it.
func (f *demoFixture) startCommand(commandLine string) (process *servers.Preheat) {
	if f.printLine("\n$ preheat %s", commandLine); f.err == nil {
		process, f.err = servers.StartPreheat([]string{
			"DATABASE_URL=" + f.postgres.URL("postgres"), "REDIS_URL=" + f.redis.URL(),
			"PREHEAT_CONFIG=" + f.getJobsPath(), "PREHEAT_LOG_LEVEL=info", "PREHEAT_LOG_FORMAT=text",
		}, strings.Fields(commandLine)...)
	}
	return process
}

// runCommand runs a command that must exit with 0, and prints its stdout.
func (f *demoFixture) runCommand(commandLine string) { f.runCommandWithExitCode(0, commandLine) }

func (f *demoFixture) runCommandWithExitCode(expectedCode int, commandLine string) {
	process := f.startCommand(commandLine)
	if f.err != nil {
		return
	}
	exitCode := process.Wait()
	fmt.Fprint(f.out, process.Stdout())
	if exitCode != expectedCode {
		f.err = fmt.Errorf("exit code %d, expected %d:\n%s", exitCode, expectedCode, process.Stderr())
	} else if exitCode != 0 {
		f.printLine("(exit code %d)", exitCode)
	}
}

// runRedisCommand runs command, and prints it with its reply.
func (f *demoFixture) runRedisCommand(command string) {
	if f.err != nil {
		return
	}
	var args []any
	for word := range strings.FieldsSeq(command) {
		args = append(args, word)
	}
	var reply any
	reply, f.err = f.cache.Do(f.ctx, args...).Result()
	f.printLine("redis> %-28s %v", command, reply)
}

// runSQL prints statement, and executes it.
func (f *demoFixture) runSQL(statement string) {
	if f.printLine("sql>   %s", statement); f.err == nil {
		_, f.err = f.db.ExecContext(f.ctx, statement)
	}
}

// waitForRuns calls trigger, and returns the time until the daemon has logged a successful run of each job.
func (f *demoFixture) waitForRuns(trigger func(), jobs ...string) time.Duration {
	logOffset := len(f.daemon.Stderr())
	trigger()
	start := time.Now()
	ctx, cancel := context.WithTimeoutCause(f.ctx, time.Minute, fmt.Errorf("the daemon did not run all of %v", jobs))
	defer cancel()
	for _, job := range jobs {
		for f.err == nil && !strings.Contains(f.daemon.Stderr()[logOffset:], `msg="run done" job=`+job+" ") {
			f.err = retry.Sleep(ctx, 10*time.Millisecond)
		}
	}
	return time.Since(start)
}
