package reader

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/test/testenv"
)

// releasedBaseRules are those of the first release, and must suffice for every process that does not call Write.
const releasedBaseRules = "+get +mget +exists +eval +set +unlink +pttl +pexpire +publish +subscribe +ping +time +zadd +zcard"

func TestBasePermissionsSufficeBesideAWriter(t *testing.T) {
	t.Parallel()
	manual, err := os.ReadFile("../docs/reader.md")
	require.NoError(t, err)
	require.Contains(t, string(manual), "```\n"+releasedBaseRules+"\n```")
	writeRules := regexp.MustCompile("calls `Write` adds `(.*?)`").FindSubmatch(manual)
	require.NotNil(t, writeRules)

	ctx, cache, db := t.Context(), testenv.StartRedis(t), newFakeTable()
	newUserFixture := func(user, rules string) *readerFixture {
		require.NoError(t, cache.ACLSetUser(ctx, user, strings.Fields("on >secret &preheat:* ~preheat:* ~k:* "+rules)...).Err())
		client := redis.NewClient(&redis.Options{Addr: cache.Server.Addr(), Username: user, Password: "secret"})
		t.Cleanup(func() { client.Close() })
		return newFixture(t, &redisconn.Client{UniversalClient: client}, db, options{Version: parseVersion})
	}
	reader, writer := newUserFixture("reader", releasedBaseRules), newUserFixture("writer", releasedBaseRules+" "+string(writeRules[1]))
	getCached := func(id string) string { return cache.Get(ctx, "k:"+id).Val() }

	require.ErrorIs(t, reader.getError("absent"), ErrNotFound)
	require.NotEmpty(t, getCached("absent"), "the null marker")

	require.NoError(t, writer.writeRow(db, "a", "1", func() { require.NoError(t, reader.Invalidate(ctx, "a")) }))
	require.Empty(t, getCached("a"), "the write is revoked")

	require.NoError(t, writer.writeRow(db, "a", "3", nil))
	require.Equal(t, "3", getCached("a"))
	require.NoError(t, reader.Invalidate(ctx, "a"))
	db.setRow("a", "2")
	reader.mustGet("a")
	require.Empty(t, getCached("a"), "the version outlives an invalidation")
	db.setRow("a", "4")
	reader.mustGet("a")
	require.Equal(t, "4", getCached("a"))
}
