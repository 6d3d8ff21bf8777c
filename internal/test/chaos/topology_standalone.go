package main

import (
	"errors"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/test/servers"
)

// managedRedis is a managed service: clients know one address, which a failover points at the replica.
type managedRedis struct {
	master, replica *servers.Node
	// proxies has one for each daemon, then the application's.
	proxies      []*servers.Proxy
	directClient *redis.Client
}

func startStandalone() (topology, error) {
	m := &managedRedis{}
	if err := m.start(); err != nil {
		m.close()
		return nil, err
	}
	return m, nil
}

func (m *managedRedis) start() (err error) {
	for _, node := range []**servers.Node{&m.master, &m.replica} {
		if *node, err = servers.StartNode(); err != nil {
			return err
		}
	}
	for range daemonCount + 1 {
		link, err := servers.StartProxy(m.master.Addr())
		if err != nil {
			return err
		}
		m.proxies = append(m.proxies, link)
	}
	m.directClient = redis.NewClient(&redis.Options{Addr: m.proxies[daemonCount].Addr()})
	return m.replica.ReplicateFrom(m.master)
}

func (m *managedRedis) getURL(daemon int) string                     { return "redis://" + m.proxies[daemon].Addr() }
func (m *managedRedis) getSettings() string                          { return "" }
func (m *managedRedis) getClient() redis.UniversalClient             { return m.directClient }
func (m *managedRedis) getProxy(daemon, _ int) *servers.Proxy        { return m.proxies[daemon] }
func (m *managedRedis) getShard(int) (master, replica *servers.Node) { return m.master, m.replica }

// triggerFailover without killsMaster leaves connections open to the old master, which soon rejects their writes.
func (m *managedRedis) triggerFailover(_ int, killsMaster bool) (err error) {
	if killsMaster {
		m.master.Kill()
	}
	m.master, m.replica = m.replica, m.master
	if err := executeCommand(m.master, "REPLICAOF", "NO", "ONE"); err != nil {
		return err
	}
	for _, link := range m.proxies {
		link.SetTarget(m.master.Addr())
	}
	if killsMaster {
		err = m.replica.Restart()
	}
	err = errors.Join(err, m.replica.ReplicateFrom(m.master))
	m.proxies[daemonCount].CloseConnections() // the auditor must not read from the replica
	return err
}

func (m *managedRedis) close() {
	if m.directClient != nil {
		m.directClient.Close()
	}
	for _, link := range m.proxies {
		link.Close()
	}
	for _, node := range []*servers.Node{m.replica, m.master} {
		if node != nil {
			node.Close()
		}
	}
}
