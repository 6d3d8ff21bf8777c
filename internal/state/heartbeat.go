package state

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
)

// DaemonTTL is how long after its last heartbeat a daemon counts as alive.
const DaemonTTL = 5 * time.Second

// Daemon is the heartbeat of a running `preheat serve`.
type Daemon struct {
	Name    string    `json:"name"`
	Started time.Time `json:"started"`
	// NewestControl is Controls.Newest as last read by the daemon.
	NewestControl time.Time `json:"heard,omitzero"`
	// Waiting says, by job, why a job that is due does not run there.
	Waiting map[string]string `json:"waiting,omitempty"`
	// FilterKeys are the keys of the bloom jobs in the daemon's file.
	FilterKeys []string `json:"filter_keys,omitempty"`
	// PreloadJobNames are the jobs in the daemon's file that have a one-off preload that is not over.
	PreloadJobNames []string `json:"preload_jobs,omitempty"`
	// ReloadError is why the daemon still runs the jobs of an earlier file.
	ReloadError string `json:"reload_error,omitempty"`
}

// expiringFieldsPrelude starts a script on a hash whose values are "<expiry> <text>". It deletes the expired fields, and sets live to
// the others' texts and count to their number. It uses Redis's clock, so the replicas' clocks need not agree.
const expiringFieldsPrelude = `
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local all, live, count = redis.call('HGETALL', KEYS[1]), {}, 0
for i = 1, #all, 2 do
  local expiry, text = string.match(all[i + 1], '^(%d+) (.*)$')
  if expiry and tonumber(expiry) > now then
    live[all[i]], count = text, count + 1
  else
    redis.call('HDEL', KEYS[1], all[i])
  end
end
local function put(field, text, ttl)
  redis.call('HDEL', KEYS[1], field) -- a delete first, to work at maxmemory
  redis.call('HSET', KEYS[1], field, string.format('%.0f ', now + ttl) .. text)
end
`

var (
	putFieldScript   = redis.NewScript(expiringFieldsPrelude + `put(ARGV[1], ARGV[2], ARGV[3]) return 1`)
	listFieldsScript = redis.NewScript(expiringFieldsPrelude + `
local texts = {}
for _, text in pairs(live) do table.insert(texts, text) end
return texts`)
)

// The names of the hashes with expiring fields, which have one field for each daemon.
const (
	daemonsHash    = "daemons"
	filterJobsHash = "filter_jobs"
)

// putDaemonField stores value in the daemon's field of the named hash, for DaemonTTL.
func (s *Store) putDaemonField(ctx context.Context, hashName, daemonName string, value any) error {
	text, err := encodeValue(value)
	if err != nil {
		return err
	}
	keys := []string{s.client.Names.BuildGlobalKey(hashName)}
	return s.client.WrapError(putFieldScript.Run(ctx, s.client, keys, daemonName, text, DaemonTTL.Milliseconds()).Err())
}

// listDaemonFields returns the unexpired values of the named hash.
func listDaemonFields[T any](ctx context.Context, s *Store, hashName string) ([]T, error) {
	key := s.client.Names.BuildGlobalKey(hashName)
	texts, err := listFieldsScript.Run(ctx, s.client, []string{key}).StringSlice()
	if err != nil {
		return nil, s.client.WrapError(err)
	}
	values := make([]T, len(texts))
	for i, text := range texts {
		if values[i], err = decodeValue[T](text, "the Redis hash "+key); err != nil {
			return nil, err
		}
	}
	return values, nil
}

// WriteHeartbeat marks daemon as alive for DaemonTTL.
func (s *Store) WriteHeartbeat(ctx context.Context, daemon Daemon) error {
	if err := s.publishTargets(ctx, daemon.Name); err != nil {
		return err
	}
	return s.putDaemonField(ctx, daemonsHash, daemon.Name, daemon)
}

// DeleteHeartbeat marks the named daemon as stopped.
func (s *Store) DeleteHeartbeat(ctx context.Context, name string) error {
	return s.client.WrapError(s.client.HDel(ctx, s.client.Names.BuildGlobalKey(daemonsHash), name).Err())
}

// ListDaemons returns the live daemons, sorted by name.
func (s *Store) ListDaemons(ctx context.Context) ([]Daemon, error) {
	daemons, err := listDaemonFields[Daemon](ctx, s, daemonsHash)
	slices.SortFunc(daemons, func(a, b Daemon) int { return cmp.Compare(a.Name, b.Name) })
	return daemons, err
}

// filterJobs is a daemon's bloom jobs. It expires with the daemon's heartbeat.
type filterJobs struct {
	Daemon        string            `json:"daemon"`
	JobNamesByKey map[string]string `json:"jobs"`
}

// PublishFilterJobs records which job has each of a daemon's FilterKeys, for DaemonTTL.
func (s *Store) PublishFilterJobs(ctx context.Context, daemonName string, jobNamesByKey map[string]string) error {
	if len(jobNamesByKey) == 0 {
		return nil
	}
	return s.putDaemonField(ctx, filterJobsHash, daemonName, filterJobs{daemonName, jobNamesByKey})
}

// ListDaemonsWithFilterJob returns the names of the daemons whose file has filterKey under jobName.
func (s *Store) ListDaemonsWithFilterJob(ctx context.Context, filterKey, jobName string) (daemonNames []string, err error) {
	entries, err := listDaemonFields[filterJobs](ctx, s, filterJobsHash)
	for _, entry := range entries {
		if entry.JobNamesByKey[filterKey] == jobName {
			daemonNames = append(daemonNames, entry.Daemon)
		}
	}
	return daemonNames, err
}
