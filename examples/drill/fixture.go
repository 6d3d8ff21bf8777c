package main

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/test/servers"
)

const (
	shopCount   = 3
	shopPackage = "github.com/preheat/preheat/examples/shop"
)

// drillFixture holds the servers and processes of the drill. Its methods record the first
// error in err and continue, so that a scenario needs no error checks.
type drillFixture struct {
	ctx context.Context
	err error

	redis    *servers.Redis
	cache    *redis.Client
	db       *sql.DB
	shops    []*servers.Process
	http     *http.Client
	env      []string
	daemon   *servers.Preheat
	cleanups []func()

	coldSale, preloadedSale measurement
}

// recordError keeps the first error, and reports whether there has been none.
func (f *drillFixture) recordError(err error) bool {
	f.err = cmp.Or(f.err, f.ctx.Err(), err)
	return f.err == nil
}

func (f *drillFixture) sleepFor(d time.Duration) { f.recordError(retry.Sleep(f.ctx, d)) }

func (f *drillFixture) addCleanup(cleanup func()) { f.cleanups = append(f.cleanups, cleanup) }

func (f *drillFixture) close() {
	f.stopDaemon()
	for _, cleanup := range slices.Backward(f.cleanups) {
		cleanup()
	}
}

func (f *drillFixture) startServers() {
	shopDir := f.runGo("list", "-f", "{{.Dir}}", shopPackage)
	if _, err := servers.BuildBinary(); !f.recordError(err) {
		return
	}
	pg, err := servers.StartPostgres("-c", "max_connections=150")
	if err == nil {
		f.addCleanup(pg.Close)
		f.redis, err = servers.StartRedis()
	}
	if err != nil {
		f.recordError(err)
		return
	}
	f.addCleanup(f.redis.Close)
	logging.Disable() // Redis is going to be killed on purpose
	f.cache = redis.NewClient(&redis.Options{Addr: f.redis.Addr()})
	f.env = []string{
		"DATABASE_URL=" + pg.URL("postgres"), "REDIS_URL=" + f.redis.URL(), "PREHEAT_CONFIG=" + filepath.Join(shopDir, "jobs.yaml"),
	}
	if f.db, err = sql.Open("postgres", pg.URL("postgres")); !f.recordError(err) {
		return
	}
	schema, err := os.ReadFile(filepath.Join(shopDir, "schema.sql"))
	f.recordError(err)
	f.runSQL(string(schema))
	f.startShops()
}

func (f *drillFixture) startShops() {
	dir, err := os.MkdirTemp("", "preheat-shop-")
	if !f.recordError(err) {
		return
	}
	f.addCleanup(func() { os.RemoveAll(dir) })
	program := filepath.Join(dir, "shop")
	f.runGo("build", "-buildvcs=false", "-o", program, shopPackage)
	for len(f.shops) < shopCount && f.err == nil {
		shop, err := servers.NewProcess(false)
		if f.recordError(err) {
			f.addCleanup(shop.Close)
			f.recordError(shop.Start(shop.CheckListening, "env", slices.Concat(f.env, []string{program, "-listen", shop.Addr()})...))
			f.shops = append(f.shops, shop)
		}
	}
	f.http = &http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{MaxIdleConnsPerHost: clientCount, DisableCompression: true}}
	// Open the connections now, so that no scenario's latency includes them.
	f.measureTraffic(traffic{route: "plain", requestCount: 2 * clientCount, nextID: pickAbsentID})
}

func (f *drillFixture) runGo(args ...string) string {
	output, err := exec.CommandContext(f.ctx, "go", args...).CombinedOutput()
	if err != nil {
		f.recordError(fmt.Errorf("go %s: %w\n%s", args[0], err, output))
	}
	// Download messages precede the result.
	lines := strings.Split(strings.TrimSpace(string(output)), "\n")
	return lines[len(lines)-1]
}

func (f *drillFixture) runSQL(statements string) {
	_, err := f.db.ExecContext(f.ctx, statements)
	f.recordError(err)
}

// resetCache stops the daemon and flushes Redis.
func (f *drillFixture) resetCache() {
	f.stopDaemon()
	f.recordError(f.cache.FlushAll(f.ctx).Err())
}

// runCommand runs a preheat subcommand that must succeed.
func (f *drillFixture) runCommand(args ...string) (stdout string) {
	p, err := servers.StartPreheat(f.env, args...)
	if !f.recordError(err) {
		return ""
	}
	if p.Wait() != 0 {
		f.recordError(fmt.Errorf("preheat %s failed:\n%s", strings.Join(args, " "), p.Stderr()))
	}
	return p.Stdout()
}

// startDaemon returns once the scheduled jobs have warmed the catalogue.
func (f *drillFixture) startDaemon() {
	var err error
	if f.daemon, err = servers.StartPreheat(f.env, "serve", "--listen", "127.0.0.1:0"); !f.recordError(err) {
		return
	}
	if _, cachedRatio := f.waitUntilWarm(catalogue, 30*time.Second); cachedRatio < 1 {
		f.recordError(fmt.Errorf("the daemon did not warm the catalogue:\n%s", f.daemon.Stderr()))
	}
}

func (f *drillFixture) stopDaemon() {
	if f.daemon != nil {
		f.daemon.Kill()
		f.daemon = nil
	}
}

// waitUntilWarm waits until every product has a key, or until timeout. cachedRatio is the fraction that has one.
func (f *drillFixture) waitUntilWarm(products idRange, timeout time.Duration) (elapsed time.Duration, cachedRatio float64) {
	startTime := time.Now()
	for ; f.err == nil; f.sleepFor(50 * time.Millisecond) {
		// EXISTS on all keys blocks Redis, so poll DBSIZE until the keys can be complete.
		isTimedOut := time.Since(startTime) >= timeout
		if !isTimedOut && f.cache.DBSize(f.ctx).Val() < products.countIDs() {
			continue
		}
		cachedCount, err := f.cache.Exists(f.ctx, products.listKeys()...).Result()
		if cachedRatio = float64(cachedCount) / float64(products.countIDs()); !f.recordError(err) || cachedRatio == 1 || isTimedOut {
			break
		}
	}
	return time.Since(startTime), cachedRatio
}

func formatProductKey(id int64) string { return "product:" + strconv.FormatInt(id, 10) }
