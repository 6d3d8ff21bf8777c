package follow

import (
	"context"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// logChanges tells a switch that is being prepared that the rows of keys have changed. It precedes their claim.
func (f *follower) logChanges(ctx context.Context, keys ...string) error {
	if !f.job.HasParamFrom(jobs.EffectiveTime) {
		return nil
	}
	return cache.NewChangeLog(f.runner.Cache, state.BuildFollowName(f.job)).AppendKeys(ctx, keys)
}

// switchPollInterval replaces envPollInterval from just before a switch until a load has followed it.
const switchPollInterval = 100 * time.Millisecond

// computeEnvPollDelay returns the time until the next call of updateEnv.
func (w *keyWriter) computeEnvPollDelay() time.Duration {
	if env := w.env; env.IsAfterSwitch || !env.NextSwitch.IsZero() && env.NextSwitch.Sub(env.EffectiveTime) < envPollInterval {
		return switchPollInterval
	}
	return retry.GetTickDelay(time.Now(), envPollInterval)
}
