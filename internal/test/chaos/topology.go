package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/test/servers"
)

// The topologies.
const (
	standalone = "standalone"
	sentinel   = "sentinel"
	cluster    = "cluster"
)

// topology is a Redis deployment in which each master has one replica.
type topology interface {
	// getURL returns a daemon's Redis URL, and getSettings the other `redis:` settings of the jobs file.
	getURL(daemon int) string
	getSettings() string
	// getClient returns the client of the application and the auditor, which bypasses the daemons' proxies.
	getClient() redis.UniversalClient
	// getProxy returns the proxy between a daemon and a shard. It is nil for Sentinel, which announces the server's own address.
	getProxy(daemon, getShard int) *servers.Proxy
	// getShard, like the other methods, takes shard modulo the number of shards.
	getShard(getShard int) (master, replica *servers.Node)
	// triggerFailover promotes a shard's replica. With killsMaster, it kills the master first.
	triggerFailover(shard int, killsMaster bool) error
	close()
}

func startTopology(name string) (topology, error) {
	switch name {
	case standalone:
		return startStandalone()
	case sentinel:
		return startSentinel()
	case cluster:
		return startCluster()
	}
	return nil, fmt.Errorf("unknown -topology %q; use one of %s, %s, %s", name, standalone, sentinel, cluster)
}

func init() { logging.Disable() } // go-redis would log every failed dial

func executeCommand(node *servers.Node, command ...any) error {
	return node.Client.Do(context.Background(), command...).Err()
}

// waitForReplication returns a time such that the replica has every write that the master acknowledged before it.
func waitForReplication(ctx context.Context, master, replica *servers.Node) (time.Time, error) {
	readPosition := func(node *servers.Node) (masterID string, offset int64) {
		info := node.Client.InfoMap(ctx, "replication")
		_, _ = fmt.Sscan(info.Item("Replication", "master_repl_offset"), &offset) // offset stays 0 if INFO failed
		return info.Item("Replication", "master_replid"), offset
	}
	for start := time.Now(); time.Since(start) < waitTimeout; {
		sampleTime := time.Now()
		masterID, masterOffset := readPosition(master)
		if err := retry.Sleep(ctx, pollInterval); err != nil {
			return sampleTime, err
		}
		if replicaID, replicaOffset := readPosition(replica); masterID != "" && replicaID == masterID && replicaOffset >= masterOffset {
			return sampleTime, nil
		}
	}
	return time.Time{}, fmt.Errorf("replica %s did not reach the offset of master %s within %v", replica.Addr(), master.Addr(), waitTimeout)
}

// detachReplica stops replication until reattachReplica, by setting a masterauth that the master rejects.
func detachReplica(replica *servers.Node) error {
	return errors.Join(executeCommand(replica, "CONFIG", "SET", "masterauth", "wrong"), executeCommand(replica, "CLIENT", "KILL", "TYPE", "master"))
}

func reattachReplica(replica *servers.Node) error {
	return executeCommand(replica, "CONFIG", "SET", "masterauth", "")
}
