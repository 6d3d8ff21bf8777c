package main

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lib/pq"
	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/reader"
)

const (
	productChangeInterval     = 25 * time.Millisecond
	maxSKUTransactionDuration = 150 * time.Millisecond
)

// productChange is one version of a product. Its times are zero until the step is confirmed.
type productChange struct {
	version                    int
	isListed                   bool
	committedAt, keysDeletedAt time.Time
}

type sku struct {
	name string
	// addedAt is when it was both committed and in the filter.
	addedAt time.Time
}

// writeLog records the application's writes, from which the auditor derives the expected keys.
type writeLog struct {
	// products holds each ID's changes in order. A change is recorded before it is committed.
	products map[int][]productChange
	// keyDeleteTimes is when the application last deleted a warm-up's key.
	keyDeleteTimes map[string]time.Time
	skus           []sku
	stock          stockLevels
}

// application is a correct client: it repeats a Redis write that failed or may have been
// lost. Any remaining inconsistency is therefore a defect in preheat.
type application struct {
	db        *sql.DB
	redis     redis.UniversalClient
	skuReader *reader.Reader[string, string]
	seed      uint64
	// neighborExpiry is the expiry of those keys of the neighbor that have one.
	neighborExpiry          time.Time
	areProductChangesPaused atomic.Bool
	// writersMu is read-locked from a commit until its write to Redis; see pauseWriters.
	writersMu sync.RWMutex

	mu sync.Mutex
	writeLog
}

func newApplication(db *sql.DB, client redis.UniversalClient, seed uint64) (*application, error) {
	a := &application{db: db, redis: client, seed: seed, neighborExpiry: time.Now().Add(36 * time.Hour).Truncate(time.Second)}
	a.products, a.keyDeleteTimes = map[int][]productChange{}, map[string]time.Time{}
	now := time.Now()
	for id := 1; id <= productCount; id++ {
		a.products[id] = []productChange{{isListed: true, committedAt: now, keysDeletedAt: now}}
	}
	var names []string
	for i := range skuRowCount {
		names = append(names, fmt.Sprint("first-", i))
		a.skus = append(a.skus, sku{names[i], now})
	}
	if _, err := db.Exec(schema); err != nil {
		return nil, err
	}
	if _, err := db.Exec("INSERT INTO skus SELECT unnest($1::text[])", pq.Array(names)); err != nil {
		return nil, err
	}
	var err error
	a.skuReader, err = reader.New(client, reader.Options[string, string]{
		Key: "sku:{sku}", Filter: reader.Filter{Key: filterKey, Format: reader.Bitmap}, OnError: func(error) {},
		Load: func(_ context.Context, name string) (string, error) { return name, nil },
	})
	return a, err
}

// withLock calls access while holding a.mu, which guards the writeLog.
func (a *application) withLock(access func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	access()
}

func (a *application) copyWriteLog() (copied writeLog) {
	a.withLock(func() {
		copied = writeLog{maps.Clone(a.products), maps.Clone(a.keyDeleteTimes), slices.Clone(a.skus), a.stock}
	})
	return copied
}

// recordChange makes c the newest change of a product. It reallocates the slice, which copies of the writeLog share.
func (a *application) recordChange(id int, c productChange) {
	a.withLock(func() { a.products[id] = append(slices.Clip(a.products[id][:c.version]), c) })
}

func retryUntilSuccess(ctx context.Context, write func() error) error {
	for write() != nil {
		if err := retry.Sleep(ctx, pollInterval); err != nil {
			return err
		}
	}
	return nil
}

func (a *application) changeProducts(ctx context.Context) error {
	random := rand.New(rand.NewPCG(a.seed, 1))
	for retry.Sleep(ctx, productChangeInterval) == nil {
		if a.areProductChangesPaused.Load() {
			continue
		}
		if err := a.changeProduct(ctx, 1+random.IntN(hotProductCount), random.IntN(8) > 0); err != nil {
			return err
		}
	}
	return nil
}

// changeProduct commits, then deletes the keys. A product that is not listed leaves every query.
func (a *application) changeProduct(ctx context.Context, id int, isListed bool) error {
	a.writersMu.RLock()
	defer a.writersMu.RUnlock()
	c := productChange{isListed: isListed}
	a.withLock(func() { c.version = len(a.products[id]) })
	a.recordChange(id, c)
	if _, err := a.db.Exec("UPDATE products SET version = $2, listed = $3 WHERE id = $1", id, c.version, isListed); err != nil {
		return err
	}
	c.committedAt = time.Now()
	a.recordChange(id, c)
	if err := a.deleteProductKeys(ctx, id); err != nil {
		return err
	}
	c.keysDeletedAt = time.Now()
	a.recordChange(id, c)
	return nil
}

