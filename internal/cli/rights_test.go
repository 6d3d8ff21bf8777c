package cli_test

import (
	"context"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/cli"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

// grantDocumentedRights creates the Redis user of docs/connections.md on every shard.
func grantDocumentedRights(t *testing.T, c *redisconn.Client) {
	t.Helper()
	page, err := os.ReadFile("../../docs/connections.md")
	require.NoError(t, err)
	rules := strings.Fields(string(regexp.MustCompile("ACL SETUSER preheat ([^`]+)").FindSubmatch(page)[1]))
	require.NoError(t, c.ForEachShard(t.Context(), func(ctx context.Context, shard *redis.Client) error {
		for _, rule := range regexp.MustCompile(`\+(msetex|hotkeys|bf\.\w+)`).FindAllString(string(page), -1) {
			_ = shard.ACLSetUser(ctx, "preheat", rule).Err() // not every server has these
		}
		return shard.ACLSetUser(ctx, "preheat", rules...).Err()
	}))
}

// buildJobsOfEveryShape returns jobs of every kind and type, each with a small and a large key, and their names.
func buildJobsOfEveryShape() (list string, names []string) {
	add := func(query, rest string) {
		name := "j" + strconv.Itoa(len(names))
		list += "\n  - {name: " + name + `, schedule: "@daily", query: "` + query + `", ` + strings.ReplaceAll(rest, "KEY", name) + "}"
		names = append(names, name)
	}
	for _, kind := range []string{`warmup: {ttl: 1h, `, `refresh: {`} {
		add("TABLE few", kind+`key: "KEY:{id}", value: v, null_marker: "", backup: {key: "b:KEY:{id}", ttl: 1d}}`)
		add("TABLE few", kind+`key: "KEY:{id}", type: hash}`)
		for _, shape := range []string{"hash, field: id", "set", "list", "zset, score: id", "array"} {
			add("TABLE t ORDER BY id", kind+`key: "KEY:{part}", value: id, type: `+shape+"}")
		}
	}
	add("TABLE few", `warmup: {key: "KEY:{id}", ttl: 1h, overwrite: false}`)
	add("TABLE few", `refresh: {key: "KEY:{id}", logical_ttl: 1h}`)
	add("SELECT id FROM t", `bloom: {key: KEY, format: bitmap, since: id, top_up: 100ms}`)
	return list, names
}

func TestDocumentedMinimalACLIsSufficient(t *testing.T) {
	t.Parallel()
	lfu := []string{"--maxmemory-policy", "allkeys-lfu"}
	t.Run("standalone", func(t *testing.T) {
		t.Parallel()
		c := testenv.StartRedis(t, lfu...)
		runEverySubcommand(t, c.Client, c.Settings)
	})
	t.Run("cluster", func(t *testing.T) {
		t.Parallel()
		c := testenv.StartCluster(t, servers.ClusterOptions{Args: lfu})
		runEverySubcommand(t, c.Client, c.Settings)
	})
}

func runEverySubcommand(t *testing.T, c *redisconn.Client, settings jobs.Redis) {
	db := testenv.CreateDatabase(t, "CREATE TABLE t AS SELECT id, nullif(id, 2) AS v, id > 5 AS part FROM generate_series(1, 1500) id",
		"CREATE VIEW few AS SELECT * FROM t WHERE id < 10",
		"DO $$ BEGIN EXECUTE format('CREATE ROLE %I LOGIN; GRANT SELECT ON t, few TO %1$I', current_database()); END $$")
	grantDocumentedRights(t, c)
	list, names := buildJobsOfEveryShape()
	file := newJobsFile(t, "", "", "")
	require.NoError(t, os.WriteFile(string(file), []byte("postgres: "+strings.Replace(db.URL, "postgres@", db.Name+"@", 1)+
		"\nredis: {url: "+settings.URL+", mode: "+string(settings.Mode)+", username: preheat, password: PASSWORD}\njobs:"+list), 0o600))
	defer func() {
		require.NoError(t, c.ForEachShard(t.Context(), func(ctx context.Context, shard *redis.Client) error {
			for _, denied := range shard.ACLLog(ctx, 100).Val() {
				t.Errorf("denied: %s %s", denied.Reason, denied.Object)
			}
			return nil
		}))
	}()
	for i := range 50 {
		require.NoError(t, c.SetArgs(t.Context(), "session:"+strconv.Itoa(i), 1, redis.SetArgs{TTL: time.Hour}).Err())
	}

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	waitForServe := startCommand(ctx, t, "serve", "--listen", "127.0.0.1:0", "-c", string(file))
	all, filter := strings.Join(names, " "), names[len(names)-1]
	for _, line := range []string{"validate --connect", "plan --connect", "run --wait " + all, "invalidate j0:1 --delay 1ms"} {
		file.runCommand(t, line).requireExit(t, cli.ExitOK)
	}
	db.MustExec("DELETE FROM t WHERE id IN (3, 700); INSERT INTO t VALUES (1501, 1, true)")
	for _, name := range names {
		file.runCommand(t, "verify --repair --wait "+name).requireExit(t, cli.ExitOK)
	}
	for _, line := range []string{
		"run --wait " + all, "bloom check " + filter + " 1", "status", "history j0", "pause j0", "resume j0",
		"schedule add j0 --start +1d --duration 1h", "schedule list", "ttl spread --match session:* --over 1m --limit 10",
		"ttl audit", "hotkeys --watch 1s", "prune --force --wait j7", "prune --force --wait " + filter,
	} {
		file.runCommand(t, line).requireExit(t, cli.ExitOK)
	}
	stop()
	waitForServe().requireExit(t, cli.ExitOK)
}
