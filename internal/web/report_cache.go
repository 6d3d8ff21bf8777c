package web

import (
	"context"
	"sync"
	"time"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/recovery"
)

const (
	// reportCacheTTL is how long all requests share one report, so that the load on Redis does not grow with the viewers.
	reportCacheTTL = time.Second
	// A read that is slower than maxReadWait continues in the background, and
	// requests get the previous result while that is younger than maxReportAge.
	maxReadWait  = 100 * time.Millisecond
	maxReportAge = 6 * time.Second
)

// reportRead is one call of readReport. Its other fields are valid once done is closed.
type reportRead struct {
	startedAt, endedAt time.Time
	done               chan struct{}
	report             readiness.Report
	err                error
}

type reportCache struct {
	readReport func(context.Context) (readiness.Report, error)

	mutex sync.Mutex
	// latest is the last completed read, and pending the one in progress. Either may be nil.
	latest, pending *reportRead
}

// getReport returns a report that the caller must not modify.
func (c *reportCache) getReport(ctx context.Context) (readiness.Report, error) {
	latest, pending := c.startReadIfDue()
	if pending == nil {
		return latest.report, latest.err
	}
	var fallback <-chan time.Time
	if latest != nil && time.Since(latest.endedAt) < maxReportAge {
		fallback = time.After(maxReadWait - time.Since(pending.startedAt))
	}
	select {
	case <-pending.done:
		return pending.report, pending.err
	case <-fallback:
		return latest.report, latest.err
	case <-ctx.Done():
		return readiness.Report{}, ctx.Err()
	}
}

func (c *reportCache) startReadIfDue() (latest, pending *reportRead) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.pending == nil && (c.latest == nil || time.Since(c.latest.endedAt) > reportCacheTTL) {
		c.pending = &reportRead{startedAt: time.Now(), done: make(chan struct{})}
		go c.runRead(c.pending)
	}
	return c.latest, c.pending
}

func (c *reportCache) runRead(read *reportRead) {
	defer func() {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		read.endedAt, c.latest, c.pending = time.Now(), read, nil
		close(read.done)
	}()
	defer recovery.CapturePanic(&read.err)
	ctx, cancel := context.WithTimeout(context.Background(), readTimeout)
	defer cancel()
	read.report, read.err = c.readReport(ctx)
}
