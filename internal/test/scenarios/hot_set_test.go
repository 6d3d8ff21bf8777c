package scenarios_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/hotkeys"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
)

const (
	hotSetTable = "CREATE TABLE products AS SELECT id, 'product ' || id AS name FROM generate_series(1, 100) id"
	hotSetJob   = "\n- {name: hot, query: 'SELECT * FROM products WHERE id = ANY($1)', params: {ids: {from: hot_keys, limit: 3}}, " +
		"warmup: {key: 'p:{id}', ttl: 1h}%s}"
)

// startReads fills keys as an application would, and reads them until stop is called.
func startReads(t *testing.T, fixture *testenv.CLIFixture, keys ...string) (stop func()) {
	for _, key := range keys {
		require.NoError(t, fixture.SetNX(t.Context(), key, "filled by the application", time.Hour).Err())
	}
	ctx, cancel := context.WithCancel(t.Context())
	var reader sync.WaitGroup
	reader.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			pipe := fixture.Pipeline()
			for i := range 20 * len(keys) {
				pipe.Get(ctx, keys[i%len(keys)])
			}
			_, _ = pipe.Exec(ctx)
		}
	})
	stop = func() { cancel(); reader.Wait() }
	t.Cleanup(stop)
	return stop
}

func learnHotSet(fixture *testenv.CLIFixture) (report hotkeys.LearnReport) {
	fixture.RunCommand("hotkeys", "--learn", "hot", "--watch", "2s", "--json").RequireExit(0).DecodeJSON(&report)
	return report
}

func TestHotSetIsLearnedAndLoaded(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, servers.ClusterOptions{})
	fixture := testenv.NewCLIFixtureOn(t, testenv.CreateDatabase(t, hotSetTable), cluster.Client, cluster.Settings)
	fixture.WriteJobs(fmt.Sprintf(hotSetJob, ""))
	fixture.RunCommand("run", "hot").RequireExit(1, "no hot keys have been learned")
	fixture.RunCommand("verify", "hot").RequireExit(1, "NO-GO", "no hot keys have been learned")
	fixture.RunCommand("status").RequireExit(0, "no hot keys have been learned")
	fixture.RunCommand("validate", "--connect").RequireExit(0)

	stopReads := startReads(t, fixture, "p:7", "p:8", "p:9", "p:7:reviews", "p:1'); --", "p:99999999999")
	require.ElementsMatch(t, []string{"p:7", "p:8", "p:9"}, learnHotSet(fixture).Hottest)
	stopReads()
	fixture.RunCommand("run", "hot").RequireExit(0, "3 keys")
	require.JSONEq(t, `{"id": 7, "name": "product 7"}`, fixture.GetStringValue("p:7"))

	startReads(t, fixture, "p:1", "p:2", "p:3")
	require.ElementsMatch(t, []string{"p:1", "p:2", "p:3"}, learnHotSet(fixture).Hottest, "old reads decay")
	fixture.RunCommand("verify", "hot").RequireExit(0, "3 keys checked") // those of the last run

	fixture.DB.MustExec("DELETE FROM products WHERE id = 8")
	fixture.RunCommand("run", "hot").RequireExit(0, "3 keys")
	require.EqualValues(t, 1, fixture.Exists(t.Context(), "p:7").Val(), "a key that only left the set stays")
	require.Zero(t, fixture.Exists(t.Context(), "p:8").Val(), "a key without a row is pruned")
	fixture.RunCommand("verify", "hot").RequireExit(0)
}

func TestHotSetIsWrittenHottestFirst(t *testing.T) {
	t.Parallel()
	fixture := testenv.NewCLIFixture(t, hotSetTable)
	fixture.WriteJobs(fmt.Sprintf(hotSetJob, ""))
	_, err := state.New(fixture.Client, fixture.Client).UpdateHotSet(t.Context(), state.LearnedHotSet, "hot", func(state.HotSet) state.HotSet {
		return state.HotSet{IDs: []string{"50", "9", "70", "1"}}
	})
	require.NoError(t, err)
	require.NoError(t, fixture.ConfigSet(t.Context(), "notify-keyspace-events", "E$").Err())
	writes := fixture.Subscribe(t.Context(), "__keyevent@0__:set")
	defer writes.Close()
	_, err = writes.Receive(t.Context())
	require.NoError(t, err)

	fixture.RunCommand("run", "hot").RequireExit(0, "3 keys")
	var writtenKeys []string
	for len(writtenKeys) < 3 {
		message, err := writes.ReceiveMessage(t.Context())
		require.NoError(t, err)
		if !fixture.Names.IsInternalKey(message.Payload) {
			writtenKeys = append(writtenKeys, message.Payload)
		}
	}
	require.Equal(t, []string{"p:50", "p:9", "p:70"}, writtenKeys)
}

