package state

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"
)

const (
	cacheListField = "list"
	// maxCacheAliases bounds each of a cache's lists of addresses and replaced servers.
	maxCacheAliases = 64
)

// knownCache is one of the caches that share a state Redis. Its position in the list is its CacheIndex.
// Nothing in the cache itself identifies it, since a flush would delete that and a copy would duplicate it.
type knownCache struct {
	// ServerIDs identify the cache under any spelling of its URL.
	ServerIDs serverIDs `json:"server_ids,omitempty"`
	// AddressDigests identify it after a restart or a failover.
	AddressDigests []string `json:"address_digests,omitempty"`
	// ReplacedServerIDs were succeeded at one of those addresses. One that is seen
	// again is a second cache with the same address, such as localhost.
	ReplacedServerIDs serverIDs `json:"replaced_server_ids,omitempty"`
}

// cacheResolver holds the last result of resolveCacheIndex.
type cacheResolver struct {
	mu            sync.Mutex
	addressDigest string
	cacheIndex    int
	resolvedAt    time.Time
}

// SetCacheAddress sets the parts of the cache's address. Call it before any other method.
func (s *Store) SetCacheAddress(parts ...string) { s.resolver.addressDigest = computeDigest(parts...) }

var errUnchanged = errors.New("the list of caches is unchanged")

// resolveCacheIndex returns the cache's position in the list in the state Redis, and adds it if necessary.
func (s *Store) resolveCacheIndex(ctx context.Context) (cacheIndex int, err error) {
	if s.client == s.cache {
		return 0, nil
	}
	resolver := &s.resolver
	resolver.mu.Lock()
	defer resolver.mu.Unlock()
	if time.Since(resolver.resolvedAt) < serverIDsTTL {
		return resolver.cacheIndex, nil
	}
	// While the cache is down, its address is enough to read its records.
	ids, cacheErr := s.readServerIDs(ctx)
	caches := table[[]knownCache]{s.client, s.client.Names.BuildGlobalKey("caches")}
	_, err = caches.updateField(ctx, cacheListField, func(list *[]knownCache) error {
		cacheIndex = findCache(*list, ids, resolver.addressDigest)
		if cacheErr != nil {
			return errUnchanged
		}
		if cacheIndex == len(*list) {
			*list = append(*list, knownCache{})
		}
		if !(*list)[cacheIndex].registerServers(ids, resolver.addressDigest) {
			return errUnchanged
		}
		return nil
	})
	if err != nil && !errors.Is(err, errUnchanged) {
		return 0, err
	}
	if cacheErr == nil {
		resolver.cacheIndex, resolver.resolvedAt = cacheIndex, time.Now()
	}
	return cacheIndex, nil
}

// findCache returns the index of the cache with these servers or this address, or len(caches) if it is new.
func findCache(caches []knownCache, ids serverIDs, addressDigest string) int {
	if index := slices.IndexFunc(caches, func(c knownCache) bool { return c.ServerIDs.hasOverlap(ids) }); index >= 0 {
		return index
	}
	wasReplaced := slices.ContainsFunc(caches, func(c knownCache) bool { return c.ReplacedServerIDs.hasOverlap(ids) })
	index := slices.IndexFunc(caches, func(c knownCache) bool { return slices.Contains(c.AddressDigests, addressDigest) })
	if index < 0 || wasReplaced {
		return len(caches)
	}
	return index
}

// registerServers records the cache's current servers and one of its addresses, and reports whether either is new.
func (c *knownCache) registerServers(ids serverIDs, addressDigest string) (hasChanged bool) {
	if !slices.Contains(c.AddressDigests, addressDigest) {
		c.AddressDigests, hasChanged = appendAliases(c.AddressDigests, addressDigest), true
	}
	if !c.ServerIDs.hasOverlap(ids) {
		c.ReplacedServerIDs = appendAliases(c.ReplacedServerIDs, c.ServerIDs...)
	}
	if !slices.Equal(c.ServerIDs, ids) {
		c.ServerIDs, hasChanged = ids, true
	}
	return hasChanged
}

func appendAliases(aliases []string, more ...string) []string {
	aliases = append(aliases, more...)
	return aliases[max(0, len(aliases)-maxCacheAliases):]
}
