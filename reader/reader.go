// Package reader is the application's side of a cache that preheat keeps warm.
// It reads what jobs write, and on a miss runs the application's loader once
// for all processes.
//
// A look-up passes these layers, of which only Redis and the loader are required:
//
//	validator → in-process tier → Redis → backup copy → bloom filter → mutex → loader
//
// The filter is checked only after a miss, so a hit costs one GET.
//
// Once Invalidate has returned, no Get that starts later returns the old value,
// except from another process's in-process tier, for as long as the message
// takes and at most for Local.TTL. That needs Redis: while it is down, each
// process loads for itself, and Invalidate fails.
package reader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/filter"
	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/invalidate"
)

var (
	// ErrNotFound means that the ID does not exist. A loader returns it, or wraps it, to say so.
	ErrNotFound = errors.New("not found")
	// ErrInvalidID means that the ID was rejected without a look-up. It is also an ErrNotFound.
	ErrInvalidID = fmt.Errorf("%w: invalid ID", ErrNotFound)
	// ErrBusy means that a load was refused to protect the database, or waited too long.
	ErrBusy = errors.New("busy")
	// ErrClosed is the result of a miss after Close.
	ErrClosed = errors.New("the reader is closed")
	// ErrQueueFull means that Invalidate deleted the keys, but could not queue their second delete.
	ErrQueueFull = invalidate.ErrQueueFull
)

// Filter names the bloom filter of a job. Key turns it on.
type Filter struct {
	Key string
	// Format is RedisBloom unless set.
	Format Format
	// Item is the job's item template, if it has one.
	Item string
}

// Format is how a bloom filter is stored.
type Format = filter.Format

// The formats, as in jobs.yaml.
const (
	RedisBloom = filter.RedisBloom
	Bitmap     = filter.Bitmap
)

// Reader reads one family of keys. It is safe for concurrent use. Callers may share a value, so they must not
// modify what it points to.
type Reader[K ID, V any] struct {
	options Options[K, V]
	names   format.Names
	// backup and item are used only with Options.Backup and Options.Filter.
	key, backup, item template[K]
	idShape           idShape

	local   *localTier[K, V]
	redis   *monitoredClient
	storage *storageFormat[V]
	filter  *filter.Filter
	flights flightGroup[K, V]
	limiter *loadLimiter
	retries retrySet[K]

	stop       context.CancelFunc
	subscriber sync.WaitGroup
}

// New returns a Reader on a standalone, Sentinel or Cluster client. It does not
// wait for Redis, and fails only for invalid options.
func New[K ID, V any](client redis.UniversalClient, options Options[K, V]) (*Reader[K, V], error) {
	optionsErr := options.validate()
	options.fillDefaults()
	r := &Reader[K, V]{options: options, names: format.Names(options.Prefix)}
	if err := errors.Join(optionsErr, checkClient(client), r.parseTemplates()); err != nil {
		return nil, fmt.Errorf("reader: %w", err)
	}
	backgroundCtx, stop := context.WithCancel(context.Background())
	r.stop, r.storage, r.limiter = stop, newStorageFormat(&options), newLoadLimiter(&options)
	r.redis = &monitoredClient{client: client, onError: options.OnError, probeCtx: backgroundCtx}
	r.redis.cluster, _ = client.(*redis.ClusterClient)
	r.flights.byID = map[K]*flight[K, V]{}
	if options.Filter.Key != "" {
		r.filter = filter.New(client, r.names, options.Filter.Key, options.Filter.Format)
	}
	if options.Local.Size > 0 {
		r.local = newLocalTier[K, V](options.Local, options.NullTTL)
		r.subscriber.Go(func() { r.subscribeToInvalidations(backgroundCtx) })
	}
	return r, nil
}

func checkClient(client redis.UniversalClient) error {
	switch client.(type) {
	case nil:
		return errors.New("the Redis client is nil")
	case *redis.Ring:
		return errors.New("a Ring client shards keys differently from preheat; use a standalone, Sentinel or Cluster client")
	}
	return nil
}

func (r *Reader[K, V]) parseTemplates() error {
	var keyErr, backupErr, itemErr error
	r.key, keyErr = parseTemplate[K]("Key", r.options.Key)
	r.item, itemErr = parseTemplate[K]("Filter.Item", cmp.Or(r.options.Filter.Item, "{id}"))
	if r.options.Backup != "" {
		if r.backup, backupErr = parseTemplate[K]("Backup", r.options.Backup); backupErr == nil && r.backup == r.key {
			backupErr = errors.New("the templates Backup and Key give the same keys")
		}
	}
	r.idShape = newIDShape(r.options.IDParts, r.key, r.backup)
	return errors.Join(keyErr, backupErr, itemErr)
}

// Close waits for running loads, and stops the Reader's goroutines. The client stays open.
func (r *Reader[K, V]) Close() {
	r.flights.mu.Lock()
	r.flights.isClosed = true
	r.flights.mu.Unlock()
	r.flights.running.Wait()
	r.stop()
	r.subscriber.Wait()
	r.local.close()
}

// writeTimeout replaces the caller's deadline in Invalidate and Add.
const writeTimeout = 10 * time.Second

// Invalidate deletes the keys of ids and their backup copies, prevents running loads from storing them, and queues
// a second delete for `preheat serve`. Call it after the commit. It ignores the cancellation of ctx, since the
// commit is already durable.
//
// An ID that does not have Options.IDParts parts gives ErrInvalidID, after the others are invalidated.
// After any other error except ErrQueueFull the old value may still be cached: call it again.
func (r *Reader[K, V]) Invalidate(ctx context.Context, ids ...K) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
	defer cancel()
	keys := make([]string, 0, len(ids))
	var idErr error
	for _, id := range ids {
		// Deferred until after the delete in Redis, or a concurrent look-up could cache the old value again.
		defer r.evictLocally(id)
		key, err := r.buildKey(id)
		if isIDPartsError(err) {
			idErr = fmt.Errorf("invalidate: %w", err)
		}
		if err != nil {
			continue // the Reader never reads such a key
		}
		if r.options.Backup != "" {
			keys = append(keys, r.backup.formatKey(id))
		}
		keys = append(keys, key)
	}
	if _, err := invalidate.DeleteKeys(ctx, r.redis.client, r.names, r.options.SecondDelete, keys...); err != nil {
		r.redis.reloadSlotMap()
		return fmt.Errorf("invalidate: %w", err)
	}
	return idErr
}

// Add makes new IDs visible: it inserts them into the filter, safely during a rebuild too, and deletes their null
// markers as Invalidate does.
//
// Call it after the commit. If others can learn an ID before Add returns, call
// it before the commit as well. After an error, call it again.
func (r *Reader[K, V]) Add(ctx context.Context, ids ...K) error {
	var filterErr error
	if r.filter != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
		defer cancel()
		items := make([]string, 0, len(ids))
		for _, id := range ids {
			if _, err := r.buildKey(id); !isIDPartsError(err) {
				items = append(items, r.item.formatKey(id))
			}
		}
		if err := r.filter.Add(ctx, items...); err != nil {
			r.redis.reloadSlotMap()
			filterErr = fmt.Errorf("add to %q: %w", r.filter.Key(), err)
		}
	}
	return errors.Join(filterErr, r.Invalidate(ctx, ids...))
}
