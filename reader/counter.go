package reader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/format"
)

var (
	// ErrNotSeeded means that a counter's key is not as its job seeded it: the row is missing or very new, Redis has lost the key,
	// or, for Take, the job has not checked the server since its restart or a failover.
	ErrNotSeeded = errors.New("the counter is not seeded")
	// ErrInsufficient means that Take would have made a counter negative.
	ErrInsufficient = errors.New("the counter is too low")
)

// CounterOptions describe the keys of a counter job.
type CounterOptions struct {
	// Key, IDParts and Prefix are as in Options.
	Key     string
	IDParts int
	Prefix  string
	// Shards is the job's shards. The default is 1.
	Shards int
}

// Counter changes and reads the keys of a counter job. It is safe for concurrent use.
type Counter[K ID] struct {
	client     redis.UniversalClient
	names      format.Names
	key        template[K]
	idShape    idShape
	shardCount int
	// permits caches the job's list of selling permits.
	permits atomic.Pointer[cachedPermits]
}

type cachedPermits struct {
	text   string
	readAt time.Time
}

// permitCacheDuration bounds how long Take is unaware of a new replica, whose promotion would not stop its sales.
const permitCacheDuration = time.Second

// NewCounter returns a Counter on a standalone, Sentinel or Cluster client. It fails only for invalid options.
func NewCounter[K ID](client redis.UniversalClient, options CounterOptions) (*Counter[K], error) {
	key, err := parseTemplate[K]("Key", options.Key)
	if options.Shards < 0 || options.Shards > format.MaxCounterShards || options.IDParts < AnyIDParts {
		err = errors.Join(err, fmt.Errorf("the limits are 1 to %d for Shards (%d), and positive or AnyIDParts for IDParts (%d)",
			format.MaxCounterShards, options.Shards, options.IDParts))
	}
	if err = errors.Join(err, checkClient(client)); err != nil {
		return nil, fmt.Errorf("reader: %w", err)
	}
	return &Counter[K]{
		client: client, names: format.Names(cmp.Or(options.Prefix, format.DefaultPrefix)), key: key,
		idShape: newIDShape(cmp.Or(options.IDParts, 1), key), shardCount: cmp.Or(options.Shards, 1),
	}, nil
}

// Both scripts take the amount to add and the earliest expiry of a seeded key. takeScript also takes the list of selling permits.
const (
	luaCheckSeeded = `
if redis.call('PEXPIRETIME', KEYS[1]) < tonumber(ARGV[2]) then return redis.error_reply('UNSEEDED the key is not seeded') end`
	luaAddAmount = `
redis.call('INCRBY', KEYS[1], ARGV[1])
return redis.call('GET', KEYS[1])`

	addScript  = luaCheckSeeded + luaAddAmount
	takeScript = format.LuaHasSellingPermit + luaCheckSeeded + `
if not hasSellingPermit(ARGV[3]) then return redis.error_reply('UNCHECKED the server has no selling permit') end
if redis.call('GET', KEYS[1]) + ARGV[1] < 0 then return redis.error_reply('INSUFFICIENT the value is too low') end` + luaAddAmount
)

var errServerUnchecked = fmt.Errorf("%w: no pass of the job has checked this server since it started, was promoted or lost a replica", ErrNotSeeded)

// unrepeatedCommand prevents go-redis from sending a command again after a lost reply, which would count twice.
type unrepeatedCommand struct{ *redis.StringCmd }

func (unrepeatedCommand) NoRetry() bool { return true }

// Add adds amount, which may be negative, to a random shard. After a network error it is unknown whether it was added.
func (c *Counter[K]) Add(ctx context.Context, id K, amount int64) error {
	_, err := c.changeShard(ctx, addScript, id, amount, "")
	return err
}

// Take subtracts amount unless that would leave less than zero, and returns the rest. It needs a counter with one shard.
// After a restart or a failover of Redis, which may have restored sold stock, it returns ErrNotSeeded until the job has checked the keys.
// It also does so on a master that a failover has replaced.
func (c *Counter[K]) Take(ctx context.Context, id K, amount int64) (remaining int64, err error) {
	if c.shardCount > 1 || amount <= 0 {
		return 0, fmt.Errorf("take %d from a counter with %d shards: the amount must be positive, and Shards 1", amount, c.shardCount)
	}
	if permits := c.permits.Load(); permits != nil && time.Since(permits.readAt) < permitCacheDuration {
		if remaining, err = c.changeShard(ctx, takeScript, id, -amount, permits.text); !errors.Is(err, errServerUnchecked) {
			return remaining, err
		}
	}
	serversKey, readAt := c.names.BuildCounterServersKey(c.key.prefix, c.key.suffix), time.Now()
	permits, err := c.client.Get(ctx, serversKey).Result()
	if errors.Is(err, redis.Nil) {
		err = errServerUnchecked
	}
	if err != nil {
		return 0, fmt.Errorf("read %q: %w", serversKey, err)
	}
	c.permits.Store(&cachedPermits{permits, readAt})
	return c.changeShard(ctx, takeScript, id, -amount, permits)
}

func (c *Counter[K]) changeShard(ctx context.Context, script string, id K, amount int64, permits string) (int64, error) {
	key, err := buildCheckedKey(c.key, c.idShape, c.names, id)
	if err != nil {
		return 0, err
	}
	key = format.BuildShardKey(key, rand.IntN(c.shardCount), c.shardCount)
	cmd := redis.NewStringCmd(ctx, "eval", script, 1, key, amount, format.MinCounterExpiryMillis, permits)
	switch err = c.client.Process(ctx, unrepeatedCommand{cmd}); {
	case err == nil:
		return cmd.Int64()
	case redis.HasErrorPrefix(err, "UNSEEDED"):
		err = ErrNotSeeded
	case redis.HasErrorPrefix(err, "UNCHECKED"):
		err = errServerUnchecked
	case redis.HasErrorPrefix(err, "INSUFFICIENT"):
		err = ErrInsufficient
	}
	return 0, fmt.Errorf("change %q by %d: %w", key, amount, err)
}

// Get returns the sum of the counter's shards, in one round trip to each server.
func (c *Counter[K]) Get(ctx context.Context, id K) (sum int64, err error) {
	key, err := buildCheckedKey(c.key, c.idShape, c.names, id)
	if err != nil {
		return 0, err
	}
	pipe := c.client.Pipeline()
	values, expiries := make([]*redis.StringCmd, c.shardCount), make([]*redis.Cmd, c.shardCount)
	for i := range values {
		shardKey := format.BuildShardKey(key, i, c.shardCount)
		values[i], expiries[i] = pipe.Get(ctx, shardKey), pipe.Do(ctx, "pexpiretime", shardKey)
	}
	_, _ = pipe.Exec(ctx) // each command holds its own error
	for i := range values {
		value, valueErr := values[i].Int64()
		expiryMillis, err := expiries[i].Int64()
		if err == nil && (expiryMillis < format.MinCounterExpiryMillis || errors.Is(valueErr, redis.Nil)) {
			err = ErrNotSeeded
		}
		if err = cmp.Or(err, valueErr); err != nil {
			return 0, fmt.Errorf("read %q: %w", key, err)
		}
		sum += value
	}
	return sum, nil
}
