package warmup

import (
	"context"

	"github.com/preheat/preheat/internal/load"
	"github.com/preheat/preheat/internal/runner"
)

// OpenKeyLoader lets the daemon update single keys of a followed job.
func (Kind) OpenKeyLoader(ctx context.Context, env *runner.Env) (runner.KeyLoader, error) {
	return load.OpenKeyLoader(ctx, env)
}

// PruneUnlistedKeys implements runner.UnlistedKeyPruner.
func (Kind) PruneUnlistedKeys(ctx context.Context, env *runner.Env, scan runner.FillScan) (runner.UncheckedKeys, error) {
	return load.PruneUnlistedKeys(ctx, env, scan)
}
