package scenarios_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/ratelimit"
	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

const (
	redisTestTable = "CREATE TABLE t AS SELECT id, id AS v, least(id / 6, 1) AS part FROM generate_series(1, 1500) id"
	redisTestJob   = `[{name: w, query: "TABLE t LIMIT 10", warmup: {key: "w:{id}", value: v, ttl: 1h}}]`
)

// writeRedisSection is WriteJobs with the given text between the braces of `redis`.
func writeRedisSection(f *testenv.CLIFixture, redisYAML, jobsYAML string) {
	f.T.Helper()
	text := fmt.Sprintf("postgres: %q\nredis: {%s}\njobs: %s\n", f.DatabaseURL, redisYAML, jobsYAML)
	require.NoError(f.T, os.WriteFile(f.ConfigPath, []byte(text), 0o600))
}

func writeRedisTestFile(t *testing.T, path string, content []byte) string {
	t.Helper()
	require.NoError(t, os.WriteFile(path, content, 0o600))
	return path
}

func getRedisTestPort(t *testing.T) string {
	t.Helper()
	port, err := servers.ReservePort()
	require.NoError(t, err)
	return strconv.Itoa(port)
}

func TestDaemonKeepsToPoolSizeAndReleasesIdleConnections(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, redisTestTable)
	proxied, proxy := f.RedisServer.ConnectViaProxy(t)
	proxy.SetDelay(4 * time.Millisecond)
	// The test has one connection, so the server rejects the daemon's fifth.
	require.NoError(t, f.ConfigSet(t.Context(), "maxclients", "5").Err())
	jobsYAML := ""
	for i, settings := range []string{
		`warmup: {key: "a:{id}", ttl: 1h}`, `warmup: {key: "b:{part}", type: set, value: id, ttl: 1h}`,
		`refresh: {key: "c:{id}"}`, `refresh: {key: "d:{id}", type: hash}`,
	} {
		jobsYAML += fmt.Sprintf("\n  - {name: j%d, schedule: '@daily', query: TABLE t, %s}", i, settings)
	}
	loadAllJobs := func(urlParameters string) *servers.Preheat {
		writeRedisSection(f, fmt.Sprintf("url: %q", proxied.Settings.URL+urlParameters), jobsYAML)
		daemon, _ := f.StartDaemon()
		testenv.WaitUntil(t, "all jobs have loaded", func() bool {
			return f.Exists(t.Context(), "a:1500", "b:1", "c:1500", "d:1500").Val() == 4 && f.DBSize(t.Context()).Val() > 4502
		})
		return daemon
	}
	// Here no connection is replaced, since the server may receive a new one before the proxy has closed the old one.
	loadAllJobs("?pool_size=4").Kill()
	require.Contains(t, f.Info(t.Context(), "stats").Val(), "rejected_connections:0\r")

	require.NoError(t, f.ConfigSet(t.Context(), "maxclients", "100").Err())
	require.NoError(t, f.FlushAll(t.Context()).Err())
	loadAllJobs("?pool_size=4&conn_max_idle_time=1s")
	testenv.WaitUntil(t, "idle connections are closed", func() bool { return proxy.CountConnections() < 4 })
}

func TestRedisErrorsNameTheServerLimit(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, redisTestTable)
	require.NoError(t, f.ConfigSet(t.Context(), "proto-max-bulk-len", "1mb").Err())
	f.WriteJobs(`[{name: w, query: "SELECT id, repeat('x', id / 7 * 3000000) AS v FROM t WHERE id < 8", warmup: {key: "w:{id}", value: v, ttl: 1h}}]`)
	f.RunCommand("run", "w").RequireExit(1, `"w:7"`, "3.0 MB", "proto-max-bulk-len")

	require.NoError(t, f.ConfigSet(t.Context(), "maxclients", "1").Err())
	f.RunCommand("validate", "--connect").RequireExit(1, "maxclients", "pool_size")
}

