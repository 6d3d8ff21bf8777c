package reader

import (
	"context"
	"errors"
	"math"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/invalidate"
	"github.com/preheat/preheat/internal/test/testenv"
)

// parseVersion returns the first word of value as a number.
func parseVersion(value string) int64 {
	versionText, _, _ := strings.Cut(value, " ")
	version, _ := strconv.ParseInt(versionText, 10, 64)
	return version
}

// writeRow calls afterCommit, if it is not nil, between the commit and the write to the cache.
func (p *readerFixture) writeRow(db *fakeTable, id, value string, afterCommit func()) error {
	_, err := p.Write(p.t.Context(), id, func(context.Context) (string, error) {
		if db.setRow(id, value); afterCommit != nil {
			afterCommit()
		}
		return value, nil
	})
	return err
}

func TestWriteNeverLeavesAnOlderValue(t *testing.T) {
	t.Parallel()
	ctx, cache, db := t.Context(), testenv.StartRedis(t), newFakeTable()
	first := newFixture(t, cache.Client, db, options{Version: parseVersion, Backup: "backup:{id}"})
	second := newFixture(t, cache.Client, db, options{Version: parseVersion, Local: Local{Size: 10, TTL: time.Hour}})
	getCached := func(id string) string { return cache.Get(ctx, "k:"+id).Val() }

	t.Run("the value is cached, and copies are dropped", func(t *testing.T) {
		db.setRow("a", "1")
		require.Equal(t, "1", second.mustGet("a"))
		cache.Set(ctx, "backup:a", "1", 0)
		require.NoError(t, first.writeRow(db, "a", "2", func() {
			require.LessOrEqual(t, cache.PTTL(ctx, "k:a").Val(), unconfirmedTTL, "a process that dies here leaves the old value")
		}))
		require.Equal(t, "2", getCached("a"))
		require.Greater(t, cache.PTTL(ctx, "k:a").Val(), unconfirmedTTL)
		require.Zero(t, cache.Exists(ctx, "backup:a").Val())
		testenv.WaitUntil(t, "the other process has the new value", func() bool { return second.mustGet("a") == "2" })
	})
	t.Run("a newer write, which is then evicted", func(t *testing.T) {
		older, newer := strconv.Itoa(math.MaxInt64-1), strconv.Itoa(math.MaxInt64)
		require.NoError(t, first.writeRow(db, "b", older, func() {
			require.NoError(t, second.writeRow(db, "b", newer, nil))
			require.Equal(t, newer, getCached("b"))
			cache.Del(ctx, "k:b")
		}))
		require.Empty(t, getCached("b"))
	})
	t.Run("the version key is evicted after a newer write", func(t *testing.T) {
		require.NoError(t, first.writeRow(db, "evicted", "1", func() {
			require.NoError(t, second.writeRow(db, "evicted", "2", nil))
			cache.Del(ctx, cache.Names.BuildVersionKey("k:evicted"))
		}))
		require.Empty(t, getCached("evicted"))
	})
	t.Run("an older write finishes first", func(t *testing.T) {
		require.NoError(t, first.writeRow(db, "c", "2", func() { require.NoError(t, second.writeRow(newFakeTable(), "c", "1", nil)) }))
		require.Equal(t, "2", getCached("c"))
	})
	t.Run("a job writes a newer value", func(t *testing.T) {
		require.NoError(t, first.writeRow(db, "d", "1", func() { cache.Set(ctx, "k:d", "2", time.Hour) }))
		require.Equal(t, "2", getCached("d"))
	})
	t.Run("a job wrote a newer value before the write", func(t *testing.T) {
		cache.Set(ctx, "k:preloaded", "2", time.Hour)
		require.NoError(t, first.writeRow(db, "preloaded", "1", nil))
		require.Equal(t, "2", getCached("preloaded"))
	})
	t.Run("a switch writes an equal or a lower version", func(t *testing.T) {
		for switchedValue, expected := range map[string]string{"2 sale": "2 sale", "1 sale": ""} {
			id := "switched" + switchedValue[:1]
			cache.Set(ctx, "k:"+id, "1 usual", time.Hour)
			require.NoError(t, first.writeRow(db, id, "2 usual", func() { cache.Set(ctx, "k:"+id, switchedValue, time.Hour) }))
			require.Equal(t, expected, getCached(id))
		}
	})
	t.Run("a switch and then another write", func(t *testing.T) {
		require.NoError(t, first.writeRow(db, "overlap", "3 usual", func() {
			cache.Set(ctx, "k:overlap", "1 sale", time.Hour)
			require.NoError(t, second.writeRow(newFakeTable(), "overlap", "2 sale", nil))
		}))
		require.Empty(t, getCached("overlap"))
	})
	t.Run("a switch during a load", func(t *testing.T) {
		db.setRow("loaded", "1 usual")
		breakpoint := db.blockNextLoad(t)
		loaded := first.getAsync(ctx, "loaded")
		<-breakpoint.reached
		cache.Set(ctx, "k:loaded", "1 sale", time.Hour)
		breakpoint.resume()
		<-loaded
		require.Equal(t, "1 sale", getCached("loaded"))
	})
	t.Run("a load finds that the row was deleted", func(t *testing.T) {
		for name, nullTTL := range map[string]time.Duration{"marker": time.Minute, "nomarker": Off} {
			emptyTableReader := newFixture(t, cache.Client, newFakeTable(), options{Version: parseVersion, NullTTL: nullTTL})
			// With a null marker, the key has the same state before and after the second write's commit.
			for _, id := range []string{name, name + "cached"} {
				if id != name {
					require.ErrorIs(t, emptyTableReader.getError(id), ErrNotFound)
				}
				require.NoError(t, first.writeRow(db, id, "1", func() {
					cache.Del(ctx, "k:"+id)
					require.ErrorIs(t, emptyTableReader.getError(id), ErrNotFound)
				}))
				require.ErrorIs(t, emptyTableReader.getError(id), ErrNotFound, id)
			}
		}
	})
	t.Run("the row is invalidated", func(t *testing.T) {
		require.NoError(t, first.writeRow(db, "e", "1", func() { require.NoError(t, second.Invalidate(ctx, "e")) }))
		require.Empty(t, getCached("e"))
	})
	t.Run("an absent key is invalidated as by the CLI, with no Version", func(t *testing.T) {
		require.NoError(t, first.writeRow(db, "absent", "1", func() {
			_, err := invalidate.DeleteKeys(ctx, cache.Client, cache.Names, 0, "k:absent")
			require.NoError(t, err)
		}))
		require.Empty(t, getCached("absent"))
	})
	t.Run("a load that began earlier", func(t *testing.T) {
		db.setRow("f", "1")
		breakpoint := db.blockNextLoad(t)
		loaded := second.getAsync(ctx, "f")
		<-breakpoint.reached
		require.NoError(t, first.writeRow(db, "f", "2", nil))
		breakpoint.resume()
		<-loaded
		require.Equal(t, "2", getCached("f"))
	})
	t.Run("a later load from a standby that lags", func(t *testing.T) {
		require.NoError(t, first.writeRow(db, "g", "2", nil))
		cache.Del(ctx, "k:g")
		db.setRow("g", "1")
		first.mustGet("g")
		require.Empty(t, getCached("g"))
		db.setRow("g", "2")
		first.mustGet("g")
		require.Equal(t, "2", getCached("g"))
	})
	t.Run("a key with no TTL keeps none", func(t *testing.T) {
		cache.Set(ctx, "k:h", "1", 0)
		require.NoError(t, first.writeRow(db, "h", "2", nil))
		require.EqualValues(t, -1, cache.PTTL(ctx, "k:h").Val())
	})
	t.Run("no version, or a failed store, invalidates", func(t *testing.T) {
		cache.MSet(ctx, "k:i", "1", "k:j", "1")
		require.NoError(t, newFixture(t, cache.Client, db, options{}).writeRow(db, "i", "2", nil))
		storeErr := errors.New("the commit's reply was lost")
		_, err := first.Write(ctx, "j", func(context.Context) (string, error) { return "2", storeErr })
		require.ErrorIs(t, err, storeErr)
		require.Zero(t, cache.Exists(ctx, "k:i", "k:j").Val())
	})
}

func TestWriteDuringAnOutageInvalidatesAfterIt(t *testing.T) {
	t.Parallel()
	ctx, cache, db := t.Context(), testenv.StartRedis(t), newFakeTable()
	proxied, proxy := cache.ConnectViaProxy(t)
	cache.Set(ctx, "k:a", "1", 0)
	proxy.RefuseConnections()
	require.ErrorIs(t, newFixture(t, proxied.Client, db, options{Version: parseVersion}).writeRow(db, "a", "2", nil), ErrNotCached)
	require.Equal(t, "2", db.rows["a"])
	proxy.Restore()
	testenv.WaitUntil(t, "the old value is deleted", func() bool { return cache.Exists(ctx, "k:a").Val() == 0 })
}
