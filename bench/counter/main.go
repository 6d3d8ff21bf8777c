// Command counter measures a counter job under load: the INCRs that Redis takes with and without
// `preheat serve`, how far PostgreSQL is behind, and the statements that it executes.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/jmoiron/sqlx"
	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/bench/harness"
	"github.com/preheat/preheat/internal/test/servers"
)

const (
	counterCount = 100_000
	clientCount  = 16
	// pipelineLength makes Redis the bottleneck. With one INCR at a time, that is the CPU time of the clients and the kernel.
	pipelineLength = 500
	// probeCount rows, spread over the table, receive only the increments that measure the lag.
	probeCount, probeSpacing = 4, counterCount / probeCount
	catchUpTimeout           = time.Minute
	job                      = `{name: likes, query: "SELECT id, likes FROM bench_likes", counter: {key: "likes:{id}", value: likes, table: bench_likes, after_loss: resume}}`
)

type benchmark struct {
	db       *sqlx.DB
	redis    *harness.Redis
	cores    coreAssignment
	jobsPath string
	duration time.Duration
	// incrementCount is the total of all measurements.
	incrementCount atomic.Int64
}

func main() {
	duration := flag.Duration("duration", 4*time.Second, "how long each measurement lasts")
	isShared := flag.Bool("shared", false, "let the clients, Redis, PostgreSQL and preheat compete for all cores")
	harness.Main(func(b *harness.Bench) {
		redis, cores := b.StartRedis(0), newCoreAssignment(*isShared)
		cores.moveToRedisCore(harness.MustGet(redis.ReadShardInfo(context.Background(), "server"))[0]["process_id"])
		cores.moveToOtherCores(ownPID) // PostgreSQL and preheat inherit these
		db, databaseURL := b.OpenDatabase()
		db.SetMaxIdleConns(probeCount + 1) // or the probes would start backends, whose CPU time is lost when they exit
		b.CreateTable("bench_likes", fmt.Sprintf("SELECT id, 0::bigint AS likes FROM generate_series(0, %d) id", counterCount-1), "id")
		m := &benchmark{db: db, redis: redis, cores: cores, duration: *duration}
		m.jobsPath = b.WriteJobsFile(databaseURL, m.redis, job)
		harness.MustGet(db.Exec(m.runCommand("setup")))
		m.runCommand("run", "likes")
		m.incrementCount.Store(m.readValue("SELECT sum(likes) FROM bench_likes"))
		for _, load := range []workload{{1000, clientCount, 1}, {counterCount, clientCount, 1}, {1000, 4, pipelineLength}, {counterCount, 4, pipelineLength}} {
			title := fmt.Sprintf("%s counters, INCRs on %s of them, %d at a time", humanize.Comma(counterCount), humanize.Comma(int64(load.activeCount)), load.pipelineLength)
			if b.IsSelected(title) {
				fmt.Printf("\n%s\n", title)
				m.compareThroughput(b.RunCount, load)
			}
		}
	})
}

func (m *benchmark) runCommand(args ...string) (stdout string) {
	process := harness.MustGet(servers.StartPreheat(nil, append(args, "--config", m.jobsPath)...))
	if process.Wait() != 0 {
		harness.Must(errors.New(process.Stderr()))
	}
	return process.Stdout()
}

func (m *benchmark) readValue(query string) (value int64) {
	harness.Must(m.db.Get(&value, query))
	return value
}

// readDatabaseCPUTime sums the server's processes, if they are on this machine.
func (m *benchmark) readDatabaseCPUTime() (used time.Duration) {
	var pids []int
	harness.Must(m.db.Select(&pids, "SELECT pid FROM pg_stat_activity WHERE backend_type <> 'autovacuum worker' AND backend_type <> 'parallel worker'"))
	for _, pid := range pids {
		if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid)); strings.HasPrefix(string(name), "postgres") {
			used += harness.ReadProcessCPUTime(pid)
		}
	}
	return used
}

// readRedisReadTime returns the execution time of preheat's reads, without their parsing. One in a script counts twice.
func (m *benchmark) readRedisReadTime() (used time.Duration) {
	stats := harness.MustGet(m.redis.ReadShardInfo(context.Background(), "commandstats"))[0]
	for _, command := range []string{"mget", "pexpiretime", "evalsha"} {
		var callCount, micros int64
		_, _ = fmt.Sscanf(stats["cmdstat_"+command], "calls=%d,usec=%d", &callCount, &micros) // a command without calls has no line
		used += time.Duration(micros) * time.Microsecond
	}
	return used
}

// waitForCatchUp fails unless the column reaches exactly the number of increments.
func (m *benchmark) waitForCatchUp() {
	for started := time.Now(); m.readValue("SELECT sum(likes) FROM bench_likes") != m.incrementCount.Load(); time.Sleep(200 * time.Millisecond) {
		if time.Since(started) > catchUpTimeout {
			harness.Must(fmt.Errorf("the column's sum is not %d after %v", m.incrementCount.Load(), catchUpTimeout))
		}
	}
}