func TestValidateReportsRedisURLParameters(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t)
	writeRedisSection(f, fmt.Sprintf("url: %q", f.RedisSettings.URL+"?min_idle_conns=2"), "[]")
	f.RunCommand("validate").RequireExit(0, "min_idle_conns=2 has no effect")
	writeRedisSection(f, fmt.Sprintf("url: %q", f.RedisSettings.URL+"?pool_sise=2"), "[]")
	f.RunCommand("validate").RequireExit(2, "unknown parameter pool_sise")

	writeRedisTestFile(t, filepath.Join(filepath.Dir(f.ConfigPath), "ca.pem"), []byte("no certificate"))
	writeRedisSection(f, fmt.Sprintf("url: %q, tls: {ca_file: ca.pem}", f.RedisSettings.URL), "[]")
	f.RunCommand("ttl", "audit").RequireExit(2, "tls.ca_file")
	f.RunCommand("hotkeys").RequireExit(2, "tls.ca_file")
}

// redisTLSFiles are the PEM files of one CA and its certificate.
type redisTLSFiles struct{ jobs.TLS }

func newRedisTLSFiles(t *testing.T, directory string, hostNames ...string) redisTLSFiles {
	t.Helper()
	certificates, err := servers.NewCertificates(hostNames...)
	require.NoError(t, err)
	return redisTLSFiles{jobs.TLS{
		CAFile:   writeRedisTestFile(t, filepath.Join(directory, "ca.pem"), certificates.CA),
		CertFile: writeRedisTestFile(t, filepath.Join(directory, "cert.pem"), certificates.Cert),
		KeyFile:  writeRedisTestFile(t, filepath.Join(directory, "key.pem"), certificates.Key),
	}}
}

func (files redisTLSFiles) listServerArgs(port string, extraArgs ...string) []string {
	return append([]string{
		"--tls-port", port, "--tls-cert-file", files.CertFile, "--tls-key-file", files.KeyFile, "--tls-ca-cert-file", files.CAFile,
	}, extraArgs...)
}

func TestTLSMismatchesNameTheSetting(t *testing.T) {
	t.Parallel()
	files, port := newRedisTLSFiles(t, t.TempDir(), "cache.test"), getRedisTestPort(t)
	server := testenv.StartRedis(t, files.listServerArgs(port, "--tls-auth-clients", "no")...)
	f := testenv.NewCLIFixtureOn(t, testenv.CreateDatabase(t), server.Client, server.Settings)
	tlsURL := "rediss://127.0.0.1:" + port + "?dial_timeout=30s" // loading the system's certificates is slow under the race detector
	for settings, expected := range map[string]string{
		"url: 'redis://127.0.0.1:" + port + "'":                        "write rediss://",
		"url: 'rediss://" + server.Server.Addr() + "?dial_timeout=1s'": "does not use TLS",
		"url: '" + tlsURL + "', tls: {server_name: cache.test}":        "set tls.ca_file",
		"url: '" + tlsURL + "', tls: {ca_file: " + files.CAFile + "}":  "set tls.server_name",
	} {
		writeRedisSection(f, settings, "[]")
		f.RunCommand("validate", "--connect").RequireExit(1, expected)
	}
	writeRedisSection(f, fmt.Sprintf("url: %q, tls: {ca_file: %s, server_name: cache.test}", tlsURL, files.CAFile), "[]")
	f.RunCommand("validate", "--connect").RequireExit(0)
}

func TestClusterNodesThatAnnounceIPsAreVerifiedAgainstTheURLHost(t *testing.T) {
	t.Parallel()
	files, port := newRedisTLSFiles(t, t.TempDir(), "localhost"), getRedisTestPort(t)
	cluster := testenv.StartCluster(t, servers.ClusterOptions{ShardCount: 1, Args: files.listServerArgs(port,
		"--tls-auth-clients", "no", "--tls-cluster", "yes", "--cluster-announce-ip", "127.0.0.1")})
	f := testenv.NewCLIFixtureOn(t, testenv.CreateDatabase(t, redisTestTable), cluster.Client, cluster.Settings)
	writeRedisSection(f, fmt.Sprintf("url: 'rediss://localhost:%s', mode: cluster, tls: {ca_file: %s}", port, files.CAFile), redisTestJob)
	f.RunCommand("run", "w").RequireExit(0)
}

