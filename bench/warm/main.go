// Command warm compares warm-up, refresh and verify with equivalent scripts.
package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	neturl "net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/preheat/preheat/bench/harness"
)

func main() {
	switch args := append(os.Args[1:], ""); args[0] {
	case "script":
		harness.Must(runScript(args[1], args[2], args[3], args[4], args[5]))
	case "library":
		runThroughLibrary(args[1])
	case "daemon":
		runThroughDaemon(args[1], os.Args[3:])
	default:
		runCases()
	}
}

func runCases() {
	harness.Main(func(b *harness.Bench) {
		w := &bench{Bench: b, localRedis: b.StartRedis(0)}
		w.runStringCases()
		w.runQueryCases()
		w.runMemoryCases()
		w.runShapeCases()
		w.runRefreshCases()
		w.runInterfaceCases()
		w.runLatencyCases()
	})
}

type bench struct {
	*harness.Bench
	localRedis *harness.Redis
}

// createProducts creates a table of rowCount rows, and returns its name.
func (b *bench) createProducts(rowCount int) string {
	name := fmt.Sprintf("products_%d", rowCount)
	b.CreateTable(name, fmt.Sprintf(`
		SELECT g::bigint AS id, 'SKU-' || lpad(g::text, 9, '0') AS sku, 'Product ' || md5(g::text) AS name,
		       ((g * 7919::bigint) %% 100000 / 100.0)::numeric(10,2) AS price, g %% 500 AS stock, g %% 7 <> 0 AS active,
		       timestamptz '2026-01-01 00:00Z' + g * interval '7 s' AS updated_at, repeat(md5((g * 3)::text), 3) AS description
		FROM generate_series(1, %d) g`, rowCount), "id")
	return name
}

func (b *bench) getDatabaseURL() string {
	_, url := b.OpenDatabase()
	return url
}

// newPreheatCandidate runs subcommand on one job. kind is the YAML of the job's kind.
func (b *bench) newPreheatCandidate(name, url string, redis *harness.Redis, query, kind string, subcommand ...string) harness.Candidate {
	file := b.WriteJobsFile(url, redis, fmt.Sprintf("{name: bench, query: %q, %s}", query, kind))
	candidate := harness.Candidate{Name: name, Command: harness.BuildPreheatCommand(file, append(subcommand, "bench", "--json")...)}
	if subcommand[0] == "run" {
		candidate.Before = redis.Flush
		candidate.After = func(sample *harness.Sample) {
			result := sample.ParseResult()
			sample.Details = fmt.Sprintf("%d keys, %d written", result.KeyCount, result.WrittenCount)
		}
	}
	return candidate
}

func (b *bench) newScriptCandidate(url string, redis *harness.Redis, shape, query string) harness.Candidate {
	return harness.Candidate{
		Name:    "Go script",
		Command: harness.BuildSelfCommand("script", url, redis.Settings.URL, string(redis.Settings.Mode), shape, query),
		Before:  redis.Flush,
	}
}

// newPipeCandidate has PostgreSQL render the Redis protocol, and redis-cli stream it.
func (b *bench) newPipeCandidate(url string, redis *harness.Redis, query string) harness.Candidate {
	sql := b.WriteFile("pipe.sql", fmt.Sprintf(`
		SELECT format(E'*5\r\n$3\r\nSET\r\n$%%s\r\n%%s\r\n$%%s\r\n%%s\r\n$2\r\nEX\r\n$4\r\n%%s\r',
		              octet_length(key), key, octet_length(value), value, 3600 + (random() * 720)::int)
		FROM (SELECT 'product:' || id AS key, row_to_json(r)::text AS value FROM (%s) r OFFSET 0) rendered`, query))
	return harness.Candidate{
		Name: "psql pipe",
		Command: []string{"sh", "-c", `psql "$0" -AtXq -v FETCH_COUNT=10000 -f "$1" | redis-cli -p "$2" --pipe`,
			url, sql, fmt.Sprint(redis.Port)},
		Before: redis.Flush,
	}
}

