package main

import (
	"fmt"
	"io"
	"net/http"
	"regexp"
	"runtime"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/preheat/preheat/bench/harness"
	"github.com/preheat/preheat/internal/human"
)

const (
	// pageRefreshInterval is that of the page's script. refreshCount of them include two refreshes of the key samples of 10,000 jobs.
	pageRefreshInterval = 3 * time.Second
	refreshCount        = 8
)

var listenAddressPattern = regexp.MustCompile(`msg=listening addr=(\S+)`)

// measurePage measures the status page of one daemon whose jobs have all run, against a request for its stylesheet.
func measurePage(b *harness.Bench, redis *harness.Redis, jobCount int) {
	const requestCount, requestInterval = 12, 250 * time.Millisecond
	r := newReplicaSet(b, redis, formatSmallJobs(jobCount))
	defer r.close()
	r.start(1)
	r.waitForRecords(hasRun)
	baseURL := "http://" + listenAddressPattern.FindStringSubmatch(r.replicas[0].Stderr())[1]
	fetchPath := func(path string) (elapsed time.Duration, byteCount int64) {
		start := time.Now()
		response, err := http.Get(baseURL + path)
		harness.Must(err)
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			harness.Must(fmt.Errorf("GET %s: %s", path, response.Status))
		}
		byteCount = harness.MustGet(io.Copy(io.Discard, response.Body))
		return time.Since(start), byteCount
	}
	measureCPUPercent := func(work func()) float64 {
		cpuBefore, start := r.getCPUTime(), time.Now()
		work()
		return 100 * float64(r.getCPUTime()-cpuBefore) / float64(time.Since(start))
	}
	idlePercent := measureCPUPercent(func() { time.Sleep(2 * pageRefreshInterval) })
	elapsed, _ := fetchPath("/")
	printResult("first view", "%s", human.FormatDuration(elapsed))
	polledPercent := measureCPUPercent(func() {
		for range refreshCount {
			time.Sleep(pageRefreshInterval)
			fetchPath("/")
		}
	})
	if runtime.GOOS == "linux" {
		printResult("daemon's CPU with the page open", "%.1f%% of a core, against %.1f%% with it closed", polledPercent, idlePercent)
	}
	for _, path := range []string{"/?asset=page.css", "/", "/?q=job77:7", "/?job=job77"} {
		var durations []time.Duration
		var byteCount int64
		for range requestCount {
			elapsed, byteCount = fetchPath(path)
			durations = append(durations, elapsed)
			time.Sleep(requestInterval)
		}
		slices.Sort(durations)
		printResult(path, "p50 %s, max %s, %s", human.FormatDuration(durations[requestCount/2]), human.FormatDuration(durations[requestCount-1]), humanize.Bytes(uint64(byteCount)))
	}
}
