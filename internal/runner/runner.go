// Package runner runs any kind of work for a job under its lease and limits, and
// records the result. The daemon and the subcommands share it.
package runner

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/time/rate"

	"github.com/preheat/preheat/internal/ratelimit"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/lock"
)

// Runner holds the connections to Redis. It is safe for concurrent use.
type Runner struct {
	Cache *redisconn.Client
	Store *state.Store
	Log   *slog.Logger
	// Name identifies this process in leases and in history.
	Name string
	// IsSingleCommand is true if all runs belong to one command. A stop then also cancels those that have yet to begin.
	IsSingleCommand bool

	// stateClient is the state Redis, or else the same as Cache.
	stateClient       *redisconn.Client
	config            atomic.Pointer[jobs.Config]
	hasCheckedServers atomic.Bool
	windowIndex       atomic.Pointer[windowIndex]
	// firstControls are those that the first run read; set only with IsSingleCommand.
	firstControls atomic.Pointer[state.Controls]

	rateMu sync.Mutex
	// overallLimiter limits all runs together; nil means no limit.
	overallLimiter *rate.Limiter
}

// Open prepares a runner. It does not touch the network.
func Open(cfg *jobs.Config, log *slog.Logger) (*Runner, error) {
	client, err := redisconn.Open(cfg.Redis, cfg.Prefix)
	if err != nil {
		return nil, err
	}
	r := &Runner{Cache: client, stateClient: client, Log: log, Name: generateProcessName()}
	if cfg.State != nil {
		if r.stateClient, err = redisconn.Open(*cfg.State, cfg.Prefix); err != nil {
			return nil, errors.Join(fmt.Errorf("state: %w", err), client.Close())
		}
	}
	r.Store = state.New(r.stateClient, r.Cache)
	r.Store.SetCacheAddress(client.Addr, cfg.Redis.Master, parseURLPath(cfg.Redis.URL))
	r.Reconfigure(cfg)
	return r, nil
}

// parseURLPath returns the path of a Redis URL, which selects the database.
func parseURLPath(text string) string {
	parsed, err := url.Parse(text)
	if err != nil {
		return "" // redisconn.Open has reported it
	}
	return parsed.Path
}

// generateProcessName adds a random suffix, since containers may share a host name and a process ID.
func generateProcessName() string {
	host, _ := os.Hostname() // the process ID and the suffix are unique without it
	return fmt.Sprintf("%s:%d/%s", host, os.Getpid(), strings.ToLower(rand.Text()[:4]))
}

// ListClients returns the cache Redis, and the state Redis if there is one.
func (r *Runner) ListClients() []*redisconn.Client {
	return slices.Compact([]*redisconn.Client{r.Cache, r.stateClient})
}

// Close ends the connections.
func (r *Runner) Close() (err error) {
	for _, client := range r.ListClients() {
		err = errors.Join(err, client.Close())
	}
	return err
}

// GetConfig returns the jobs file that new runs use.
func (r *Runner) GetConfig() *jobs.Config { return r.config.Load() }

// getReloadedJob returns the jobs file's current version of job, or job if it has been removed.
func (r *Runner) getReloadedJob(job *jobs.Job) *jobs.Job {
	if reloadedJob, err := r.GetConfig().FindJob(job.Name); err == nil {
		return reloadedJob
	}
	return job
}

// Reconfigure applies cfg to new runs, and its rates also to current ones. Its Redis settings must be unchanged.
func (r *Runner) Reconfigure(cfg *jobs.Config) {
	keyTemplates := make(map[string]string, len(cfg.Jobs))
	for _, job := range cfg.Jobs {
		keyTemplates[job.Name] = job.GetKeyTemplate()
	}
	r.Store.SetKeyTemplates(keyTemplates)
	r.windowIndex.Store(newWindowIndex(cfg))
	r.rateMu.Lock()
	defer r.rateMu.Unlock()
	if old := r.config.Swap(cfg); old == nil || old.Rate != cfg.Rate {
		r.overallLimiter = ratelimit.NewLimit(cfg.Rate)
	}
}

// SetRateRatio limits this process to ratio times the overall rate; other replicas use the rest.
func (r *Runner) SetRateRatio(ratio float64) {
	r.rateMu.Lock()
	defer r.rateMu.Unlock()
	if r.overallLimiter != nil {
		r.overallLimiter.SetLimit(rate.Limit(ratio * float64(r.GetConfig().Rate)))
	}
}

func (r *Runner) getOverallLimit() *rate.Limiter {
	r.rateMu.Lock()
	defer r.rateMu.Unlock()
	return r.overallLimiter
}

// NewLocker returns a lock.Locker for the jobs' leases.
func (r *Runner) NewLocker() *lock.Locker {
	return lock.New(r.Cache, lock.Options{Prefix: string(r.Cache.Names), TTL: r.GetConfig().Lease, LeaseClient: r.stateClient})
}

// CheckServers checks that both Redis servers respond and match their configured modes. It caches a success.
func (r *Runner) CheckServers(ctx context.Context) error {
	if r.hasCheckedServers.Load() {
		return nil
	}
	for _, client := range r.ListClients() {
		if err := client.CheckServer(ctx); err != nil {
			return err
		}
	}
	r.hasCheckedServers.Store(true)
	return nil
}
