package redisconn

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/lock"
)

const (
	// reservedConnections are left to single commands, so that a lease renewal never queues behind batches.
	reservedConnections = 2
	// watchIdleTimeout is how long a connection keeps its WATCH for a further batch.
	watchIdleTimeout = time.Second
)

// ErrTransactionAborted means that EXEC failed because of a WATCH. The connection stays usable.
var ErrTransactionAborted = retry.MarkTransient(errors.New("transaction aborted: the watched term key was modified"))

// CountBulkConnections returns how many connections to each server may carry pipelines and transactions.
func (c *Client) CountBulkConnections() int { return max(c.poolSize-reservedConnections, 1) }

// connectionBudget shares the bulk connections to one server among all runs, first come, first served.
// It is the server's redis.Hook for pipelines.
//
// A permit is held for the round trips of one batch and never while waiting for another, so there is no
// deadlock. Between batches a connection keeps its WATCH, which saves a round trip, until another user needs it.
type connectionBudget struct {
	passThroughHook
	server  *redis.Client
	permits chan struct{}

	mu sync.Mutex
	// activeCount plus len(idle) is at most cap(permits).
	activeCount int
	idle        []*DedicatedConnection
}

// WatchedKey is a key that a connection watches, and the value that it read after the WATCH.
type WatchedKey struct{ Key, Value string }

// DedicatedConnection is a connection that is checked out of go-redis's pool.
type DedicatedConnection struct {
	*redis.Conn
	// Watched is maintained by the user of the connection. It is zero without a WATCH.
	Watched   WatchedKey
	idleTimer *time.Timer
}

// permitKey marks a context whose pipelines run on a DedicatedConnection, which already has a permit.
type permitKey struct{}

// ProcessPipelineHook makes each pipeline wait for a permit.
func (b *connectionBudget) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		// go-redis initializes a new connection with a pipeline of SELECT.
		if ctx.Value(permitKey{}) != nil || len(cmds) == 1 && cmds[0].Name() == "select" {
			return next(ctx, cmds)
		}
		if err := b.acquirePermit(ctx); err != nil {
			for _, cmd := range cmds {
				cmd.SetErr(err)
			}
			return err
		}
		defer b.releasePermit(nil)
		if evicted := b.activateConnection(nil); evicted != nil {
			evicted.release()
		}
		return next(ctx, cmds)
	}
}

// WithConnection calls use with a connection of its own, if possible one that already has the watch.
// use must not send through the shared client. It is not available on a Cluster.
func (c *Client) WithConnection(ctx context.Context, watch WatchedKey, use func(context.Context, *DedicatedConnection) error) error {
	b := c.budget
	if err := b.acquirePermit(ctx); err != nil {
		return err
	}
	conn := b.activateConnection(&watch)
	if conn == nil {
		conn = &DedicatedConnection{Conn: b.server.Conn()}
	}
	var reusable *DedicatedConnection
	defer func() {
		if reusable == nil {
			conn.Close()
		}
		b.releasePermit(reusable)
	}()
	err := use(context.WithValue(ctx, permitKey{}, true), conn)
	switch isWatchValid := err == nil || errors.Is(err, ErrTransactionAborted); {
	case isWatchValid && conn.Watched == (WatchedKey{}):
	case isWatchValid && c.poolSize > 1: // a pool of one has no other connection for single commands
		reusable = conn
	case isWatchValid || errors.Is(err, lock.ErrFenced) || errors.As(err, new(redis.Error)):
		conn.unwatch()
	default:
		// The idle connections are probably broken too, and each would cost an attempt.
		b.releaseIdle(func(*DedicatedConnection) bool { return true })
	}
	return err
}

func (b *connectionBudget) acquirePermit(ctx context.Context) error {
	select {
	case b.permits <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(b.server.Options().PoolTimeout):
		return redis.ErrPoolTimeout
	}
}

// activateConnection counts the holder of a permit as active, and returns an idle connection that has watch. If there is none, or
// watch is nil, it returns the longest idle one if the budget allows no further connection, and otherwise nil.
func (b *connectionBudget) activateConnection(watch *WatchedKey) *DedicatedConnection {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.activeCount++
	index := slices.IndexFunc(b.idle, func(conn *DedicatedConnection) bool { return watch != nil && conn.Watched == *watch })
	if index < 0 && b.activeCount+len(b.idle) <= cap(b.permits) {
		return nil
	} else if index < 0 {
		index = len(b.idle) - 1
	}
	conn := b.idle[index]
	b.idle = slices.Delete(b.idle, index, index+1)
	conn.idleTimer.Stop()
	return conn
}

// releasePermit also keeps reusable, if it is not nil, as the most recent idle connection.
func (b *connectionBudget) releasePermit(reusable *DedicatedConnection) {
	b.mu.Lock()
	if b.activeCount--; reusable != nil {
		b.idle = slices.Insert(b.idle, 0, reusable)
		reusable.idleTimer = time.AfterFunc(watchIdleTimeout, func() {
			b.releaseIdle(func(conn *DedicatedConnection) bool { return conn == reusable })
		})
	}
	b.mu.Unlock()
	<-b.permits
}

// releaseIdle returns the matching idle connections to go-redis's pool, in the background.
func (b *connectionBudget) releaseIdle(matches func(*DedicatedConnection) bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.idle = slices.DeleteFunc(b.idle, func(conn *DedicatedConnection) bool {
		if !matches(conn) {
			return false
		}
		conn.idleTimer.Stop()
		go conn.release()
		return true
	})
}

func (c *DedicatedConnection) release() {
	c.unwatch()
	c.Close()
}

func (c *DedicatedConnection) unwatch() {
	_ = c.Do(context.Background(), "unwatch") // go-redis discards a connection that fails here
}

// passThroughHook is embedded by hooks that implement only a part of redis.Hook.
type passThroughHook struct{}

func (passThroughHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (passThroughHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (passThroughHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}
