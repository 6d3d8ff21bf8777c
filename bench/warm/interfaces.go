package main

import (
	"context"
	"fmt"
	"os/exec"
	"syscall"
	"time"

	"github.com/preheat/preheat/bench/harness"
	"github.com/preheat/preheat/bloomrebuild"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/refresh"
	"github.com/preheat/preheat/warmup"
)

var interfaceCases = []struct{ name, columns, kind string }{
	{"a warm-up", "*", `warmup: {key: "account:{email}", ttl: 1h}`},
	{"a refresh", "*", `refresh: {key: "account:{email}"}`},
	{"a filter", "email", `bloom: {key: accounts, format: bitmap}`},
}

// runInterfaceCases runs one job through the CLI, the daemon and the Go API, on a table with text keys, JSON, arrays and NULLs.
func (b *bench) runInterfaceCases() {
	for _, interfaceCase := range interfaceCases {
		for _, rowCount := range []int{100, 400_000} {
			title := fmt.Sprintf("interfaces, %s of %d rows", interfaceCase.name, rowCount)
			if !b.IsSelected(title) {
				continue
			}
			table := fmt.Sprintf("accounts_%d", rowCount)
			b.CreateTable(table, fmt.Sprintf(`
				SELECT left(md5(g::text), 12) || '@example.com' AS email, 'Zoë "' || g || '"' AS name, date '2020-01-01' + g %% 2000 AS joined,
				       jsonb_build_object('theme', g %% 3, 'alerts', g %% 2 = 0) AS settings, ARRAY[g %% 11, g %% 13] AS group_ids, nullif(g %% 4, 0) / 7.0::float8 AS score
				FROM generate_series(1, %d) g`, rowCount), "email")
			query := "SELECT " + interfaceCase.columns + " FROM " + table
			file := b.WriteJobsFile(b.getDatabaseURL(), b.localRedis, fmt.Sprintf(`{name: bench, query: %q, schedule: "@yearly", %s}`, query, interfaceCase.kind))
			b.Compare(title, b.localRedis,
				harness.Candidate{Name: "preheat run", Command: harness.BuildPreheatCommand(file, "run", "bench"), Before: b.localRedis.Flush},
				harness.Candidate{Name: "preheat serve", Before: b.localRedis.Flush,
					Command: harness.BuildSelfCommand(append([]string{"daemon", file}, harness.BuildPreheatCommand(file, "serve", "--listen", "127.0.0.1:0")...)...)},
				harness.Candidate{Name: "RunJob", Command: harness.BuildSelfCommand("library", file), Before: b.localRedis.Flush})
		}
	}
}

// runThroughLibrary runs the only job of a jobs file.
func runThroughLibrary(file string) {
	config := harness.MustGet(jobs.LoadConfig(file))
	job, runJob := config.Jobs[0], warmup.RunJob
	if job.Refresh != nil {
		runJob = refresh.RunJob
	} else if job.Bloom != nil {
		runJob = bloomrebuild.RunJob
	}
	harness.MustGet(runJob(context.Background(), config, job.Name))
}

// runThroughDaemon starts command, and stops it once the only job of a jobs file has a successful run on record.
func runThroughDaemon(file string, command []string) {
	daemon := exec.Command(command[0], command[1:]...)
	harness.Must(daemon.Start())
	defer func() {
		harness.Must(daemon.Process.Signal(syscall.SIGTERM))
		harness.Must(daemon.Wait())
	}()
	config := harness.MustGet(jobs.LoadConfig(file))
	r := harness.MustGet(runner.Open(config, nil))
	defer r.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	for harness.MustGet(r.Store.ReadJobRecord(ctx, config.Jobs[0].Name)).LastSuccess == nil {
		time.Sleep(5 * time.Millisecond)
	}
}