func TestClusterDatabaseIsHonoredOrRefused(t *testing.T) {
	t.Parallel()
	options := servers.ClusterOptions{ShardCount: 1}
	hasDatabases := strings.Contains(os.Getenv("PREHEAT_REDIS_SERVER"), "valkey")
	if hasDatabases {
		options.Args = []string{"--cluster-databases", "4"}
	}
	cluster := testenv.StartCluster(t, options)
	f := testenv.NewCLIFixtureOn(t, testenv.CreateDatabase(t, redisTestTable), cluster.Client, cluster.Settings)
	f.RedisSettings.URL += "/3"
	f.WriteJobs(redisTestJob)
	if result := f.RunCommand("run", "w"); hasDatabases {
		result.RequireExit(0)
		require.Equal(t, "1", testenv.OpenClient(t, f.RedisSettings).Get(t.Context(), "w:1").Val())
	} else {
		result.RequireExit(1, "does not have database 3")
	}
	require.Empty(t, f.ListMatchingKeys("*"))
}

func TestRedisSecretFilesAreReadOnEachConnect(t *testing.T) {
	t.Parallel()
	directory, port := t.TempDir(), getRedisTestPort(t)
	files := newRedisTLSFiles(t, directory)
	server := testenv.StartRedis(t, files.listServerArgs(port)...)
	f := testenv.NewCLIFixtureOn(t, testenv.CreateDatabase(t, redisTestTable), server.Client, server.Settings)
	rotateSecrets := func(generation string) {
		newRedisTLSFiles(t, directory)
		writeRedisTestFile(t, filepath.Join(directory, "password"), []byte("secret"+generation+"\n"))
		writeRedisTestFile(t, filepath.Join(directory, "url"), fmt.Appendf(nil, "rediss://user%s@127.0.0.1:%s", generation, port))
		require.NoError(t, f.ConfigSet(t.Context(), "tls-ca-cert-file",
			writeRedisTestFile(t, filepath.Join(directory, generation+".pem"), readRedisTestFile(t, files.CAFile))).Err())
		require.NoError(t, f.ACLSetUser(t.Context(), "user"+generation, "on", ">secret"+generation, "~*", "&*", "+@all").Err())
	}
	rotateSecrets("1")
	writeRedisSection(f, fmt.Sprintf("url_file: %[1]s/url, password_file: %[1]s/password, tls: {ca_file: %s, cert_file: %s, key_file: %s}",
		directory, files.CAFile, files.CertFile, files.KeyFile), strings.Replace(redisTestJob, "name: w,", "name: w, schedule: '@every 1s',", 1))
	f.StartDaemon()
	testenv.WaitUntil(t, "the job has run", func() bool { return f.Exists(t.Context(), "w:1").Val() == 1 })

	rotateSecrets("2")
	require.NoError(t, f.ACLDelUser(t.Context(), "user1").Err()) // this closes the user's connections
	require.NoError(t, f.Del(t.Context(), "w:1").Err())
	testenv.WaitUntil(t, "the job has run with the new secrets", func() bool { return f.Exists(t.Context(), "w:1").Val() == 1 })
}

func readRedisTestFile(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return content
}

func TestUnresponsiveSentinelIsSkipped(t *testing.T) {
	t.Parallel()
	deployment := testenv.StartSentinel(t)
	watcher := deployment.Servers.Monitor
	require.NoError(t, watcher.Client.Do(t.Context(), "acl", "setuser", "default", ">secret").Err())
	stopped := testenv.StartRedis(t).Server
	stopped.Signal(syscall.SIGSTOP)
	f := testenv.NewCLIFixtureOn(t, testenv.CreateDatabase(t, redisTestTable), deployment.Client, deployment.Settings)
	f.RedisSettings.URL = "redis://:secret@" + stopped.Addr() + "?addr=" + watcher.Addr()
	f.WriteJobs(redisTestJob)
	for _, line := range []string{"validate --connect", "run w", "status", "pause w", "invalidate w:1"} {
		f.RunCommand(strings.Fields(line)...).RequireExit(0)
	}
}

