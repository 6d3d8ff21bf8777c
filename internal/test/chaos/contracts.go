package main

import (
	"fmt"
	"maps"
	"time"

	"github.com/lib/pq"

	"github.com/preheat/preheat/internal/filter"
	"github.com/preheat/preheat/internal/format"
)

const (
	// secondRatesJob identifies the job `rates` of the second jobs file.
	secondRatesJob = "rates (second file)"
	// minGuardTTL is the TTL above which a refresh key counts as permanent: a run sets one while it settles the key.
	minGuardTTL = 100 * 365 * 24 * time.Hour
)

// buildContracts returns the contract of each job that writes its query's rows to keys.
func (s *suiteFixture) buildContracts(c calendar) map[string]keyContract {
	isPermanent := func(expiry time.Time) bool { return expiry.IsZero() || time.Until(expiry) > minGuardTTL }
	expiresAfter := func(end time.Time) func(time.Time) bool {
		return func(expiry time.Time) bool { return !expiry.Before(end) }
	}
	hotProducts := " FROM (" + hotProductsQuery + ") q"
	const sortedSetElements = `string_agg(id || '=' || %[1]s, ' ' ORDER BY (id || '=' || %[1]s) COLLATE "C")`
	return map[string]keyContract{
		"items": {
			"SELECT 'item:' || id, row_to_json(q)" + hotProducts,
			listKeys("item:", 1, hotProductCount), readStringValue, expiresAfter(c.evening.end),
		},
		"cards": {
			"SELECT 'card:' || id, format('id=%s shelf=%s version=%s', id, shelf, version)" + hotProducts,
			listKeys("card:", 1, hotProductCount), readHashValue, expiresAfter(c.sale.end),
		},
		"shelves": {
			"SELECT 'shelf:' || shelf, " + fmt.Sprintf(sortedSetElements, "version") + hotProducts + " GROUP BY shelf",
			listKeys("shelf:", 0, shelfCount-1), readSortedSetValue, expiresAfter(c.evening.end),
		},
		"listings": {
			"SELECT 'listing:' || id, row_to_json(q) FROM (" + listingsQuery + ") q",
			listKeys("listing:", 1, listingCount), readStringValue, expiresAfter(c.evening.end),
		},
		"prices": {
			"SELECT 'price:' || id, version" + hotProducts,
			listKeys("price:", 1, hotProductCount), readStringValue, isPermanent,
		},
		"feed": {
			"SELECT 'feed', string_agg(id || ':' || version, ' ' ORDER BY id) FROM products WHERE listed",
			[]string{"feed"}, readListValue, isPermanent,
		},
		"offers": {
			"SELECT 'offer:' || id, row_to_json(offers) FROM offers",
			listKeys("offer:", 1, offerRowCount), readStringValue, s.isValidOfferExpiry,
		},
		"offer-prices": {
			"SELECT 'offer-price:' || id, price::text FROM offers",
			listKeys("offer-price:", 1, offerRowCount), readStringValue, isPermanent,
		},
		"rankings": {
			fmt.Sprintf("SELECT 'ranking:' || id %% %d, %s FROM offers GROUP BY 1", rankingCount, fmt.Sprintf(sortedSetElements, "price::numeric::int")),
			listKeys("ranking:", 0, rankingCount-1), readSortedSetValue, expiresAfter(time.Now()),
		},
		"rates": {
			"SELECT 'rate:v1:' || id, rate FROM rates",
			listKeys("rate:v1:", 1, rateRowCount), readStringValue, isPermanent,
		},
		secondRatesJob: {
			"SELECT 'rate:v2:' || id, rate FROM rates",
			listKeys("rate:v2:", 1, rateRowCount), readStringValue, isPermanent,
		},
		// This holds in a window's lead, the only time at which the suite verifies the job.
		"vouchers": {
			"SELECT 'voucher:' || id, quantity FROM (" + vouchersQuery + ") q",
			listKeys("voucher:", 1, voucherRowCount), readStringValue, expiresAfter(time.Now()),
		},
	}
}

// findDifferences compares Redis with what job must have written.
func (s *suiteFixture) findDifferences(job string) (differences, error) {
	switch job {
	case "stock":
		return s.app.findStockDifferences(s.ctx)
	case "skus":
		return s.findFilterDifferences()
	}
	return s.contracts[job].findDifferences(s.ctx, s.db, s.redis.getClient())
}

// findFilterDifferences looks up every SKU of the table as an application does.
func (s *suiteFixture) findFilterDifferences() (differences, error) {
	var names []string
	if err := s.db.QueryRowContext(s.ctx, "SELECT array_agg(sku) FROM skus").Scan(pq.Array(&names)); err != nil {
		return nil, err
	}
	answers, err := filter.New(s.redis.getClient(), format.DefaultPrefix, filterKey, filter.Bitmap).Check(s.ctx, names...)
	found := differences{}
	for i, answer := range answers {
		if answer != filter.Present {
			found[names[i]] = "is not in the filter"
		}
	}
	return found, err
}

// checkEqual returns an error unless Redis equals the query of each job.
func (s *suiteFixture) checkEqual(jobs ...string) error {
	return s.checkDifferences(jobs, func(string) bool { return false })
}

// checkNotStale is checkEqual, except that keys may be missing.
func (s *suiteFixture) checkNotStale(jobs ...string) error {
	return s.checkDifferences(jobs, func(difference string) bool { return difference == missingKeyDifference })
}

// checkNotMissing returns an error if a row of one of jobs has no key.
func (s *suiteFixture) checkNotMissing(jobs ...string) error {
	return s.checkDifferences(jobs, func(difference string) bool { return difference != missingKeyDifference })
}

func (s *suiteFixture) checkDifferences(jobs []string, isAllowed func(difference string) bool) error {
	for _, job := range jobs {
		found, err := s.findDifferences(job)
		if err != nil {
			return err
		}
		maps.DeleteFunc(found, func(_, difference string) bool { return isAllowed(difference) })
		if len(found) > 0 {
			return fmt.Errorf("job %s: %v", job, found)
		}
	}
	return nil
}

// waitUntilEqual waits until Redis equals the query of each job.
func (s *suiteFixture) waitUntilEqual(requirement string, jobs ...string) error {
	return s.waitUntil(requirement, func() error { return s.checkEqual(jobs...) })
}
