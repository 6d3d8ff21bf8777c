package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

const (
	// The application changes the first hotProductCount products. A collection of
	// all productCount is large enough to use a staging key.
	hotProductCount = 300
	productCount    = 1200
	// listingCount rows make three ranges at the rate of the job `listings`.
	listingCount  = 600
	shelfCount    = 150
	skuRowCount   = 1000
	stockRowCount = 100

	jitter    = 20 * time.Second
	filterKey = "bf:skus"
	// The application writes cliffKeyCount pages with one expiry, for the spread job to flatten.
	cliffKeyCount  = 200
	cliffLimit     = 40
	spreadDuration = time.Minute
)

var schema = fmt.Sprintf(`
CREATE TABLE products AS SELECT id, 0 AS version, true AS listed FROM generate_series(1, %d) id;
CREATE TABLE skus (sku text PRIMARY KEY);
ALTER TABLE products ADD PRIMARY KEY (id);
ANALYZE products;
CREATE TABLE stock AS SELECT id, 0 AS quantity FROM generate_series(1, %d) id;
CREATE TABLE rates AS SELECT id, id AS rate FROM generate_series(1, %d) id;
CREATE TABLE offers (id int PRIMARY KEY, price int NOT NULL);
-- The result type is fixed: PostgreSQL fails a call of a SETOF offers function that overlaps a migration.
CREATE FUNCTION list_offers() RETURNS TABLE (id int, price text) STABLE LANGUAGE plpgsql
AS 'BEGIN RETURN QUERY SELECT offers.id, offers.price::text FROM offers; END'`,
	productCount, stockRowCount, rateRowCount) + tariffSchema

var (
	hotProductsQuery = fmt.Sprintf("SELECT id, version, id %% %d AS shelf FROM products WHERE listed AND id <= %d ORDER BY id", shelfCount, hotProductCount)
	listingsQuery    = fmt.Sprintf("SELECT p.id, v.version FROM products p JOIN products v USING (id) WHERE p.listed AND p.id <= %d", listingCount)
	vouchersQuery    = fmt.Sprintf("SELECT generate_series(1, %d) AS id, 50 AS quantity", voucherRowCount)
)

type period struct{ start, end time.Time }

func (p period) overlaps(other period) bool {
	return !p.start.After(other.end) && !other.start.After(p.end)
}

// calendar holds the times that the jobs and the checks share.
type calendar struct {
	// sale is open from the start. evening contains the time at which an unadjusted TTL would end.
	sale, evening period
	cliff         time.Time
}

func newCalendar() calendar {
	now := time.Now().UTC().Truncate(time.Second)
	const day = 24 * time.Hour
	return calendar{
		sale:    period{now.Add(-time.Minute), now.Add(3 * day)},
		evening: period{now.Add(day), now.Add(4 * day)},
		cliff:   now.Add(5 * day),
	}
}

func (p period) formatEvent() string {
	return fmt.Sprintf("{start: %q, duration: %v, lead: 1m}", p.start.Add(time.Minute).Format(time.RFC3339), p.end.Sub(p.start)-time.Minute)
}

