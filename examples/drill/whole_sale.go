package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/reader"
)

const (
	dealCount, unitsPerDeal = 50, 200
	buyerCount              = 20
	// purchaseInterval makes the stock last for several write-backs.
	purchaseInterval             = 5 * time.Millisecond
	usualPrice, salePrice        = "100", "60"
	saleDelay, wholeSaleDuration = 5 * time.Second, 8 * time.Second
	saleWaitTimeout              = 30 * time.Second
)

const dealsSchema = `CREATE TABLE deals (sku int PRIMARY KEY, price int, sale_price int, sale tstzrange, stock int CHECK (stock >= 0));
INSERT INTO deals SELECT generate_series(1, %d), %s, %s, '[%s,%s)', %d`

const dealsJobsFile = `postgres: {url: "${DATABASE_URL}"}
redis: {url: "${REDIS_URL}"}
lease: 1s
jobs:
  - name: prices
    query: SELECT sku, CASE WHEN sale @> $1::timestamptz THEN sale_price ELSE price END AS price FROM deals
    params: {as_of: {from: effective_time}}
    event: {start: %q, duration: %v, lead: 1m}
    warmup: {key: "price:{sku}", value: price, ttl: 1h}
  - name: stock
    query: SELECT sku, stock FROM deals
    counter: {key: "stock:{sku}", value: stock, table: deals, every: 200ms, after_loss: stop}
`

// runWholeSale runs a sale from its preload to its end on two daemons, and kills the one that writes the stock back.
func (f *drillFixture) runWholeSale() []reportRow {
	start := time.Now().Add(saleDelay).Truncate(time.Second)
	end := start.Add(wholeSaleDuration)
	daemons := f.startSaleDaemons(start, end)
	f.waitUntil("the preload", func() bool { return f.countDealKeys("price:", usualPrice) == dealCount })
	f.waitUntil("the seeding", func() bool { return f.countDealKeys("stock:", fmt.Sprint(unitsPerDeal)) == dealCount })
	switchDelay := f.measureSwitch(start, salePrice)

	var soldCount int64
	var buyers errgroup.Group
	buyers.Go(func() (err error) {
		soldCount, err = f.buyAllUnits()
		return err
	})
	f.waitUntil("the first write-back", func() bool { return f.readTableStock() < dealCount*unitsPerDeal })
	f.killCounterLeader(daemons)
	unsoldAtKill := f.readTableStock()
	f.recordError(buyers.Wait())
	f.waitUntil("the write-back", func() bool { return f.readTableStock() <= dealCount*unitsPerDeal-soldCount })
	switchBackDelay := f.measureSwitch(end, usualPrice)

	tableStock, totalText := f.readTableStock(), humanize.Comma(dealCount*unitsPerDeal)
	return []reportRow{
		buildSwitchRow("A whole sale: prices switch", switchDelay),
		{
			"  it sells out, and its leader is killed", "", fmt.Sprintf("%s of %s sold", humanize.Comma(soldCount), totalText),
			"all, and no more", soldCount == dealCount*unitsPerDeal && unsoldAtKill > 0,
		},
		{"  stock is written back", "", fmt.Sprint(tableStock, " left in PostgreSQL"), "start less sales", tableStock == dealCount*unitsPerDeal-soldCount},
		buildSwitchRow("  prices switch back", switchBackDelay),
	}
}

func buildSwitchRow(scenario string, delay time.Duration) reportRow {
	return reportRow{scenario, "", fmt.Sprintf("after %d ms", delay.Milliseconds()), "0 to 1 s", delay >= 0 && delay <= time.Second}
}

func (f *drillFixture) startSaleDaemons(start, end time.Time) (daemons []*servers.Preheat) {
	f.runSQL(fmt.Sprintf(dealsSchema, dealCount, usualPrice, salePrice, start.Format(time.RFC3339), end.Format(time.RFC3339), unitsPerDeal))
	directory, err := os.MkdirTemp("", "preheat-sale-")
	if !f.recordError(err) {
		return nil
	}
	f.addCleanup(func() { os.RemoveAll(directory) })
	jobsPath := filepath.Join(directory, "jobs.yaml")
	f.recordError(os.WriteFile(jobsPath, fmt.Appendf(nil, dealsJobsFile, start.Format(time.RFC3339), end.Sub(start)), 0o600))
	f.runSQL(f.runCommand("setup", "--config", jobsPath))
	for range 2 {
		if daemon, err := servers.StartPreheat(f.env, "serve", "--config", jobsPath, "--listen", "127.0.0.1:0"); f.recordError(err) {
			f.addCleanup(daemon.Kill)
			daemons = append(daemons, daemon)
		}
	}
	return daemons
}

func (f *drillFixture) waitUntil(description string, condition func() bool) {
	for started := time.Now(); f.err == nil && !condition(); f.sleepFor(2 * time.Millisecond) {
		if time.Since(started) > saleWaitTimeout {
			f.recordError(fmt.Errorf("timed out waiting for %s", description))
		}
	}
}

func (f *drillFixture) countDealKeys(prefix, expectedValue string) (keyCount int) {
	keys := make([]string, dealCount)
	for i := range keys {
		keys[i] = fmt.Sprint(prefix, i+1)
	}
	values, err := f.cache.MGet(f.ctx, keys...).Result()
	f.recordError(err)
	for _, value := range values {
		if value == expectedValue {
			keyCount++
		}
	}
	return keyCount
}

// measureSwitch returns how long after moment all keys had price. It is negative if any had it earlier.
func (f *drillFixture) measureSwitch(moment time.Time, price string) (delay time.Duration) {
	f.waitUntil("the price "+price, func() bool {
		keyCount := f.countDealKeys("price:", price)
		delay = time.Since(moment)
		return keyCount == dealCount || keyCount > 0 && delay < 0
	})
	return delay
}

func (f *drillFixture) readTableStock() (stock int64) {
	f.recordError(f.db.QueryRowContext(f.ctx, "SELECT sum(stock) FROM deals").Scan(&stock))
	return stock
}

func (f *drillFixture) killCounterLeader(daemons []*servers.Preheat) {
	index := slices.IndexFunc(daemons, func(daemon *servers.Preheat) bool { return strings.Contains(daemon.Stderr(), "writing counters back") })
	if index < 0 {
		f.recordError(errors.New("no daemon writes the stock back"))
		return
	}
	daemons[index].Kill()
}

// buyAllUnits has each buyer buy until every deal is sold out.
func (f *drillFixture) buyAllUnits() (int64, error) {
	stock, err := reader.NewCounter[int](f.cache, reader.CounterOptions{Key: "stock:{sku}"})
	if err != nil {
		return 0, err
	}
	var soldCount atomic.Int64
	var buyers errgroup.Group
	for range buyerCount {
		buyers.Go(func() error {
			for sku := 1; sku <= dealCount; time.Sleep(purchaseInterval) {
				switch _, err := stock.Take(f.ctx, sku, 1); {
				case err == nil:
					soldCount.Add(1)
				case errors.Is(err, reader.ErrInsufficient):
					sku++
				default:
					return err
				}
			}
			return nil
		})
	}
	err = buyers.Wait()
	return soldCount.Load(), err
}
