package main

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/preheat/preheat/bench/harness"
)

const (
	latencySchema = `
CREATE TABLE artist AS SELECT id, 0 AS version FROM generate_series(0, 100000) id;
CREATE TABLE album AS SELECT id, id / 2 AS artist_id, md5(id::text) AS title, 0 AS version FROM generate_series(0, 200000) id;
ALTER TABLE artist ADD PRIMARY KEY (id); ALTER TABLE album ADD PRIMARY KEY (id); CREATE INDEX ON album (artist_id)`
	joinJob = `{name: albums, query: "SELECT a.id, title, r.version FROM album a JOIN artist r ON r.id = artist_id", follow: true,
   refresh: {key: "album:{id}"}}`
	// probeKey belongs to row 0 of both tables, which only the probe updates.
	probeKey      = "album:0"
	probeInterval = 5 * time.Millisecond
	targetRate    = 2000
	// unlimitedRate has pgbench commit as fast as it can.
	unlimitedRate = 0
)

func measureTableLatency(f *fixture) {
	f.setUpJob(latencySchema, `{name: albums, query: "SELECT id, title, version FROM album", follow: true, refresh: {key: "album:{id}"}}`)
	rates := []int{targetRate, 5000, unlimitedRate}
	daemon := f.startDaemon()
	for _, rate := range rates {
		f.measureLatency("preheat", "album", rate)
	}
	daemon.Kill()
	defer f.startRowCopier()()
	for _, rate := range rates {
		f.measureLatency("row copier", "album", rate)
	}
}

func measureJoinLatency(f *fixture) {
	f.setUpJob(latencySchema, joinJob)
	defer f.startDaemon().Kill()
	f.measureLatency("preheat, two keys a commit", "artist", targetRate)
}

// measureLatency times the commits of a probe while pgbench updates random other rows of table.
func (f *fixture) measureLatency(name, table string, rate int) {
	ctx := context.Background()
	harness.Must(f.redis.ConfigSet(ctx, "notify-keyspace-events", "K$").Err())
	subscription := f.redis.Subscribe(ctx, "__keyspace@0__:"+probeKey)
	defer subscription.Close()
	harness.MustGet(subscription.Receive(ctx))

	script := harness.MustGet(f.postgres.WriteFile("update.sql", []byte("\\set id random(1, 100000)\nUPDATE "+table+" SET version = version + 1 WHERE id = :id;\n")))
	args := []string{"-n", "-M", "prepared", "-c", "4", "-f", script, "-T", strconv.Itoa(int(duration.Seconds()))}
	if rate != unlimitedRate {
		args = append(args, "-R", strconv.Itoa(rate))
	}
	var output []byte
	done := make(chan error, 1)
	go func() {
		var err error
		output, err = f.postgres.NewCommand(ctx, filepath.Join(f.postgres.BinDirectory, "pgbench"), append(args, f.postgres.URL("postgres"))...).CombinedOutput()
		done <- err
	}()

	var latencies []time.Duration
	for ; len(done) == 0; time.Sleep(probeInterval) {
		var version int
		harness.Must(f.db.Get(&version, "UPDATE "+table+" SET version = version + 1 WHERE id = 0 RETURNING version"))
		committedAt := time.Now()
		for value := ""; !strings.HasSuffix(value, fmt.Sprintf(":%d}", version)); value = f.redis.Get(ctx, probeKey).Val() {
			harness.MustGet(subscription.ReceiveTimeout(ctx, time.Minute))
		}
		latencies = append(latencies, time.Since(committedAt))
	}
	if err := <-done; err != nil {
		harness.Must(fmt.Errorf("pgbench: %w\n%s", err, output))
	}
	slices.Sort(latencies)
	getMilliseconds := func(percentile int) float64 { return latencies[(len(latencies)-1)*percentile/100].Seconds() * 1000 }
	printResult(name, "%6s commits a second: p50 %.1f ms, p99 %.1f ms, max %.1f ms of %d probes",
		regexp.MustCompile(`tps = (\d+)`).FindSubmatch(output)[1], getMilliseconds(50), getMilliseconds(99), getMilliseconds(100), len(latencies))
}