// renderJobsFile defines frequently scheduled jobs for faults to interrupt, and healOnlyJobs, in whose keys no
// later slot hides the effect of a fault. The rates make a run last about half a second,
// apart from that of `listings`, which is read in ranges.
func renderJobsFile(c calendar, redisSettings string, settle bool) []byte {
	return fmt.Appendf(nil, configHeader+`
x-warm: &warm {ttl: 2d, jitter: %[2]v, settle: %[3]t}
x-hot: &hot %[4]s
jobs:
  - {name: items, query: *hot, rate: 1500, schedule: "@every 2s", event: %[6]s,
     warmup: {<<: *warm, key: "item:{id}"}}
  - {name: cards, query: *hot, rate: 1500, event: %[7]s,
     warmup: {<<: *warm, key: "card:{id}", type: hash}}
  - {name: shelves, query: *hot, rate: 1500, schedule: "@yearly", event: %[6]s,
     warmup: {<<: *warm, key: "shelf:{shelf}", type: zset, member: id, score: version}}
  - {name: listings, query: %[13]q, rate: 230, schedule: "@every 6s", event: %[6]s,
     warmup: {<<: *warm, key: "listing:{id}"}}
  - {name: stock, query: "SELECT id, quantity FROM stock ORDER BY id", rate: 300, schedule: "@every 5s", event: %[7]s,
     warmup: {key: "stock:{id}", value: quantity, ttl: 2d, jitter: %[2]v, overwrite: false}}
  - {name: prices, query: *hot, rate: 700, schedule: "@every 3s",
     refresh: {key: "price:{id}", value: version}}
  - {name: feed, query: "SELECT id || ':' || version AS entry FROM products WHERE listed ORDER BY id", rate: 3500, schedule: "@every 2s",
     refresh: {key: feed, type: list, member: entry}}
  - {name: skus, query: SELECT sku FROM skus, rate: 4000, schedule: "@every 3s",
     bloom: {key: %[10]q, format: bitmap, capacity: 20000}}
  - {name: pages, schedule: "@every 2s",
     spread: {match: "page:*", over: %[11]v, limit: %[12]d}}

  - {name: offers, query: SELECT * FROM offers ORDER BY id, rate: 1000, schedule: "@yearly",
     warmup: {key: "offer:{id}", ttl: %[8]v, jitter: %[2]v}}
  - {name: offer-prices, query: "SELECT id, price FROM list_offers()", rate: 1000, schedule: "@yearly",
     refresh: {key: "offer-price:{id}", value: price}}
  - {name: rankings, query: "SELECT id, id %% %[9]d AS ranking, price::float8 AS score FROM offers", rate: 1000, schedule: "@yearly",
     warmup: {key: "ranking:{ranking}", type: zset, member: id, score: score, ttl: 2d}}
  - {name: vouchers, query: %[5]q,
     warmup: {key: "voucher:{id}", value: quantity, ttl: 2d, overwrite: false}}
`+ratesJob+tariffsJob+likesJob, redisSettings, jitter, settle, hotProductsQuery, vouchersQuery, c.evening.formatEvent(), c.sale.formatEvent(),
		offerTTL, rankingCount, filterKey, spreadDuration, cliffLimit, listingsQuery)
}

// configHeader is a format whose first argument is the rest of `redis:`.
const configHeader = `
postgres: {url: "${DATABASE_URL}"}
redis: {url: "${REDIS_URL}"%[1]s}
lease: 1s
max_concurrent: 12`

const ratesJob = `  - {name: rates, query: "SELECT id, rate FROM rates", schedule: "@every 2s", refresh: {key: "rate:v1:{id}", value: rate}}`

func writeConfigs(directory string, c calendar, redisSettings string, settle bool) (configPaths, error) {
	paths := configPaths{filepath.Join(directory, "jobs.yaml"), filepath.Join(directory, "unlimited.yaml"), filepath.Join(directory, "second.yaml")}
	rateLimited := append(renderJobsFile(c, redisSettings, settle), followedJobsYAML...)
	return paths, errors.Join(
		os.WriteFile(paths.rateLimited, rateLimited, 0o600),
		os.WriteFile(paths.unlimited, regexp.MustCompile(` rate: \d+,`).ReplaceAll(rateLimited, nil), 0o600),
		os.WriteFile(paths.second, fmt.Appendf(nil, configHeader+"\njobs:\n%s", redisSettings, strings.Replace(ratesJob, ":v1:", ":v2:", 1)), 0o600),
	)
}

// The jobs by name. Those in healOnlyJobs run only after Redis has lost their keys.
var (
	frequentJobs = []string{"items", "stock", "prices", "feed", "skus", "pages"}
	healOnlyJobs = []string{"cards", "shelves"}
	// continuouslyWrittenJobs have rows that the application changes all the time, so they are GO only after a repair.
	continuouslyWrittenJobs = []string{"items", "cards", "shelves", "listings", "prices", "feed", "skus"}
	// idleJobs have rows that only faults change, so after recovery they must equal their queries.
	idleJobs = []string{"offers", "offer-prices", "rankings", "rates"}
)

func formatItemKey(id int) string    { return fmt.Sprint("item:", id) }
func formatCardKey(id int) string    { return fmt.Sprint("card:", id) }
func formatShelfKey(id int) string   { return fmt.Sprint("shelf:", id%shelfCount) }
func formatListingKey(id int) string { return fmt.Sprint("listing:", id) }
func formatPriceKey(id int) string   { return fmt.Sprint("price:", id) }
func formatStockKey(id int) string   { return fmt.Sprint("stock:", id) }
func formatPageKey(id int) string    { return fmt.Sprint("page:", id) }