func (m *benchmark) compareThroughput(runCount int, load workload) {
	const sequenceQuery = "SELECT max(sequence) FROM preheat_counter_batches"
	var baselineCount, incrementCount, batchCount int64
	var maxLag time.Duration
	var percentages []float64
	for run := range runCount {
		runBaselineCount := m.sendIncrements(load)
		daemon := harness.MustGet(servers.StartPreheat(nil, "serve", "--config", m.jobsPath, "--listen", "127.0.0.1:0"))
		func() {
			defer daemon.Kill()
			harness.Must(m.incrementCounter(counterCount - 1)) // the daemon's first pass, which reads every version, ends there
			m.waitForCatchUp()
			firstSequence := m.readValue(sequenceQuery)
			var probes errgroup.Group
			lags := make([]time.Duration, probeCount)
			for i := range lags {
				probes.Go(func() (err error) {
					lags[i], err = m.measureLag(i * probeSpacing)
					return err
				})
			}
			daemonTime, databaseTime, redisTime := harness.ReadProcessCPUTime(daemon.Pid()), m.readDatabaseCPUTime(), m.readRedisReadTime()
			runIncrementCount := m.sendIncrements(load)
			daemonTime, databaseTime, redisTime = harness.ReadProcessCPUTime(daemon.Pid())-daemonTime, m.readDatabaseCPUTime()-databaseTime, m.readRedisReadTime()-redisTime
			harness.Must(probes.Wait())
			baselineCount, incrementCount = baselineCount+runBaselineCount, incrementCount+runIncrementCount
			percentages = append(percentages, 100*float64(runIncrementCount)/float64(runBaselineCount))
			formatLoad := func(used time.Duration) string { return fmt.Sprintf("%.0f%%", 100*used.Seconds()/m.duration.Seconds()) }
			fmt.Printf("  run %d: %.0f%% of the INCRs, %.2f s behind; of one core, preheat uses %s, PostgreSQL %s, and its reads in Redis %s\n", run+1,
				percentages[run], slices.Max(lags).Seconds(), formatLoad(daemonTime), formatLoad(databaseTime), formatLoad(redisTime))
			m.waitForCatchUp()
			batchCount, maxLag = batchCount+m.readValue(sequenceQuery)-firstSequence, max(maxLag, slices.Max(lags))
			daemon.Signal(syscall.SIGTERM) // so that it releases its lease
			daemon.Wait()
		}()
	}
	formatRate := func(count int64) string {
		return humanize.Comma(int64(float64(count) / m.duration.Seconds() / float64(runCount)))
	}
	fmt.Printf("  %-28s%s a second\n", "INCRs without preheat", formatRate(baselineCount))
	fmt.Printf("  %-28s%s a second, %.0f%% (runs: %.0f%% to %.0f%%; goal: 90%%)\n", "INCRs with preheat", formatRate(incrementCount),
		100*float64(incrementCount)/float64(baselineCount), slices.Min(percentages), slices.Max(percentages))
	fmt.Printf("  %-28sat most %.2f s (goal: 2 s)\n", "PostgreSQL behind", maxLag.Seconds())
	fmt.Printf("  %-28s%s, against %s with one UPDATE per increment\n", "write statements", humanize.Comma(batchCount), humanize.Comma(incrementCount))
}

// sendIncrements returns the number of INCRs that Redis has taken.
func (m *benchmark) sendIncrements(load workload) int64 {
	m.cores.moveToRedisCore(ownPID)
	defer m.cores.moveToOtherCores(ownPID)
	before, deadline := m.incrementCount.Load(), time.Now().Add(m.duration)
	var clients errgroup.Group
	for range load.clientCount {
		clients.Go(func() error {
			sentCount, err := load.runClient(m.redis.Port, deadline)
			m.incrementCount.Add(sentCount)
			return err
		})
	}
	harness.Must(clients.Wait())
	return m.incrementCount.Load() - before
}

func (m *benchmark) incrementCounter(id int) error {
	m.incrementCount.Add(1)
	return m.redis.Incr(context.Background(), "likes:"+strconv.Itoa(id)).Err()
}

// measureLag returns the longest time until an increment of id is in its row. Each follows a write-back, which is the worst moment.
func (m *benchmark) measureLag(id int) (maxLag time.Duration, err error) {
	for deadline := time.Now().Add(m.duration); time.Now().Before(deadline); {
		started := time.Now()
		if err := m.incrementCounter(id); err != nil {
			return 0, err
		}
		expected, err := m.redis.Get(context.Background(), "likes:"+strconv.Itoa(id)).Int64()
		for actual := int64(-1); err == nil && actual != expected && time.Since(started) < catchUpTimeout; {
			time.Sleep(50 * time.Millisecond)
			err = m.db.Get(&actual, "SELECT likes FROM bench_likes WHERE id = $1", id)
		}
		if err != nil {
			return 0, err
		}
		maxLag = max(maxLag, time.Since(started))
	}
	return maxLag, nil
}
