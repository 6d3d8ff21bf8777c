package cache

import (
	"cmp"
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/redisconn"
)

// ServerProfile is a server's INFO, clock and capabilities at the start of a run.
type ServerProfile struct {
	// Info is the default sections of INFO.
	Info      redisconn.Info
	clockSkew time.Duration
	roundTrip time.Duration
	hasMSETEX bool
}

// ReadServerProfile needs no term. It probes write commands only if isForWrites is set.
func ReadServerProfile(ctx context.Context, c *redisconn.Client, isForWrites bool) (p ServerProfile, err error) {
	var group errgroup.Group
	group.Go(func() error { return p.readClock(ctx, c) })
	if p.Info, err = c.ReadShardInfoWithRetry(ctx, "default"); err == nil {
		err = c.CheckMode(ctx, p.Info)
	}
	if err == nil && isForWrites && !c.IsCluster() {
		// The probe also detects an ACL that denies it. XX on an absent key writes nothing.
		p.hasMSETEX = c.Do(ctx, "msetex", 1, c.Names.BuildGlobalKey("probe"), "", "xx").Err() == nil
	}
	err = cmp.Or(err, group.Wait())
	return p, err
}

// readClock times TIME twice, so that neither a latency spike nor a login is taken for a high-latency link.
func (p *ServerProfile) readClock(ctx context.Context, c *redisconn.Client) error {
	return c.Retry(ctx, func() error {
		p.roundTrip = time.Hour
		for range 2 {
			if err := p.SampleClock(ctx, c); err != nil {
				return err
			}
		}
		return nil
	})
}

// SampleClock times one TIME, and keeps the result if its round trip is the shortest so far. It is not safe for concurrent use.
func (p *ServerProfile) SampleClock(ctx context.Context, c *redisconn.Client) error {
	start := time.Now()
	now, err := c.Time(ctx).Result()
	if elapsed := time.Since(start); err == nil && elapsed < p.roundTrip {
		p.roundTrip, p.clockSkew = elapsed, now.Sub(start.Add(elapsed/2))
	}
	return err
}
