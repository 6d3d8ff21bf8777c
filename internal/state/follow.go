package state

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/zeebo/xxh3"

	"github.com/preheat/preheat/jobs"
)

// FollowStatusTTL is how long a FollowStatus outlives its follower.
const FollowStatusTTL = 3 * time.Second

// FollowState is what a job's follower is doing.
type FollowState string

// The states of a follower. Only under Following are the keys known to be current.
const (
	FollowStarting FollowState = "starting"
	FollowDown     FollowState = "down"
	// FollowReloading waits for a run, because changes were lost or were too many.
	FollowReloading FollowState = "reloading"
	FollowBehind    FollowState = "behind"
	Following       FollowState = "following"
)

// FollowStatus is what the follower of a job publishes. Its counts start when the follower acquires its lease.
type FollowStatus struct {
	Leader string `json:"leader"`
	// Definition is the digest of the job that is followed.
	Definition string      `json:"definition"`
	State      FollowState `json:"state"`
	// Error is why the state is FollowDown. It may contain row data.
	Error string `json:"error,omitempty"`
	// LagSeconds is the age of the oldest change that is not in Redis.
	LagSeconds float64 `json:"lag_seconds"`
	// ChangeCount counts the changed rows received, and KeyCount the keys updated for them.
	ChangeCount int64 `json:"changes"`
	KeyCount    int64 `json:"keys"`
	// ReloadCounts counts the reloads of the whole job by their reason, and LastReloadReason is the latest.
	ReloadCounts     map[string]int64 `json:"reloads"`
	LastReloadReason string           `json:"last_reload_reason,omitempty"`
	// ScanEffectiveTime is the effective time of the last scan that compared all of the application's fills; zero without an effective_time param.
	ScanEffectiveTime time.Time `json:"scan_effective_time,omitzero"`
	// UncheckedKeyCount counts the keys that may be stale and that the follower must not delete. UncheckedKeys, which is row data, has some of them.
	UncheckedKeyCount int64    `json:"unchecked_key_count,omitempty"`
	UncheckedKeys     []string `json:"unchecked_keys,omitempty"`
}

// BuildFollowName returns the name of a follower's lease and keys. It differs between jobs that share a name and not their keys.
func BuildFollowName(job *jobs.Job) string {
	return job.Name + "/follow/" + strconv.FormatUint(xxh3.HashString(job.GetKeyTemplate()), 36)
}

// buildFollowStatusKey names a key in the cache, so that a flush discards the status with the job's keys.
func (s *Store) buildFollowStatusKey(job *jobs.Job) string {
	return s.cache.Names.BuildJobKey(BuildFollowName(job), "status")
}

// WriteFollowStatus stores status for FollowStatusTTL.
func (s *Store) WriteFollowStatus(ctx context.Context, job *jobs.Job, status FollowStatus) error {
	text, err := encodeValue(status)
	if err != nil {
		return err
	}
	return s.cache.WrapError(s.cache.Set(ctx, s.buildFollowStatusKey(job), text, FollowStatusTTL).Err())
}

// DeleteFollowStatus is for a follower that stops.
func (s *Store) DeleteFollowStatus(ctx context.Context, job *jobs.Job) error {
	return s.cache.WrapError(s.cache.Del(ctx, s.buildFollowStatusKey(job)).Err())
}

// ReadFollowStatuses returns, by job name, the status of each of jobList that has a live follower.
func (s *Store) ReadFollowStatuses(ctx context.Context, jobList ...*jobs.Job) (map[string]*FollowStatus, error) {
	pipe, replies := s.cache.Pipeline(), map[*jobs.Job]*redis.StringCmd{}
	for _, job := range jobList {
		if job.Follow != nil {
			replies[job] = pipe.Get(ctx, s.buildFollowStatusKey(job))
		}
	}
	_, _ = pipe.Exec(ctx) // each reply holds its own error
	statuses := map[string]*FollowStatus{}
	for job, reply := range replies {
		text, err := reply.Result()
		if errors.Is(err, redis.Nil) {
			continue
		} else if err != nil {
			return nil, s.cache.WrapError(err)
		}
		if statuses[job.Name], err = decodeValue[*FollowStatus](text, "the Redis key "+s.buildFollowStatusKey(job)); err != nil {
			return nil, err
		}
	}
	return statuses, nil
}
