package servers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/preheat/preheat/internal/format"
)

// ClusterOptions configure a Cluster. The zero value gives three masters.
type ClusterOptions struct {
	ShardCount int
	// Replicas gives each master one replica, as a failover needs.
	Replicas bool
	// Proxied puts each node behind a Proxy, to which the Cluster sends clients.
	Proxied bool
	// Args are extra options for every node.
	Args []string
}

// Cluster is a temporary Redis Cluster. Its methods are not safe for concurrent use.
type Cluster struct {
	// Masters and Replicas are indexed by shard. A failover swaps the two of a shard.
	Masters, Replicas []*Node
	shardOfSlot       [format.SlotCount]int
}

// StartCluster starts a Cluster with the hash slots divided evenly, and waits until it accepts writes.
func StartCluster(options ClusterOptions) (*Cluster, error) {
	c := &Cluster{}
	if err := c.start(options); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Cluster) start(options ClusterOptions) error {
	shardCount := cmp.Or(options.ShardCount, 3)
	for shard := range shardCount {
		if err := c.addNode(&c.Masters, options); err != nil {
			return err
		}
		first, end := shard*format.SlotCount/shardCount, (shard+1)*format.SlotCount/shardCount
		for slot := first; slot < end; slot++ {
			c.shardOfSlot[slot] = shard
		}
		if err := c.Masters[shard].executeCommand("CLUSTER", "ADDSLOTSRANGE", first, end-1); err != nil {
			return err
		}
	}
	for shard := 0; options.Replicas && shard < shardCount; shard++ {
		if err := c.addNode(&c.Replicas, options); err != nil {
			return err
		}
	}
	for shard, replica := range c.Replicas {
		// CLUSTER REPLICATE fails until the replica knows the master's ID.
		if err := retryUntilSuccess(func() error { return replica.executeCommand("CLUSTER", "REPLICATE", c.Masters[shard].id) }); err != nil {
			return err
		}
	}
	return c.WaitUntilReady()
}

// addNode starts a node and sends CLUSTER MEET to every other, which is faster than gossip.
func (c *Cluster) addNode(nodes *[]*Node, options ClusterOptions) error {
	// The default bus port, the client port plus 10,000, may be in use or out of range.
	busPort, err := ReservePort()
	if err != nil {
		return err
	}
	server, err := StartRedis(slices.Concat(replicationArgs, []string{
		"--cluster-enabled", "yes", "--cluster-port", strconv.Itoa(busPort), "--cluster-node-timeout", "3000",
		"--cluster-allow-replica-migration", "no",
	}, options.Args)...)
	if err != nil {
		return err
	}
	node, others := newNode(server), c.Nodes()
	*nodes = append(*nodes, node)
	if options.Proxied {
		if node.Proxy, err = StartProxy(server.Addr()); err != nil {
			return err
		}
		server.args = append(server.args, "--cluster-announce-port", strconv.Itoa(node.Proxy.Port))
		if err := server.Restart(); err != nil {
			return err
		}
	}
	node.id, err = node.Client.ClusterMyID(context.Background()).Result()
	err = errors.Join(err, node.executeCommand("CLUSTER", "SET-CONFIG-EPOCH", len(others)+1))
	for _, other := range others {
		err = errors.Join(err, other.executeCommand("CLUSTER", "MEET", "127.0.0.1", server.Port, busPort))
	}
	return err
}

// WaitUntilReady waits until all nodes are running, agree on the topology and accept writes.
func (c *Cluster) WaitUntilReady() error {
	for _, node := range c.Nodes() {
		for shard, replica := range c.Replicas {
			if err := node.waitForReply(replica.id, "CLUSTER", "REPLICAS", c.Masters[shard].id); err != nil {
				return err
			}
		}
		if err := node.waitForReply("cluster_state:ok", "CLUSTER", "INFO"); err != nil {
			return err
		}
	}
	for _, replica := range c.Replicas {
		if err := replica.waitUntilSynced(); err != nil {
			return err
		}
	}
	return nil
}

// Nodes returns the masters, then the replicas.
func (c *Cluster) Nodes() []*Node { return slices.Concat(c.Masters, c.Replicas) }

// URL returns the redis:// URL of one seed node.
func (c *Cluster) URL() string {
	if proxy := c.Masters[0].Proxy; proxy != nil {
		return "redis://" + proxy.Addr()
	}
	return c.Masters[0].URL()
}

// FindShard returns the index of the shard that owns key.
func (c *Cluster) FindShard(key string) int { return c.shardOfSlot[format.ComputeSlot(key)] }

// Flush deletes all keys of one shard.
func (c *Cluster) Flush(shard int) error { return c.Masters[shard].executeCommand("FLUSHALL") }

// Failover promotes a shard's replica gracefully, so that no write is lost.
func (c *Cluster) Failover(shard int) error {
	if err := c.waitUntilSlotsKnown(c.Replicas[shard]); err != nil {
		return err
	}
	if err := c.promoteReplica(shard, "CLUSTER", "FAILOVER"); err != nil {
		return err
	}
	return c.WaitUntilReady()
}

// CrashMaster kills a shard's master and promotes its replica, which may be missing
// the last writes. The old master restarts as the replica.
func (c *Cluster) CrashMaster(shard int) error {
	if err := c.waitUntilSlotsKnown(c.Replicas[shard]); err != nil {
		return err
	}
	c.Masters[shard].Kill()
	if err := c.promoteReplica(shard, "CLUSTER", "FAILOVER", "TAKEOVER"); err != nil {
		return err
	}
	if err := c.Replicas[shard].Restart(); err != nil {
		return err
	}
	return c.WaitUntilReady()
}

// waitUntilSlotsKnown waits until replica knows the current owner of every
// slot. If promoted earlier, it would claim migrated slots.
func (c *Cluster) waitUntilSlotsKnown(replica *Node) error {
	return retryUntilSuccess(func() error {
		//nolint:staticcheck // unlike CLUSTER SHARDS, its reply is the same on Redis and Valkey
		ranges, err := replica.Client.ClusterSlots(context.Background()).Result()
		for _, r := range ranges {
			for _, shard := range c.shardOfSlot[r.Start : r.End+1] {
				if r.Nodes[0].ID != c.Masters[shard].id {
					return fmt.Errorf("%s has a stale owner for a slot from %d to %d", replica.Addr(), r.Start, r.End)
				}
			}
		}
		return err
	})
}

func (c *Cluster) promoteReplica(shard int, command ...any) error {
	if err := c.Replicas[shard].executeCommand(command...); err != nil {
		return fmt.Errorf("failover of shard %d: %w", shard, err)
	}
	c.Masters[shard], c.Replicas[shard] = c.Replicas[shard], c.Masters[shard]
	return c.Masters[shard].waitForReply("role:master", "INFO", "replication")
}

// Close stops all nodes.
func (c *Cluster) Close() {
	for _, node := range c.Nodes() {
		node.Close()
	}
}
