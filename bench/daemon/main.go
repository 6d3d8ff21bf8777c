// Command daemon measures `preheat serve`: the start delay and idle load of three
// replicas with many jobs, and their takeover and healing times.
package main

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/preheat/preheat/bench/harness"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/jobs"
)

func main() {
	harness.Main(func(b *harness.Bench) {
		runCase := func(title string, measure func()) {
			if b.IsSelected(title) {
				fmt.Printf("\n%s\n", title)
				measure()
			}
		}
		runCase("1,000 jobs on three replicas: start delay", func() { measureStartDelay(b, b.StartRedis(0), 1000, 40*time.Millisecond) })
		runCase("1,000 jobs on three replicas: idle", func() { measureIdleLoad(b, b.StartRedis(0), 1000) })
		runCase("1,000 jobs on three replicas, Cluster: idle", func() { measureIdleLoad(b, b.StartCluster(0), 1000) })
		runCase("1,000 jobs on three replicas, notify: idle", func() { measureNotifyLoad(b, b.StartRedis(0), 1000) })
		runCase("10 jobs on three replicas, 20 ms link: start delay", func() { measureStartDelay(b, b.StartRedis(20*time.Millisecond), 10, time.Second) })
		runCase("takeover with the default lease of 10 s", func() { measureTakeover(b, b.StartRedis(0)) })
		runCase("switch of 50,000 keys on two replicas", func() { measureSwitch(b, b.StartRedis(0), false) })
		runCase("switch of 50,000 keys on two replicas, followed", func() { measureSwitch(b, b.StartRedis(0), true) })
		runCase("switch of 50,000 keys on two replicas, Cluster", func() { measureSwitch(b, b.StartCluster(0), false) })
		runCase("status page of 1,000 jobs", func() { measurePage(b, b.StartRedis(0), 1000) })
		runCase("status page of 10,000 jobs", func() { measurePage(b, b.StartRedis(0), 10_000) })
		if b.IncludesHuge {
			runCase("10,000 jobs on three replicas: idle", func() { measureIdleLoad(b, b.StartRedis(0), 10_000) })
		}
	})
}

// replicaSet is a group of daemons that share a jobs file.
type replicaSet struct {
	replicas []*servers.Preheat
	// reader reads their job records.
	reader   *runner.Runner
	jobsPath string
}

func newReplicaSet(b *harness.Bench, redis *harness.Redis, jobLines []string) *replicaSet {
	_, url := b.OpenDatabase()
	return openReplicaSet(b, b.WriteJobsFile(url, redis, jobLines...))
}

func openReplicaSet(b *harness.Bench, jobsPath string) *replicaSet {
	r := &replicaSet{jobsPath: jobsPath, reader: harness.MustGet(runner.Open(harness.MustGet(jobs.LoadConfig(jobsPath)), slog.Default()))}
	b.AddCleanup(r.close)
	return r
}

func (r *replicaSet) start(replicaCount int) {
	for range replicaCount {
		replica := harness.MustGet(servers.StartPreheat(nil, "serve", "--config", r.jobsPath, "--listen", "127.0.0.1:0"))
		r.replicas = append(r.replicas, replica)
		harness.MustGet(replica.WaitForLog("msg=ready"))
	}
}

func (r *replicaSet) close() {
	for _, replica := range r.replicas {
		replica.Kill()
	}
	r.replicas = nil
	r.reader.Close()
}

// waitForRecords waits until condition is true for the record of every job, and returns the records.
func (r *replicaSet) waitForRecords(condition func(state.Record) bool) []state.Record {
	mirror, allJobs := r.reader.Store.NewRecordMirror(), r.reader.GetConfig().Jobs
	for deadline := time.Now().Add(10 * time.Minute); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		harness.MustGet(mirror.Sync(context.Background()))
		var records []state.Record
		for _, job := range allJobs {
			record := harness.MustGet(mirror.Get(job.Name))
			if !condition(record) {
				break
			}
			records = append(records, record)
		}
		if len(records) == len(allJobs) {
			return records
		}
	}
	harness.Must(fmt.Errorf("timed out waiting for the jobs' records; log of the first replica:\n%s", r.replicas[0].Stderr()))
	return nil
}

func hasRun(record state.Record) bool { return record.LastSuccess != nil }

// formatSmallJob returns the YAML of a warm-up of ten keys.
func formatSmallJob(index int, trigger string) string {
	return fmt.Sprintf(`{name: job%d, query: "SELECT id FROM generate_series(1, 10) id", %s, warmup: {key: "job%d:{id}", ttl: 1h}}`, index, trigger, index)
}

// leapDaySchedule causes one run at startup, and has no slot during the benchmark.
const leapDaySchedule = `schedule: "0 0 29 2 *"`

func printResult(name, format string, args ...any) {
	fmt.Printf("  %-44s"+format+"\n", append([]any{name}, args...)...)
}
