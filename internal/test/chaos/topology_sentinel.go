package main

import (
	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/test/servers"
)

type sentinelRedis struct {
	*servers.Sentinel
	directClient *redis.Client
}

func startSentinel() (topology, error) {
	s, err := servers.StartSentinel()
	if err != nil {
		return nil, err
	}
	options := &redis.FailoverOptions{MasterName: servers.SentinelMaster, SentinelAddrs: []string{s.Monitor.Addr()}}
	return &sentinelRedis{s, redis.NewFailoverClient(options)}, nil
}

func (s *sentinelRedis) getURL(int) string { return s.URL() }
func (s *sentinelRedis) getSettings() string {
	return ", mode: sentinel, master: " + servers.SentinelMaster
}
func (s *sentinelRedis) getClient() redis.UniversalClient             { return s.directClient }
func (s *sentinelRedis) getProxy(int, int) *servers.Proxy             { return nil }
func (s *sentinelRedis) getShard(int) (master, replica *servers.Node) { return s.Master, s.Replica }

func (s *sentinelRedis) triggerFailover(_ int, killsMaster bool) error {
	if killsMaster {
		return s.CrashMaster()
	}
	return s.Failover()
}

func (s *sentinelRedis) close() {
	s.directClient.Close()
	s.Close()
}
