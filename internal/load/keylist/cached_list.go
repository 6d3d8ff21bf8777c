package keylist

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/preheat/preheat/internal/redisconn"
)

// CachedList answers repeated look-ups in one job's key list, and reads the list
// again only when it has changed. It is safe for concurrent use.
type CachedList struct {
	client  *redisconn.Client
	jobName string
	ttl     time.Duration
	// semaphore is a mutex whose wait a context can end.
	semaphore chan struct{}
	snapshot  atomic.Pointer[listSnapshot]
}

type listSnapshot struct {
	keys    *Keys
	version listVersion
}

// listVersion changes when a run appends to a list or replaces it.
type listVersion struct {
	length                 int64
	firstChunk, finalChunk string
}

// NewCachedList returns a list that frees its memory ttl after each read.
func NewCachedList(client *redisconn.Client, jobName string, ttl time.Duration) *CachedList {
	return &CachedList{client: client, jobName: jobName, ttl: ttl, semaphore: make(chan struct{}, 1)}
}

// SelectListedKeys returns the keys that the list contains.
func (l *CachedList) SelectListedKeys(ctx context.Context, keys []string) (map[string]bool, error) {
	return l.selectKeys(ctx, keys, (*Keys).Contains)
}

// SelectWholeRunKeys is SelectListedKeys without the keys that only a run with other params has written.
func (l *CachedList) SelectWholeRunKeys(ctx context.Context, keys []string) (map[string]bool, error) {
	return l.selectKeys(ctx, keys, func(list *Keys, key []byte) bool { return list.Contains(key) && !list.containsPartial(key) })
}

func (l *CachedList) selectKeys(ctx context.Context, keys []string, predicate func(*Keys, []byte) bool) (map[string]bool, error) {
	select {
	case l.semaphore <- struct{}{}:
		defer func() { <-l.semaphore }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	version, err := l.readVersion(ctx)
	if err != nil {
		return nil, err
	}
	snapshot := l.snapshot.Load()
	if snapshot == nil || snapshot.version != version {
		snapshot = &listSnapshot{version: version}
		if snapshot.keys, err = ReadKeys(ctx, l.client, l.jobName); err != nil {
			return nil, err
		}
		if l.snapshot.Swap(snapshot) == nil {
			time.AfterFunc(l.ttl, func() { l.snapshot.Store(nil) })
		}
	}
	listedKeys := map[string]bool{}
	for _, key := range keys {
		if predicate(snapshot.keys, []byte(key)) {
			listedKeys[key] = true
		}
	}
	return listedKeys, nil
}

func (l *CachedList) readVersion(ctx context.Context) (listVersion, error) {
	listKey, pipe := l.client.Names.BuildJobKey(l.jobName, ListName), l.client.Pipeline()
	length, firstChunk, finalChunk := pipe.LLen(ctx, listKey), pipe.LIndex(ctx, listKey, 1), pipe.LIndex(ctx, listKey, -1)
	cmds, _ := pipe.Exec(ctx) // a missing list gives redis.Nil, which FindFirstError ignores
	return listVersion{length.Val(), firstChunk.Val(), finalChunk.Val()}, l.client.WrapError(redisconn.FindFirstError(cmds))
}
