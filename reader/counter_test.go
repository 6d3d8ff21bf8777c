package reader

import (
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/test/testenv"
)

func TestCounter(t *testing.T) {
	t.Parallel()
	ctx, cache := t.Context(), testenv.StartRedis(t)
	for key, value := range map[string]int{"likes:1:0": 100, "likes:1:1": 0, "stock:1": 3} {
		require.NoError(t, cache.Do(ctx, "set", key, value, "pxat", format.NewCounterVersion().GetExpiryMillis()).Err())
	}
	proxy := testenv.StartProxy(t, cache.Server.Addr())
	client := redis.NewClient(&redis.Options{Addr: proxy.Addr()}) // which repeats commands by default
	defer client.Close()
	likes, err := NewCounter[int](client, CounterOptions{Key: "likes:{id}", Shards: 2})
	require.NoError(t, err)
	stock, err := NewCounter[int](client, CounterOptions{Key: "stock:{id}"})
	require.NoError(t, err)

	for range 64 {
		require.NoError(t, likes.Add(ctx, 1, 1))
	}
	proxy.CutAfter("likes:1")
	require.Error(t, likes.Add(ctx, 1, 1))
	sum, err := likes.Get(ctx, 1)
	require.NoError(t, err)
	require.EqualValues(t, 165, sum, "a lost reply counts once")
	require.NotContains(t, []string{"0", "65"}, cache.Get(ctx, "likes:1:1").Val(), "both shards are used")
	_, err = likes.Take(ctx, 1, 1)
	require.ErrorContains(t, err, "Shards 1")

	_, err = stock.Take(ctx, 1, 2)
	require.ErrorIs(t, err, ErrNotSeeded, "no pass has checked the server")
	replicationID := cache.InfoMap(ctx, "replication").Item("Replication", "master_replid")
	require.NoError(t, cache.Set(ctx, "preheat:counter-servers:1:stock:*", replicationID+":0:0", 0).Err())
	remaining, err := stock.Take(ctx, 1, 2)
	require.NoError(t, err)
	require.EqualValues(t, 1, remaining)
	_, err = stock.Take(ctx, 1, 2)
	require.ErrorIs(t, err, ErrInsufficient)
	require.NoError(t, cache.Set(ctx, "preheat:counter-servers:1:stock:*", replicationID+":1:0", 0).Err())
	stock.permits.Load().readAt = time.Now().Add(-permitCacheDuration)
	_, err = stock.Take(ctx, 1, 1)
	require.ErrorIs(t, err, ErrNotSeeded, "the master lacks a replica that the cached permit did not expect")

	require.ErrorIs(t, stock.Add(ctx, 2, 1), ErrNotSeeded)
	require.Zero(t, cache.Exists(ctx, "stock:2").Val())
	cache.Incr(ctx, "stock:2")
	_, err = stock.Get(ctx, 2)
	require.ErrorIs(t, err, ErrNotSeeded)
}
