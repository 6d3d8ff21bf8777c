package scenarios_test

import (
	"io"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/testenv"
)

func TestMinReplicasToWriteStopsPlainSalesOnAFormerMaster(t *testing.T) {
	t.Parallel()
	const warning = "a former master accepts DECRBY"
	f := testenv.NewCLIFixture(t, "CREATE TABLE deals (sku text PRIMARY KEY, stock int)")
	f.WriteJobs(`[{name: stock, query: "SELECT sku, stock FROM deals", counter: {key: "stock:{sku}", value: stock, table: deals, after_loss: stop}}]`)
	f.DB.MustExec(f.RunCommand("setup").RequireExit(0).Stdout)
	require.NoError(t, f.ConfigSet(t.Context(), "repl-diskless-sync-delay", "0").Err())
	replica := testenv.StartRedis(t, "--replicaof", "127.0.0.1", strconv.Itoa(f.RedisServer.Server.Port))
	testenv.WaitUntil(t, "the replica is online", func() bool { return strings.Contains(f.Info(t.Context(), "replication").Val(), "state=online") })
	f.RunCommand("validate", "--connect").RequireExit(0, warning)

	require.NoError(t, f.ConfigSet(t.Context(), "min-replicas-to-write", "1").Err())
	result := f.RunCommand("validate", "--connect").RequireExit(0)
	require.NotContains(t, result.Stdout+result.Stderr, warning)
	require.NoError(t, replica.Do(t.Context(), "replicaof", "no", "one").Err())
	testenv.WaitUntil(t, "the former master refuses DECRBY", func() bool {
		return redis.HasErrorPrefix(f.DecrBy(t.Context(), "stock:a", 1).Err(), "NOREPLICAS")
	})
}

func TestCounterJobFromSetupToReseed(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, "CREATE TABLE deals (sku text PRIMARY KEY, stock int CHECK (stock >= 0), cost int); INSERT INTO deals VALUES ('a', 100), ('b', 5)")
	role := "counter_" + f.DB.Name
	f.DB.MustExec("CREATE ROLE " + role + " LOGIN")
	f.DatabaseURL = strings.Replace(f.DB.URL, "postgres@", role+"@", 1)
	f.WriteJobs(`[{name: stock, query: "SELECT sku, stock FROM deals", counter: {key: "stock:{sku}", value: stock, table: deals, every: 50ms, after_loss: stop}}]`)
	waitForStock := func(expected int) {
		t.Helper()
		testenv.WaitUntil(t, "the column is written back", func() bool {
			var stock int
			return f.DB.Get(&stock, "SELECT stock FROM deals WHERE sku = 'a'") == nil && stock == expected
		})
	}
	waitForStatus := func(text string) {
		t.Helper()
		testenv.WaitUntil(t, "status prints "+text, func() bool { return strings.Contains(f.RunCommand("status").Stdout, text) })
	}

	f.DB.MustExec(f.RunCommand("setup").RequireExit(0, `GRANT SELECT ("stock", "sku"), UPDATE ("stock") ON`).Stdout)
	require.NoError(t, f.ConfigSet(t.Context(), "maxmemory-policy", "volatile-lru").Err())
	f.RunCommand("validate", "--connect").RequireExit(0, "can evict counters")
	daemon, baseURL := f.StartDaemon()
	waitForStatus("ready: all changes until")
	f.DecrBy(t.Context(), "stock:b", 6)
	f.DecrBy(t.Context(), "stock:a", 30)
	waitForStock(70)
	waitForStatus("stock:b is not written back")
	f.RunCommand("verify", "stock").RequireExit(1, "NO-GO", "could not be written back")

	require.NoError(t, f.FlushAll(t.Context()).Err())
	f.Decr(t.Context(), "stock:a")
	waitForStatus("may be lost")
	f.RunCommand("status", "--check").RequireExit(1, "--reseed")
	f.RunCommand("verify", "stock").RequireExit(1, "NO-GO", "--reseed")
	f.RunCommand("run", "stock").RequireExit(1, "--reseed")
	response, err := http.Get(baseURL + "/metrics")
	require.NoError(t, err)
	defer response.Body.Close()
	metrics, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.Regexp(t, `preheat_counter_lost_keys\{\w+="stock"\} 2`, string(metrics))

	f.RunCommand("run", "stock", "--reseed").RequireExit(0)
	require.Equal(t, "70", f.GetStringValue("stock:a"))
	waitForStatus("ready: all changes until")
	f.RunCommand("verify", "stock").RequireExit(0, "GO")
	f.RunCommand("throttle", "stock", "--rate", "10").RequireExit(2, "counter job")
	f.RunCommand("pause", "stock").RequireExit(0)
	f.RunCommand("verify", "stock").RequireExit(1, "NO-GO", "paused")
	f.RunCommand("resume", "stock").RequireExit(0)
	f.Decr(t.Context(), "stock:a")
	waitForStock(69)
	f.Decr(t.Context(), "stock:a")
	daemon.Signal(syscall.SIGTERM)
	testenv.WaitForExit(t, daemon).RequireExit(0)
	waitForStock(68)
	waitForStatus("no daemon writes the counters back")
	f.RunCommand("verify", "stock").RequireExit(1, "NO-GO", "no daemon writes the counters back")

	f.Decr(t.Context(), "stock:a")
	f.WriteJobs("[]")
	f.RunCommand("prune", "stock").RequireExit(0, "deleted 2 keys")
	waitForStock(67)
	require.Empty(t, f.ListMatchingKeys("stock:*"))
}

func TestDaemonRefusesACounterQueryWithAnotherValue(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, "CREATE TABLE deals (id serial PRIMARY KEY, sku text UNIQUE, stock int); INSERT INTO deals VALUES (1, 'a', 100)")
	f.WriteJobs(`[{name: stock, query: "SELECT sku, stock - 1 AS stock FROM deals", counter: {key: "stock:{sku}", value: stock, table: deals, after_loss: stop}}]`)
	f.DB.MustExec(f.RunCommand("setup").RequireExit(0, `GRANT SELECT ("stock", "sku", "id"), UPDATE`).Stdout)
	f.StartDaemon()
	testenv.WaitUntil(t, "status prints the refusal", func() bool { return strings.Contains(f.RunCommand("status").Stdout, "select the column itself") })
	require.Empty(t, f.ListMatchingKeys("stock:*"))
}

func TestCounterJobIsNotReadyFromARestartUntilItsNextPass(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, "CREATE TABLE deals (sku text PRIMARY KEY, stock int); INSERT INTO deals VALUES ('a', 100)")
	f.WriteJobs(`[{name: stock, query: "SELECT sku, stock FROM deals", counter: {key: "stock:{sku}", value: stock, table: deals, every: 10m, after_loss: stop}}]`)
	f.DB.MustExec(f.RunCommand("setup").RequireExit(0).Stdout)
	daemon, _ := f.StartDaemon()
	testenv.WaitUntil(t, "the job is ready", func() bool { return strings.Contains(f.RunCommand("status").Stdout, "ready: all changes until") })
	daemon.Signal(syscall.SIGSTOP)
	require.NoError(t, f.Save(t.Context()).Err())
	require.NoError(t, f.RedisServer.Server.Restart())
	testenv.WaitUntil(t, "Redis has loaded the snapshot", func() bool { return f.Get(t.Context(), "stock:a").Err() == nil })
	f.RunCommand("verify", "stock").RequireExit(1, "NO-GO", "no pass has checked the keys since")
}
