package counter

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"
)

// retrySkippedRows writes one of skippedCounters at a time, and so waits for its lock, for about a quarter of the interval.
func (p *pass) retrySkippedRows(ctx context.Context) error {
	counters := slices.DeleteFunc(slices.Clone(p.skippedCounters), func(c *counter) bool { return !isBoundToQueryRow(c) })
	deadline := time.Now().Add(p.job.Counter.Interval / 4)
	for _, i := range rand.Perm(len(counters)) { // or rows that stay locked could use all that time in every pass
		delete(p.blockedRows, counters[i].name)
		if err := p.writeChunk(ctx, counters[i:i+1], true); err != nil || time.Now().After(deadline) {
			return err
		}
	}
	return nil
}

// retryRejections writes one of retries at a time, for at most half the interval.
func (p *pass) retryRejections(ctx context.Context, retries []*counter, earlierRejections map[string]rejection) error {
	slices.SortFunc(retries, func(a, b *counter) int {
		return earlierRejections[a.name].attemptedAt.Compare(earlierRejections[b.name].attemptedAt)
	})
	for name := range earlierRejections {
		delete(p.rejections, name) // one that was not selected has no change any more
	}
	deadline := time.Now().Add(p.job.Counter.Interval / 2)
	for i, c := range retries {
		if i > 0 && time.Now().After(deadline) {
			p.rejections[c.name] = earlierRejections[c.name]
		} else if err := p.writeChunk(ctx, []*counter{c}, true); err != nil {
			return err
		}
	}
	for name, rejection := range p.rejections {
		p.blockedRows[name] = rejection.reason
	}
	return nil
}
