package retry

import (
	"context"
	"time"
)

// GetTickDelay returns the time from now to the next multiple of interval on the clock.
func GetTickDelay(now time.Time, interval time.Duration) time.Duration {
	return interval - now.Sub(now.Truncate(interval))
}

// WaitForTick is Sleep until the next multiple of interval. Waking the process costs more than
// most polls do, so the loops of an idle daemon use it to wake together.
func WaitForTick(ctx context.Context, interval time.Duration) error {
	return Sleep(ctx, GetTickDelay(time.Now(), interval))
}