const stringWarmup = `warmup: {key: "product:{id}", ttl: 1h}`

func (b *bench) compareStringWarmups(title, table string, rowCount int, customize func(*harness.Candidate)) {
	query := "SELECT * FROM " + table
	candidates := []harness.Candidate{
		b.newPipeCandidate(b.getDatabaseURL(), b.localRedis, query),
		b.newScriptCandidate(b.getDatabaseURL(), b.localRedis, "string", query),
		b.newPreheatCandidate("preheat", b.getDatabaseURL(), b.localRedis, query, stringWarmup, "run"),
	}
	if rowCount > 1_000_000 {
		candidates = slices.Delete(candidates, 1, 2) // the script would take minutes
	}
	for i := range candidates {
		after := candidates[i].After
		candidates[i].After = func(sample *harness.Sample) {
			// Settling may drop the few rows that change twice.
			if keyCount := harness.MustGet(b.localRedis.DBSize(context.Background()).Result()); keyCount < int64(rowCount)*9/10 {
				harness.Must(fmt.Errorf("%s wrote %d of %d keys", candidates[i].Name, keyCount, rowCount))
			}
			if after != nil {
				after(sample)
			}
		}
		if customize != nil {
			customize(&candidates[i])
		}
	}
	defer b.startUpdates(table, rowCount)()
	b.Compare(title, b.localRedis, candidates...)
}

func (b *bench) runStringCases() {
	sizes := []int{100, 1_000_000}
	if b.IncludesHuge {
		sizes = append(sizes, 10_000_000)
	}
	for _, rowCount := range sizes {
		if title := fmt.Sprintf("warm-up, %d rows", rowCount); b.IsSelected(title) {
			b.compareStringWarmups(title, b.createProducts(rowCount), rowCount, nil)
		}
	}
	if title := "an application's GET during a warm-up of 1000000 rows"; b.IsSelected(title) {
		b.compareStringWarmups(title, b.createProducts(1_000_000), 1_000_000, b.addGetLatencyProbe)
	}
	if title := "warm-up, 10000 values of 50 KB"; b.IsSelected(title) {
		b.CreateTable("pages", "SELECT g AS id, 0 AS stock, repeat(md5(g::text), 1600) AS body FROM generate_series(1, 10000) g", "id")
		b.compareStringWarmups(title, "pages", 10_000, nil)
	}
}

// Each name in shapes is a value of runScript's parameter shape. The script expects the columns id, member and extra.
var shapes = []struct{ name, columns, settings string }{
	{"hash", "*", "type: hash"},
	{"fields", "id % $GROUPS AS id, sku AS member, price AS extra", "type: hash, field: member, value: extra"},
	{"set", "id % $GROUPS AS id, sku AS member", "type: set, member: member"},
	{"list", "id % $GROUPS AS id, sku AS member", "type: list, member: member"},
	{"zset", "id % $GROUPS AS id, sku AS member, price AS extra", "type: zset, member: member, score: extra"},
	{"array", "id % $GROUPS AS id, sku, name, price", "type: array"},
}

func (b *bench) runShapeCases() {
	for _, shape := range shapes {
		for _, size := range []struct{ rows, keys int }{{100, 10}, {1_000_000, 20_000}, {1_000_000, 1}} {
			if shape.name == "hash" && size.keys == 1 {
				continue
			} else if shape.name == "hash" {
				size.keys = size.rows
			}
			title := fmt.Sprintf("shape %s, %d rows in %d keys", shape.name, size.rows, size.keys)
			if !b.IsSelected(title) {
				continue
			}
			query := "SELECT " + strings.ReplaceAll(shape.columns, "$GROUPS", fmt.Sprint(size.keys)) + " FROM " + b.createProducts(size.rows)
			b.Compare(title, b.localRedis, b.newScriptCandidate(b.getDatabaseURL(), b.localRedis, shape.name, query),
				b.newPreheatCandidate("preheat", b.getDatabaseURL(), b.localRedis, query, `warmup: {key: "product:{id}", ttl: 1h, `+shape.settings+`}`, "run"))
		}
	}
}

