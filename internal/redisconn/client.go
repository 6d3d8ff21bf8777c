// Package redisconn is preheat's Redis client: connections and their budget, TLS, error classification, INFO and SCAN.
package redisconn

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/jobs"
)

const (
	defaultDialTimeout = 2 * time.Second
	// defaultReadTimeout is how long a server may send nothing before it counts as unresponsive.
	defaultReadTimeout = 3 * time.Second
	defaultIdleTimeout = 5 * time.Second
	idleCheckInterval  = time.Second
	// minPoolTimeout bounds the wait for a connection, which may be queued behind the batches of several jobs.
	minPoolTimeout = 10 * time.Second
)

// Client is a connection pool to one deployment, in any mode. It never repeats
// a command on a standalone server; on a Cluster go-redis may, so every write
// must be idempotent.
//
// The pool may have as few as four connections for each server, so a caller
// must not hold one (redis.Client.Conn) while it sends through another.
type Client struct {
	redis.UniversalClient
	Names format.Names
	// Addr identifies the server in messages. It contains no password.
	Addr        string
	ReadTimeout time.Duration
	// Database is the index in the URL.
	Database int

	mode       jobs.Mode
	masterName string
	poolSize   int
	// budget is nil on a Cluster, where each node has its own.
	budget *connectionBudget
}

// go-redis logs dial failures by itself; preheat reports them as errors.
var disableDriverLogging = sync.OnceFunc(logging.Disable)

// Open creates a client. It does not connect.
func Open(settings jobs.Redis, prefix string) (*Client, error) {
	disableDriverLogging()
	redisURL, err := jobs.ParseRedisURL(settings.URL)
	if err != nil {
		return nil, fmt.Errorf("the Redis URL %w", err)
	}
	if _, err := loadTLSConfig(settings.TLS); err != nil {
		return nil, err
	}
	connector := &connector{
		settings: settings, url: redisURL, dialTimeout: cmp.Or(redisURL.DialTimeout, defaultDialTimeout),
		usesTLS: redisURL.UsesTLS || settings.TLS != jobs.TLS{},
	}
	c := &Client{
		Names: format.Names(prefix), Addr: redisURL.Addresses[0], mode: settings.Mode, masterName: settings.Master, Database: redisURL.Database,
		poolSize: cmp.Or(settings.PoolSize, redisURL.PoolSize, jobs.DefaultPoolSize), ReadTimeout: cmp.Or(redisURL.ReadTimeout, defaultReadTimeout),
	}
	options := &redis.UniversalOptions{
		Addrs: redisURL.Addresses, DB: redisURL.Database, MasterName: settings.Master,
		Dialer: connector.dial, CredentialsProviderContext: connector.readCredentials,

		Protocol: 2, DisableIdentity: true, MaxRetries: -1, DialerRetries: 1, ContextTimeoutEnabled: true,
		ReadTimeout: c.ReadTimeout, WriteTimeout: cmp.Or(redisURL.WriteTimeout, c.ReadTimeout), WriteBufferSize: 128 << 10,
		// The connector enforces dial_timeout. This one also covers the diagnosis of a failed
		// handshake, and the fallback from an unresponsive sentinel to the others.
		DialTimeout: 4*connector.dialTimeout + c.ReadTimeout,
		// go-redis's separate pool for pipelines would exceed the budget.
		PoolSize: c.poolSize, PipelinePoolSize: -1, PoolTimeout: max(minPoolTimeout, c.ReadTimeout),
		ConnMaxIdleTime: cmp.Or(redisURL.IdleTimeout, defaultIdleTimeout), ConnMaxLifetime: redisURL.MaxConnectionAge,
		ConnMaxLifetimeReapInterval: idleCheckInterval,
		MaintNotificationsConfig:    &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	}
	addServerHooks := func(server *redis.Client) *connectionBudget {
		budget := &connectionBudget{server: server, permits: make(chan struct{}, c.CountBulkConnections())}
		server.AddHook(budget)
		server.AddHook(handshakeHook{connector: connector, address: server.Options().Addr})
		return budget
	}
	switch settings.Mode {
	case jobs.Cluster:
		clusterOptions := options.Cluster()
		if connector.usesTLS {
			// The connector does the handshake. This makes go-redis select each node's TLS port.
			clusterOptions.TLSConfig = &tls.Config{MinVersion: tls.VersionTLS12}
		}
		clusterOptions.NewClient = func(nodeOptions *redis.Options) *redis.Client {
			nodeOptions.DB = redisURL.Database // ClusterOptions has no DB, but Valkey 9 has databases in a Cluster
			node := redis.NewClient(nodeOptions)
			addServerHooks(node)
			return node
		}
		c.UniversalClient = redis.NewClusterClient(clusterOptions)
	case jobs.Sentinel:
		c.Addr = fmt.Sprintf("%s (sentinels of master %s)", strings.Join(redisURL.Addresses, ", "), settings.Master)
		options.Dialer = connector.dialSentinelOrMaster
		master := redis.NewFailoverClient(options.Failover())
		master.Options().Network = masterNetwork
		c.UniversalClient, c.budget = master, addServerHooks(master)
	default:
		server := redis.NewClient(options.Simple())
		c.UniversalClient, c.budget = server, addServerHooks(server)
	}
	c.AddHook(sizeLimitHook{})
	return c, nil
}

// IsCluster reports whether keys are spread over slots, so that one command cannot use any two.
// That is so on a Cluster and behind a sharding proxy.
func (c *Client) IsCluster() bool {
	_, isClusterClient := c.UniversalClient.(*redis.ClusterClient)
	return isClusterClient || c.mode == jobs.Proxy
}

// ForEachShard calls visit for every master that has a slot, at the same time on a Cluster. A sharding proxy counts as one master.
func (c *Client) ForEachShard(ctx context.Context, visit func(context.Context, *redis.Client) error) error {
	if cluster, isCluster := c.UniversalClient.(*redis.ClusterClient); isCluster {
		return cluster.ForEachMaster(ctx, func(ctx context.Context, shard *redis.Client) (err error) {
			defer recovery.CapturePanic(&err)
			if !c.hasSlot(ctx, cluster, shard) {
				return nil
			}
			return visit(ctx, shard)
		})
	}
	return visit(ctx, c.UniversalClient.(*redis.Client))
}