func TestHotSetIgnoresPreheatsOwnAccesses(t *testing.T) {
	t.Parallel()
	for _, policy := range []string{"noeviction", "allkeys-lfu"} {
		t.Run(policy, func(t *testing.T) {
			t.Parallel()
			fixture := testenv.NewCLIFixture(t, hotSetTable)
			require.NoError(t, fixture.ConfigSet(t.Context(), "maxmemory-policy", policy).Err())
			// The daemon rewrites 50 keys each second. Its file has no hot_keys param, so it does not learn.
			const busyJob = "\n- {name: busy, query: 'SELECT * FROM products WHERE id > 50', schedule: '@every 1s', warmup: {key: 'p:{id}', ttl: 1h}}"
			daemonFixture := fixture.WithNewFile()
			daemonFixture.WriteJobs(busyJob)
			daemonFixture.StartDaemon()
			testenv.WaitUntil(t, "the first run", func() bool { return len(fixture.ListMatchingKeys("p:*")) == 50 })
			fixture.WriteJobs(fmt.Sprintf(hotSetJob, "") + busyJob)
			startReads(t, fixture, "p:7")
			require.Equal(t, []string{"p:7"}, learnHotSet(fixture).Hottest)
		})
	}
}

func TestDaemonLearnsTheHotSetAndHealsItAfterAFlush(t *testing.T) {
	t.Parallel()
	fixture := testenv.NewCLIFixture(t, hotSetTable)
	fixture.WriteJobs(fmt.Sprintf(hotSetJob, ", schedule: '@every 2s'"))
	stopReads := startReads(t, fixture, "p:7", "p:8")
	fixture.StartDaemon()
	isLoaded := func() bool { return fixture.GetStringValue("p:7") == `{"id":7,"name":"product 7"}` }
	testenv.WaitUntil(t, "the run with the learned set", isLoaded)
	stopReads()

	require.NoError(t, fixture.FlushAll(t.Context()).Err())
	testenv.WaitUntil(t, "the heal", isLoaded)
	require.True(t, fixture.HExists(t.Context(), "preheat:hot-sets", "learned:hot").Val())
}

func TestFollowedHotSetIsEncodedAndIgnoresItsFollowersWrites(t *testing.T) {
	t.Parallel()
	fixture := testenv.NewCLIFixture(t, hotSetTable, "ALTER TABLE products REPLICA IDENTITY FULL", "CREATE PUBLICATION preheat FOR TABLE products")
	fixture.WriteJobs(`
- {name: hot, query: 'SELECT * FROM products WHERE id = ANY($1)', params: {ids: {from: hot_keys}}, follow: true,
   refresh: {key: 'p:{id}', value: name, encoding: keyv}}`)
	_, err := state.New(fixture.Client, fixture.Client).UpdateHotSet(t.Context(), state.LearnedHotSet, "hot", func(state.HotSet) state.HotSet {
		return state.HotSet{IDs: []string{"1"}, ReadRates: []float32{0.1}}
	})
	require.NoError(t, err)
	fixture.StartDaemon()
	testenv.WaitUntil(t, "the first run", func() bool { return fixture.GetStringValue("p:1") == `{"value":"product 1"}` })
	fixture.DB.MustExec("UPDATE products SET name = 'renamed' WHERE id <= 2")
	testenv.WaitUntil(t, "the update", func() bool { return fixture.GetStringValue("p:1") == `{"value":"renamed"}` })
	require.Zero(t, fixture.Exists(t.Context(), "p:2").Val(), "its ID is not in the set")

	ctx, cancel := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	defer writer.Wait()
	defer cancel()
	writer.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			_, _ = fixture.DB.Exec("UPDATE products SET name = clock_timestamp() WHERE id = 1")
		}
	})
	// With a TTL, the SCAN after the first reload could delete the key as a stale fill.
	require.NoError(t, fixture.Set(t.Context(), "p:7", "filled by the application", 0).Err())
	startReads(t, fixture, "p:7")
	var report hotkeys.LearnReport
	fixture.RunCommand("hotkeys", "--learn", "hot", "--watch", "4s", "--json").RequireExit(0).DecodeJSON(&report)
	require.Equal(t, 1, report.ReadKeyCount, "only p:7 was read")
}