func TestClientLeavesASentinelThatBecomesUnresponsive(t *testing.T) {
	t.Parallel()
	deployment := testenv.StartSentinel(t)
	first, second := testenv.StartProxy(t, deployment.Servers.Monitor.Addr()), testenv.StartProxy(t, deployment.Servers.Monitor.Addr())
	settings := deployment.Settings
	settings.URL = "redis://" + first.Addr() + "?read_timeout=1s&dial_timeout=1s&addr=" + second.Addr()
	client := testenv.OpenClient(t, settings)
	second.RefuseConnections()
	require.NoError(t, client.Ping(t.Context()).Err())

	second.Restore()
	first.Freeze()
	require.NoError(t, deployment.Servers.Master.Client.ClientKillByFilter(t.Context(), "type", "normal").Err())
	require.NoError(t, client.Retry(t.Context(), func() error { return client.Ping(t.Context()).Err() }))
}

func TestScanFailsWhenItsServerIsReplaced(t *testing.T) {
	t.Parallel()
	server, replacement := testenv.StartRedis(t), testenv.StartRedis(t)
	require.NoError(t, server.Do(t.Context(), "debug", "populate", 50_000).Err())
	proxied, proxy := server.ConnectViaProxy(t)
	// With this lifetime every page has a new connection, so the scan sees no network error.
	proxied.Settings.URL += "?conn_max_lifetime=1ns"
	err := testenv.OpenClient(t, proxied.Settings).ScanKeys(t.Context(), "*", ratelimit.New(), func(context.Context, []string) error {
		proxy.SetTarget(replacement.Server.Addr())
		return nil
	})
	require.ErrorContains(t, err, "restarted or failed over during SCAN")
}

func TestBatchesGrowOnAHighLatencyLink(t *testing.T) {
	t.Parallel()
	proxied, proxy := testenv.StartRedis(t).ConnectViaProxy(t)
	proxy.SetDelay(20 * time.Millisecond)
	fence := cache.Fence{Key: "term", Term: "1"}
	require.NoError(t, proxied.Set(t.Context(), fence.Key, fence.Term, 0).Err())
	target, err := cache.NewTarget(t.Context(), proxied.Client, fence)
	require.NoError(t, err)
	var hasLargeBatch atomic.Bool
	stream := target.NewStream(t.Context(), func(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
		hasLargeBatch.CompareAndSwap(false, len(entries) > 1000)
		return writer.Write(ctx, entries, cache.WriteOptions{})
	})
	const keyCount = 40_000
	for i := range keyCount {
		require.NoError(t, stream.Add(cache.Entry{Key: []byte(strconv.Itoa(i)), Value: cache.Value{Type: jobs.String, Data: []byte("1")}}))
	}
	require.NoError(t, stream.FlushAndClose())
	require.True(t, hasLargeBatch.Load())
	require.LessOrEqual(t, proxy.CountConnections(), jobs.DefaultPoolSize)
	require.EqualValues(t, keyCount+1, proxied.DBSize(t.Context()).Val())
}

func TestPanicsInCacheGoroutinesBecomeErrors(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	require.NoError(t, server.Set(t.Context(), "key", 1, redis.KeepTTL).Err())
	err := server.ScanKeys(t.Context(), "*", ratelimit.New(), func(context.Context, []string) error { panic("in a visitor") })
	require.ErrorAs(t, err, new(*recovery.PanicError))

	target, err := cache.NewTarget(t.Context(), server.Client, cache.Fence{})
	require.NoError(t, err)
	stream := target.NewStream(t.Context(), func(context.Context, *cache.BatchWriter, []cache.Entry) error { panic("in a handler") })
	require.NoError(t, stream.Add(cache.Entry{Key: []byte("key")}))
	require.ErrorAs(t, stream.FlushAndClose(), new(*recovery.PanicError))
}
