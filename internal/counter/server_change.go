package counter

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
)

// infoSection has both run_id and master_replid.
const infoSection = "default"

// masterSet identifies the masters of a Redis deployment at one time. Its lists are sorted.
type masterSet struct {
	ServerIDs      []string `json:"server_ids,omitempty"`
	ReplicationIDs []string `json:"replication_ids,omitempty"`
	// ReplicatedBytes has, by run_id, what a master has received while it was a replica.
	ReplicatedBytes map[string]string `json:"replicated_bytes,omitempty"`
	// ReplicaCounts has, by master_replid, the replicas that a master is expected to have, unless that is none.
	ReplicaCounts map[string]int `json:"replica_counts,omitempty"`
}

func newMasterSet(info redisconn.Info) masterSet {
	masters := masterSet{ServerIDs: info.ListServerIDs(), ReplicatedBytes: map[string]string{}}
	for _, shard := range info {
		masters.ReplicatedBytes[shard["run_id"]] = shard["total_net_repl_input_bytes"]
		if id := shard["master_replid"]; id != "" {
			masters.ReplicationIDs = append(masters.ReplicationIDs, id)
		}
	}
	slices.Sort(masters.ReplicationIDs)
	return masters
}

func (m masterSet) isEqual(other masterSet) bool {
	return slices.Equal(m.ServerIDs, other.ServerIDs) && slices.Equal(m.ReplicationIDs, other.ReplicationIDs) && maps.Equal(m.ReplicaCounts, other.ReplicaCounts)
}

// hasFailedBack reports whether shard is one of m that has since been a replica. Its master_replid also changes when its
// first replica connects or its backlog is freed. Only a promotion leaves a master_replid2, which those two events clear.
func (m masterSet) hasFailedBack(shard map[string]string) bool {
	runID, replicatedBytes := shard["run_id"], shard["total_net_repl_input_bytes"]
	return slices.Contains(m.ServerIDs, runID) && !slices.Contains(m.ReplicationIDs, shard["master_replid"]) &&
		(strings.Trim(shard["master_replid2"], "0") != "" || replicatedBytes != "0" && replicatedBytes != m.ReplicatedBytes[runID])
}

// isAnyReplaced reports whether one of m has restarted or failed over, according to the current info. A master that
// is gone without a successor has only given up its slots.
func (m masterSet) isAnyReplaced(info redisconn.Info) bool {
	hasNewMaster := slices.ContainsFunc(info, func(shard map[string]string) bool { return !slices.Contains(m.ServerIDs, shard["run_id"]) })
	return hasNewMaster && info.IsServerReplaced(m.ServerIDs) || slices.ContainsFunc(info, m.hasFailedBack)
}

// findSlotsOnNewServers returns the slots whose master is not one of earlierMasters, or has failed back. After an error it
// excludes all slots, so that the next pass repeats the check.
func (k *keyspace) findSlotsOnNewServers(ctx context.Context, earlierMasters masterSet) map[*slot]bool {
	var mutex sync.Mutex
	isOnNewServer := map[*slot]bool{}
	cluster, isCluster := k.client.UniversalClient.(*redis.ClusterClient)
	err := k.client.ForEachShard(ctx, func(ctx context.Context, shard *redis.Client) error {
		text, err := shard.Info(ctx, infoSection).Result()
		if info := redisconn.ParseInfo(text); err != nil || slices.Contains(earlierMasters.ServerIDs, info["run_id"]) && !earlierMasters.hasFailedBack(info) {
			return err
		}
		mutex.Lock()
		defer mutex.Unlock()
		for _, s := range k.slots {
			master := shard
			if isCluster {
				if master, err = cluster.MasterForKey(ctx, s.markerKey); err != nil {
					return err
				}
			}
			if master == shard {
				isOnNewServer[s] = true
			}
		}
		return nil
	})
	if err != nil {
		for _, s := range k.slots {
			k.excludeSlot(s, err)
		}
	}
	return isOnNewServer
}
