package rights

import (
	"context"
	"fmt"
	"slices"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/jobs"
)

// listEvictionNotes warns of any policy that evicts, if the file has a counter job. Its keys have an expiry, so volatile ones count too.
func listEvictionNotes(ctx context.Context, config *jobs.Config, client *redisconn.Client) []string {
	if !slices.ContainsFunc(config.Jobs, func(job *jobs.Job) bool { return job.Counter != nil }) {
		return nil
	}
	info, _ := client.ReadShardInfo(ctx, "memory") // the probes report a server that fails
	for _, shard := range info {
		if policy := shard["maxmemory_policy"]; policy != "" && policy != "noeviction" {
			return []string{fmt.Sprintf("redis at %s has maxmemory-policy %s, which can evict counters and lose their changes; use noeviction", client.Addr, policy)}
		}
	}
	return nil
}

// listSplitBrainNotes warns if a master that a failover has replaced could go on accepting a plain DECRBY of a counter job's stock.
func listSplitBrainNotes(ctx context.Context, config *jobs.Config, client *redisconn.Client) []string {
	if !slices.ContainsFunc(config.Jobs, func(job *jobs.Job) bool { return job.Counter != nil && job.Counter.AfterLoss == jobs.StopAfterLoss }) {
		return nil
	}
	info, _ := client.ReadShardInfo(ctx, "replication") // the probes report a server that fails
	for _, shard := range info {
		if shard["slave0"] != "" && shard["min_slaves_good_slaves"] == "" {
			return []string{fmt.Sprintf("redis at %s has replicas and min-replicas-to-write 0, so a former master accepts DECRBY after a failover; sell with Take or its script, or set it to the number of replicas", client.Addr)}
		}
	}
	return nil
}