// withoutFlush makes candidate run on the keys of the preceding candidate.
func withoutFlush(candidate harness.Candidate) harness.Candidate {
	candidate.Before = nil
	return candidate
}

func (b *bench) runRefreshCases() {
	for _, rowCount := range []int{100, 1_000_000} {
		newCandidate := func(name, kind string, subcommand ...string) harness.Candidate {
			return b.newPreheatCandidate(name, b.getDatabaseURL(), b.localRedis, "SELECT * FROM "+b.createProducts(rowCount), kind, subcommand...)
		}
		if title := fmt.Sprintf("refresh, %d rows", rowCount); b.IsSelected(title) {
			const kind = `refresh: {key: "product:{id}"}`
			b.Compare(title, b.localRedis, b.newScriptCandidate(b.getDatabaseURL(), b.localRedis, "permanent", "SELECT * FROM "+b.createProducts(rowCount)),
				newCandidate("preheat, full load", kind, "run"), withoutFlush(newCandidate("preheat, nothing changed", kind, "run")))
		}
		if title := fmt.Sprintf("verify, %d rows", rowCount); b.IsSelected(title) {
			b.Compare(title, b.localRedis, newCandidate("warm-up", stringWarmup, "run"), newCandidate("verify", stringWarmup, "verify"),
				newCandidate("verify --sample 1000", stringWarmup, "verify", "--sample", "1000"),
				withoutFlush(newCandidate("run --keys-file, 300 keys", stringWarmup, "run", "--keys-file", b.writeKeysFile(rowCount))))
		}
	}
}

func (b *bench) writeKeysFile(rowCount int) string {
	var text strings.Builder
	for range 300 {
		fmt.Fprintf(&text, "product:%d\n", 1+rand.IntN(rowCount))
	}
	return b.WriteFile("keys.txt", text.String())
}

// runLatencyCases adds the same latency to PostgreSQL and Redis.
func (b *bench) runLatencyCases() {
	for _, cluster := range []bool{false, true} {
		for _, roundTrip := range []time.Duration{0, time.Millisecond, 20 * time.Millisecond} {
			titlePrefix := fmt.Sprintf("%d ms link", roundTrip.Milliseconds())
			startRedis := b.StartRedis
			if cluster {
				titlePrefix, startRedis = "Cluster, "+titlePrefix, b.StartCluster
			} else if roundTrip == 0 {
				continue
			}
			b.compareWithLatency(titlePrefix, roundTrip, startRedis)
		}
	}
}

func (b *bench) compareWithLatency(titlePrefix string, roundTrip time.Duration, startRedis func(time.Duration, ...string) *harness.Redis) {
	var redis *harness.Redis
	for _, rowCount := range []int{100, 1_000_000} {
		title := fmt.Sprintf("%s, %d rows", titlePrefix, rowCount)
		if !b.IsSelected(title) {
			continue
		}
		if redis == nil {
			redis = startRedis(roundTrip)
		}
		address := harness.MustGet(neturl.Parse(b.getDatabaseURL()))
		address.Host = b.AddLatency(address.Host, roundTrip)
		url, query := address.String(), "SELECT * FROM "+b.createProducts(rowCount)
		const refresh = `refresh: {key: "product:{id}"}`
		b.Compare(title, redis, b.newScriptCandidate(url, redis, "string", query),
			b.newPreheatCandidate("warm-up", url, redis, query, stringWarmup, "run"),
			b.newPreheatCandidate("verify", url, redis, query, stringWarmup, "verify"),
			b.newPreheatCandidate("refresh", url, redis, query, refresh, "run"),
			withoutFlush(b.newPreheatCandidate("refresh, nothing changed", url, redis, query, refresh, "run")))
		redis.Flush()
	}
}
