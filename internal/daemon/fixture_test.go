package daemon_test

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/daemon"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/refresh"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so the parallelism exceeds the core count.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	testenv.Main(m)
}

// noon is the default start time of the fake clock.
var noon = time.Date(2027, 6, 1, 12, 0, 0, 0, time.UTC)

// daemonFixture runs daemons against a real Redis, with a fake clock and with work that only records its
// start time. The clock does not advance during Redis calls, so times are exact.
type daemonFixture struct {
	server *testenv.Cache
	path   string
	// header holds the settings above the jobs.
	header string

	mu   sync.Mutex
	runs []string
	// work, if set, is what a load does. Otherwise it takes 10 ms.
	work   runner.WorkFunc
	health runner.FilterHealth
}

func newDaemonFixture(t *testing.T, jobLines ...string) *daemonFixture {
	t.Parallel()
	f := &daemonFixture{server: testenv.StartRedis(t), path: filepath.Join(t.TempDir(), "jobs.yaml")}
	f.writeJobs(t, jobLines...)
	return f
}

// formatWarmupJob returns the YAML line of a warm-up job with this name and further fields.
func formatWarmupJob(name, fields string) string {
	return fmt.Sprintf(`{name: %s, query: SELECT 1 AS id, warmup: {key: "%s:{id}", ttl: 1h, jitter: 1s}, %s}`, name, name, fields)
}

func (f *daemonFixture) formatJobsFile(jobLines ...string) []byte {
	text := fmt.Appendf(nil, "postgres: {url: \"postgres:///unused\"}\nredis: {url: %q}\n%s\njobs:\n", f.server.Settings.URL, f.header)
	for _, line := range jobLines {
		text = fmt.Appendf(text, "- %s\n", line)
	}
	return text
}

// writeJobs replaces the file by renaming, since two consecutive writes may share a modification time.
func (f *daemonFixture) writeJobs(t *testing.T, jobLines ...string) {
	require.NoError(t, os.WriteFile(f.path+".new", f.formatJobsFile(jobLines...), 0o600))
	require.NoError(t, os.Rename(f.path+".new", f.path))
}

// runAt calls scenario with the fake clock set to start. A goroutine that outlives it fails the test.
func (f *daemonFixture) runAt(t *testing.T, start time.Time, scenario func(*clockFixture)) {
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(start))
		cfg, err := jobs.LoadConfig(f.path)
		require.NoError(t, err)
		operator, err := runner.Open(cfg, slog.New(slog.DiscardHandler))
		require.NoError(t, err)
		t.Cleanup(func() { operator.Close() })
		scenario(&clockFixture{T: t, daemonFixture: f, operator: operator})
	})
}

func (f *daemonFixture) recordRuns(label string, work runner.WorkFunc) runner.WorkFunc {
	return func(ctx context.Context, env *runner.Env) (jobs.Result, error) {
		f.mu.Lock()
		f.runs = append(f.runs, env.Job.Name+label+" "+time.Now().UTC().Format(time.TimeOnly))
		f.mu.Unlock()
		return work(ctx, env)
	}
}

// drainRuns returns the runs since the last call, as "job hh:mm:ss".
func (f *daemonFixture) drainRuns() (runs []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	runs, f.runs = f.runs, nil
	return runs
}

func (f *daemonFixture) setHealth(health runner.FilterHealth) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.health = health
}

func newSleepingWork(d time.Duration) runner.WorkFunc {
	return func(ctx context.Context, _ *runner.Env) (jobs.Result, error) {
		return jobs.Result{RowCount: 7, KeyCount: 7}, retry.Sleep(ctx, d)
	}
}

// fakeKind records its runs. The methods that it does not override must not be called.
type fakeKind struct {
	runner.Kind
	*daemonFixture
}

func (k fakeKind) Run(ctx context.Context, env *runner.Env) (jobs.Result, error) {
	load := k.work
	if load == nil {
		load = newSleepingWork(10 * time.Millisecond)
	}
	return k.recordRuns("", load)(ctx, env)
}

func (k fakeKind) Verify(ctx context.Context, env *runner.Env, _ runner.VerifyOptions) (jobs.Result, error) {
	return k.recordRuns("?", func(context.Context, *runner.Env) (jobs.Result, error) {
		return jobs.Result{Check: &jobs.Check{Checked: 100, Missing: 25, Repaired: 25}}, nil
	})(ctx, env)
}

type fakeFilterKind struct {
	runner.FilterKind
	base fakeKind
}

func (k fakeFilterKind) Run(ctx context.Context, env *runner.Env) (jobs.Result, error) {
	return k.base.Run(ctx, env)
}

func (k fakeFilterKind) TopUp(ctx context.Context, env *runner.Env) (jobs.Result, error) {
	return k.base.recordRuns("+", newSleepingWork(0))(ctx, env)
}

func (k fakeFilterKind) Probe(context.Context, *redisconn.Client, *jobs.Job) (runner.FilterHealth, error) {
	k.base.mu.Lock()
	defer k.base.mu.Unlock()
	return k.base.health, nil
}

func (fakeFilterKind) ListOldFilterKeys(context.Context, *redisconn.Client, []*jobs.Job) (map[string][]string, error) {
	return map[string][]string{}, nil
}

func (f *daemonFixture) buildKinds() runner.Kinds {
	kind := fakeKind{daemonFixture: f}
	return runner.Kinds{"warmup": kind, "refresh": kind, "spread": kind, "bloom": fakeFilterKind{base: kind}}
}

// clockFixture is a daemonFixture inside runAt.
type clockFixture struct {
	*testing.T
	*daemonFixture
	operator *runner.Runner
}

type replica struct {
	*daemon.Daemon
	hangups chan os.Signal
	stop    func()
}

func (s *clockFixture) startReplica() replica {
	return s.startReplicaWithFile(s.path, slog.New(slog.NewTextHandler(s.Output(), nil)))
}

func (s *clockFixture) startReplicaWithFile(path string, log *slog.Logger) replica {
	d, err := daemon.New(path, s.buildKinds(), []runner.Service{refresh.DeleteQueue{}}, log)
	require.NoError(s, err)
	ctx, cancel := context.WithCancel(s.Context())
	var serving sync.WaitGroup
	r := replica{d, make(chan os.Signal), sync.OnceFunc(func() {
		cancel()
		serving.Wait()
		d.Close()
	})}
	serving.Go(func() { d.Serve(ctx, r.hangups) })
	s.Cleanup(r.stop)
	return r
}

func (r replica) scrapeMetrics() string {
	response := httptest.NewRecorder()
	r.NewHandler(http.NotFoundHandler()).ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	return response.Body.String()
}

// expectRuns advances the clock by d, and requires that exactly these runs started, in this order.
func (s *clockFixture) expectRuns(d time.Duration, runs ...string) {
	s.Helper()
	time.Sleep(d)
	synctest.Wait()
	require.Equal(s, runs, s.drainRuns())
}

func (s *clockFixture) flushCache() {
	synctest.Wait()
	require.NoError(s, s.operator.Cache.FlushAll(s.Context()).Err())
}

func (s *clockFixture) readStatus(name string) readiness.Job {
	job, err := s.operator.GetConfig().FindJob(name)
	require.NoError(s, err)
	view, err := new(readiness.Reader).ReadReport(s.Context(), s.operator, []*jobs.Job{job}, readiness.Options{HistoryLength: 50, Kinds: s.buildKinds()})
	require.NoError(s, err)
	return view.Jobs[0]
}
