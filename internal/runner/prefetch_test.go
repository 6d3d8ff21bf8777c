package runner_test

import (
	"context"
	"fmt"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

type queryOpeningKind struct {
	runner.Kind
	opensQuery bool
}

func (k queryOpeningKind) Run(ctx context.Context, env *runner.Env) (jobs.Result, error) {
	if !k.opensQuery {
		return jobs.Result{}, nil
	}
	query, err := env.OpenQuery(ctx)
	if err == nil {
		query.DB.Close()
	}
	return jobs.Result{}, err
}

func TestQueryIsDescribedWhileTheLeaseIsAwaited(t *testing.T) {
	t.Parallel()
	url, proxy := testenv.CreateDatabase(t).ConnectViaProxy(t)
	config, err := jobs.Parse("jobs.yaml", fmt.Appendf(nil, `{postgres: {url: %q}, redis: {url: %q},
  jobs: [{name: main, query: SELECT 1 AS id, refresh: {key: "p:{id}"}}]}`, url, testenv.StartRedis(t).Settings.URL))
	require.NoError(t, err)
	r, err := runner.Open(config, slog.New(slog.NewTextHandler(t.Output(), nil)))
	require.NoError(t, err)
	defer r.Close()

	for _, opensQuery := range []bool{true, false} {
		lease, err := r.NewLocker().Acquire(t.Context(), "main", "other (top-up)")
		require.NoError(t, err)
		describe, result := proxy.HoldRequest("LIMIT 0"), make(chan error, 1)
		go func() {
			_, err := r.RunManually(t.Context(), config.Jobs[0], queryOpeningKind{opensQuery: opensQuery}, runner.Options{})
			result <- err
		}()
		receiveValue(t, describe.Triggered)
		describe.Release()
		lease.Release()
		require.NoError(t, receiveValue(t, result))
		testenv.WaitUntil(t, "the connection is closed", func() bool { return proxy.CountConnections() == 0 })
	}
}
