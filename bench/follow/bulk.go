package main

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"time"

	"github.com/preheat/preheat/bench/harness"
	"github.com/preheat/preheat/internal/state"
)

func measureBulkUpdate(f *fixture) {
	f.setUpJob(`CREATE TABLE product AS SELECT id, md5(id::text) AS name, id % 1000 AS price FROM generate_series(1, 1000000) id; ALTER TABLE product ADD PRIMARY KEY (id)`,
		`{name: products, query: SELECT * FROM product, follow: true, warmup: {key: "product:{id}", ttl: 1h}}`)
	daemon := f.startDaemon()
	defer daemon.Kill()
	const update = "UPDATE product SET price = price + 1"
	harness.MustGet(f.db.Exec(update))
	start := time.Now()
	f.waitForStatus(daemon, func(status *state.FollowStatus) bool {
		return status.ReloadCounts["bulk"] > 0 && status.State == state.Following
	})
	followTime := time.Since(start)
	reloadTime := harness.MustGet(f.runner.Store.ReadJobRecord(context.Background(), "products")).LastSuccess.Ended.Sub(start)
	printResult("commit until every key is reloaded", "%.2f s", reloadTime.Seconds())
	printResult("until the job is ready again, after a SCAN", "%.2f s", followTime.Seconds())
	f.runCommand("verify", "products")

	if runtime.GOOS == "linux" {
		processStatus := string(harness.MustGet(os.ReadFile(fmt.Sprintf("/proc/%d/status", daemon.Pid()))))
		peakKilobytes := harness.MustGet(strconv.Atoi(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindStringSubmatch(processStatus)[1]))
		printResult("the daemon's peak resident memory", "%d MB", peakKilobytes*1024/1e6)
	}

	// The baseline's rows are as fresh as those of the reload, which costs PostgreSQL their hint bits.
	daemon.Kill()
	harness.MustGet(f.db.Exec(update))
	start = time.Now()
	f.runCommand("run", "products")
	runTime := time.Since(start)
	printResult("a whole run after the same UPDATE", "%.2f s; the reload takes %.2fx that, and readiness %.2fx",
		runTime.Seconds(), reloadTime.Seconds()/runTime.Seconds(), followTime.Seconds()/runTime.Seconds())
}
