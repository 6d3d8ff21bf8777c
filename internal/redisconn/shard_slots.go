package redisconn

import (
	"context"
	"maps"
	"slices"

	"github.com/redis/go-redis/v9"
	"github.com/zeebo/xxh3"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/jobs"
)

// proxySlotCount is the number of slots that stand in for the shards behind a proxy, whose layout is unknown.
const proxySlotCount = 16

// ListShardSlots returns one slot of each master of a Cluster, for keys that must exist on every shard.
func (c *Client) ListShardSlots(ctx context.Context) ([]int, error) {
	if c.mode == jobs.Proxy {
		// These reach each of up to 16 shards, whether slots are assigned in equal ranges or by modulo.
		slots := make([]int, proxySlotCount)
		for i := range slots {
			slots[i] = i*format.SlotCount/proxySlotCount + i
		}
		return slots, nil
	}
	ranges, err := c.ClusterSlots(ctx).Result()
	return selectShardSlots(ranges), c.WrapError(err)
}

// hasSlot is false for a master without slots in the client's map. Redis 7.0 lists a failed master as such a shard, from its
// failover until it returns. A slot without a usable master counts as everyone's, so that the caller gets the error.
func (c *Client) hasSlot(ctx context.Context, cluster *redis.ClusterClient, master *redis.Client) bool {
	const stride = 6257 // odd, so it reaches every slot, and each large range within a few steps
	for i := range format.SlotCount {
		if owner, err := cluster.MasterForKey(ctx, c.Names.BuildKeyInSlot(i*stride%format.SlotCount, "")); err != nil || owner == master {
			return true
		}
	}
	return false
}

// selectShardSlots selects the slot with the lowest hash of each master. All replicas
// agree on it, and moving a few slots seldom changes it.
func selectShardSlots(ranges []redis.ClusterSlot) []int {
	computeRank := func(slot int) uint64 { return xxh3.Hash([]byte{byte(slot), byte(slot >> 8)}) }
	slotByMaster := map[string]int{}
	for _, r := range ranges {
		best, isSeen := slotByMaster[r.Nodes[0].ID]
		for slot := r.Start; slot <= r.End; slot++ {
			if !isSeen || computeRank(slot) < computeRank(best) {
				best, isSeen = slot, true
			}
		}
		slotByMaster[r.Nodes[0].ID] = best
	}
	return slices.Sorted(maps.Values(slotByMaster))
}
