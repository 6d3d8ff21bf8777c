package main

import (
	"context"
	"net"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/test/servers"
)

const shardCount = 3

// clusterRedis has a proxy in front of each node, which all daemons share.
type clusterRedis struct {
	*servers.Cluster
	directClient *redis.ClusterClient
}

func startCluster() (topology, error) {
	// Automatic failover is off, so that the suite knows when writes may have been lost.
	c, err := servers.StartCluster(servers.ClusterOptions{
		ShardCount: shardCount, Replicas: true, Proxied: true, Args: []string{"--cluster-replica-no-failover", "yes"},
	})
	if err != nil {
		return nil, err
	}
	nodeAddrByProxyAddr := map[string]string{}
	var addrs []string
	for _, node := range c.Nodes() {
		nodeAddrByProxyAddr[node.Proxy.Addr()], addrs = node.Addr(), append(addrs, node.Proxy.Addr())
	}
	dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, nodeAddrByProxyAddr[addr])
	}
	return &clusterRedis{c, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs, Dialer: dial})}, nil
}

func (c *clusterRedis) getURL(int) string                { return c.URL() }
func (c *clusterRedis) getSettings() string              { return ", mode: cluster" }
func (c *clusterRedis) getClient() redis.UniversalClient { return c.directClient }
func (c *clusterRedis) getProxy(_, shard int) *servers.Proxy {
	return c.Masters[shard%shardCount].Proxy
}

func (c *clusterRedis) getShard(shard int) (master, replica *servers.Node) {
	return c.Masters[shard%shardCount], c.Replicas[shard%shardCount]
}

func (c *clusterRedis) triggerFailover(shard int, killsMaster bool) error {
	if killsMaster {
		return c.CrashMaster(shard % shardCount)
	}
	return c.Failover(shard % shardCount)
}

func (c *clusterRedis) close() {
	c.directClient.Close()
	c.Close()
}
