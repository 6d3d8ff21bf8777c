package redisconn

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/ratelimit"
	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/retry"
)

const (
	// maxConcurrentVisits is the number of pages of one shard that are visited while the next is fetched. A visit may take
	// several round trips, and a page takes one.
	maxConcurrentVisits = 4
	// Pages are fetched sequentially, so on a high-latency link they grow to about 2 ms of server time. A scan measures the
	// latency only after pagesBeforeTiming pages.
	highLatencyThreshold   = 700 * time.Microsecond
	highLatencyPagePercent = 250
	pagesBeforeTiming      = 4
)

// ScanKeys calls visit, from several goroutines, with pages of the keys that match a glob, on every shard. The limiter
// counts each key that Redis examines, matching or not. As with SCAN, a key may be visited twice.
//
// A cursor is valid only on the server that returned it, so a scan fails after a restart or failover. To retry, wrap the
// whole call in Retry, which also applies WrapError.
func (c *Client) ScanKeys(ctx context.Context, match string, limiter *ratelimit.Limiter, visit func(context.Context, []string) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	err := c.ForEachShard(ctx, func(ctx context.Context, shard *redis.Client) error {
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(1 + maxConcurrentVisits)
		group.Go(func() (err error) {
			defer recovery.CapturePanic(&err)
			return scanShard(ctx, shard, match, limiter, func(keys []string) {
				group.Go(func() (err error) {
					defer recovery.CapturePanic(&err)
					return visit(ctx, keys)
				})
			})
		})
		err := group.Wait()
		if err != nil {
			cancel(err)
		}
		return err
	})
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// ScanOwnKeys returns the keys under preheat's prefix that match a glob.
func (c *Client) ScanOwnKeys(ctx context.Context, match string) (keys []string, err error) {
	var mu sync.Mutex
	err = c.Retry(ctx, func() error {
		keys = nil
		return c.ScanKeys(ctx, match, ratelimit.New(), func(_ context.Context, page []string) error {
			mu.Lock()
			defer mu.Unlock()
			keys = append(keys, page...)
			return nil
		})
	})
	return slices.DeleteFunc(keys, func(key string) bool { return !c.Names.IsInternalKey(key) }), err
}

// ScanJobNames returns the names of the jobs, of any file, for which Names.BuildJobKey(job, suffix) exists.
func (c *Client) ScanJobNames(ctx context.Context, suffix string) (jobNames []string, err error) {
	before, after, _ := strings.Cut(c.Names.BuildJobKey("\x00", suffix), "\x00")
	keys, err := c.ScanOwnKeys(ctx, "*"+after)
	for _, key := range keys {
		if jobName, isJobKey := strings.CutPrefix(strings.TrimSuffix(key, after), before); isJobKey {
			jobNames = append(jobNames, jobName)
		}
	}
	return jobNames, err
}

func scanShard(ctx context.Context, shard *redis.Client, match string, limiter *ratelimit.Limiter, visitPage func([]string)) error {
	pagePercent := 100
	var previousServer Info
	for cursor, pageCount := uint64(0), 0; ; pageCount++ {
		if pageCount == pagesBeforeTiming && hasHighLatency(ctx, shard) {
			pagePercent = highLatencyPagePercent
		}
		pageSize := limiter.GetStepSize() * pagePercent / 100
		// Holding one connection for a whole scan could exhaust the pool, so each page identifies its server.
		pipe := shard.Pipeline()
		scan, info := pipe.Scan(ctx, cursor, match, int64(pageSize)), pipe.Info(ctx, "server")
		if err := ExecAndCheck(ctx, pipe); err != nil {
			return err
		}
		server := Info{ParseInfo(info.Val())}
		if previousServer != nil && isShardReplaced(previousServer, server) {
			return retry.MarkTransient(errors.New("the server was restarted or failed over during SCAN"))
		}
		previousServer = server
		keys, next := scan.Val()
		if len(keys) > 0 {
			visitPage(keys)
		}
		if cursor = next; cursor == 0 {
			return limiter.Wait(ctx, len(keys))
		}
		if err := limiter.Wait(ctx, max(len(keys), pageSize)); err != nil {
			return err
		}
	}
}

// isShardReplaced compares INFO server of one shard. The uptime covers servers that have no run_id.
func isShardReplaced(before, after Info) bool {
	if before[0]["run_id"] != "" {
		return after.IsServerReplaced(before.ListServerIDs())
	}
	return after.Sum("uptime_in_seconds") < before.Sum("uptime_in_seconds")
}

func hasHighLatency(ctx context.Context, shard *redis.Client) bool {
	// Twice, as one may queue behind this scan's own pipelines.
	for range 2 {
		if start := time.Now(); shard.Ping(ctx).Err() != nil || time.Since(start) < highLatencyThreshold {
			return false
		}
	}
	return true
}

// ReadExpiryTimes returns NoExpiry for a key with no TTL, and KeyMissing for one that does not exist.
const (
	NoExpiry   = -1
	KeyMissing = -2
)

// ReadExpiryTimes returns when each key expires, in Unix milliseconds, in one round trip per shard. It does not update the
// keys' LRU and LFU data. The caller applies WrapError.
func (c *Client) ReadExpiryTimes(ctx context.Context, keys []string) ([]int64, error) {
	pipe := c.Pipeline()
	reads := QueueExpiryReads(ctx, pipe, keys, nil)
	if _, err := pipe.Exec(ctx); err != nil {
		return nil, err
	}
	times := make([]int64, len(keys))
	for i := range reads {
		times[i] = reads[i].Val()
	}
	return times, nil
}

// ExpiryRead is one PEXPIRETIME, with the memory of its arguments.
type ExpiryRead struct {
	redis.IntCmd
	args [2]any
}

// QueueExpiryReads adds a PEXPIRETIME for each key to pipe. It reuses buffer, which is an earlier result or nil.
func QueueExpiryReads(ctx context.Context, pipe redis.Pipeliner, keys []string, buffer []ExpiryRead) []ExpiryRead {
	reads, cmds := slices.Grow(buffer[:0], len(keys))[:len(keys)], make([]redis.Cmder, len(keys))
	for i, key := range keys {
		read := &reads[i]
		read.args = [2]any{"pexpiretime", key}
		read.IntCmd = *redis.NewIntCmd(ctx, read.args[:]...)
		cmds[i] = &read.IntCmd
	}
	_ = pipe.BatchProcess(ctx, cmds...) // only queues
	return reads
}

// SampleKeys returns the keys that match glob among about sampleSize keys of each
// shard, and whether that covered all keys.
func (c *Client) SampleKeys(ctx context.Context, glob string, sampleSize int64) (keys []string, isComplete bool, err error) {
	err = c.Retry(ctx, func() error {
		var mu sync.Mutex
		keys, isComplete = nil, true
		return c.ForEachShard(ctx, func(ctx context.Context, shard *redis.Client) error {
			page, cursor, err := shard.Scan(ctx, 0, glob, sampleSize).Result()
			mu.Lock()
			defer mu.Unlock()
			keys, isComplete = append(keys, page...), isComplete && cursor == 0
			return err
		})
	})
	return keys, isComplete, err
}