func (a *application) deleteProductKeys(ctx context.Context, id int) error {
	keys := []string{formatItemKey(id), formatCardKey(id), formatShelfKey(id), formatListingKey(id)}
	recordDeleteTime := func(at time.Time) {
		a.withLock(func() {
			for _, key := range keys {
				a.keyDeleteTimes[key] = at
			}
		})
	}
	recordDeleteTime(time.Now().Add(time.Hour)) // it may take effect at any moment until it is confirmed
	defer func() { recordDeleteTime(time.Now()) }()
	return a.deleteCacheKeys(ctx, keys)
}

func (a *application) deleteCacheKeys(ctx context.Context, keys []string) error {
	return a.writePipeline(ctx, func(pipe redis.Pipeliner) {
		for _, key := range keys {
			pipe.Del(ctx, key)
		}
	})
}

// writePipeline repeats the idempotent commands that queueCommands adds until Redis confirms all of them.
func (a *application) writePipeline(ctx context.Context, queueCommands func(redis.Pipeliner)) error {
	return retryUntilSuccess(ctx, func() error {
		pipe := a.redis.Pipeline()
		queueCommands(pipe)
		_, err := pipe.Exec(ctx)
		return err
	})
}

// pauseWriters waits for the application's writes in progress, and blocks further ones until resume.
func (a *application) pauseWriters() (resume func()) {
	a.writersMu.Lock()
	return a.writersMu.Unlock
}

func (a *application) createSKUs(ctx context.Context) error {
	random := rand.New(rand.NewPCG(a.seed, 2))
	for ctx.Err() == nil {
		// Random names, so that a rebuild cannot find the newest by sorting.
		name := fmt.Sprintf("%016x", random.Uint64())
		if err := a.createSKU(ctx, name, random.IntN(2) == 0, time.Duration(random.Int64N(int64(maxSKUTransactionDuration)))); err != nil {
			return err
		}
	}
	return nil
}

// createSKU replaces the oldest SKU with name, and adds name to the filter before or after the commit.
func (a *application) createSKU(ctx context.Context, name string, addsBeforeCommit bool, transactionDuration time.Duration) error {
	a.writersMu.RLock()
	defer a.writersMu.RUnlock()
	var oldest sku
	a.withLock(func() { oldest, a.skus = a.skus[0], a.skus[1:] })
	tx, err := a.db.Begin()
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // it fails after the commit
	steps := []func() error{
		func() error {
			_, err := tx.Exec("UPDATE skus SET sku = $1 WHERE sku = $2", name, oldest.name)
			return err
		},
		func() error { return retry.Sleep(ctx, transactionDuration) },
		tx.Commit,
	}
	add := func() error { return a.addSKU(ctx, name) }
	if addsBeforeCommit {
		steps = slices.Insert(steps, 1, add)
	} else {
		steps = append(steps, add)
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	a.withLock(func() { a.skus = append(a.skus, sku{name, time.Now()}) })
	return nil
}

func (a *application) addSKU(ctx context.Context, name string) error {
	return retryUntilSuccess(ctx, func() error { return a.skuReader.Add(ctx, name) })
}

// repeatWritesSince repeats the deletes and filter additions that Redis acknowledged after since, and may have lost.
func (a *application) repeatWritesSince(ctx context.Context, since time.Time) error {
	defer a.pauseWriters()()
	if err := a.writeNeighborKeys(ctx); err != nil {
		return err
	}
	writes := a.copyWriteLog()
	for id := 1; id <= hotProductCount; id++ {
		if !writes.keyDeleteTimes[formatItemKey(id)].Before(since) {
			if err := a.deleteProductKeys(ctx, id); err != nil {
				return err
			}
		}
	}
	for _, sku := range writes.skus {
		if !sku.addedAt.Before(since) {
			if err := a.addSKU(ctx, sku.name); err != nil {
				return err
			}
		}
	}
	return nil
}

// writeCliff writes pages that all expire at one time.
func (a *application) writeCliff(ctx context.Context, at time.Time) error {
	return a.writePipeline(ctx, func(pipe redis.Pipeliner) {
		for id := 1; id <= cliffKeyCount; id++ {
			pipe.SetArgs(ctx, formatPageKey(id), "page", redis.SetArgs{ExpireAt: at})
		}
	})
}
