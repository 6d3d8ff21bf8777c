package filter_test

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/filter"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const filterKey = "bf:p"

func listItems(prefix string, n int) []string {
	list := make([]string, n)
	for i := range list {
		list[i] = fmt.Sprint(prefix, i)
	}
	return list
}

func newFilter(server *testenv.Cache, format jobs.Format) *filter.Filter {
	return filter.New(server.Client, server.Names, filterKey, filter.Format(format))
}

// buildFilter stores a filter of ids as a rebuild would.
func buildFilter(t *testing.T, server *testenv.Cache, format jobs.Format, ids []string) *filter.Filter {
	f := newFilter(server, format)
	if format == jobs.RedisBloom {
		require.NoError(t, server.BFReserve(t.Context(), filterKey, 1e-6, 5000).Err())
		added, err := f.Insert(t.Context(), slices.Concat(filter.Markers, ids))
		require.NoError(t, err)
		require.EqualValues(t, len(filter.Markers)+len(ids), added)
		return f
	}
	image := filter.NewImage(filter.Bitmap, filter.NewParameters(5000, 1e-6))
	for _, id := range ids {
		image.Add(filter.Bitmap.HashItem([]byte(id)))
	}
	require.NoError(t, server.Set(t.Context(), filterKey, append(image.EncodeHeader(), image.Data...), 0).Err())
	return f
}

func requireAnswer(t *testing.T, f *filter.Filter, expected filter.Answer, ids ...string) {
	t.Helper()
	answers, err := f.Check(t.Context(), ids...)
	require.NoError(t, err)
	require.Equal(t, slices.Repeat([]filter.Answer{expected}, len(ids)), answers)
}

func TestOnlyFilterWithOriginMarkerReturnsAbsent(t *testing.T) {
	t.Parallel()
	testenv.ForEachBloomServer(t, func(t *testing.T, server *testenv.Cache, format jobs.Format) {
		ctx, f := t.Context(), newFilter(server, format)
		requireAnswer(t, f, filter.Unknown, "1")
		_, err := f.Insert(ctx, f.EncodeTokens([]string{"1"}))
		require.ErrorIs(t, err, filter.ErrNoFilter)
		require.NoError(t, f.Add(ctx, "1"))
		require.Zero(t, server.Exists(ctx, filterKey).Val(), "Add created a filter")

		if format == jobs.Bitmap {
			require.NoError(t, server.SetBit(ctx, filterKey, 5000, 1).Err())
		} else {
			require.NoError(t, server.Do(ctx, "BF.ADD", filterKey, "1").Err())
		}
		requireAnswer(t, f, filter.Unknown, "1", "2")
		server.Del(ctx, filterKey)
		server.HSet(ctx, filterKey, "a", "b")
		requireAnswer(t, f, filter.Unknown, "1")
		server.Del(ctx, filterKey)

		known := append(listItems("商品:", 1200), "", "a b\r\n")
		buildFilter(t, server, format, known)
		requireAnswer(t, f, filter.Present, known...)
		requireAnswer(t, f, filter.Absent, listItems("new", 250)...)
		require.NoError(t, f.Add(ctx, listItems("new", 250)...))
		requireAnswer(t, f, filter.Present, listItems("new", 250)...)
		require.EqualValues(t, 251, server.XLen(ctx, f.JournalKey()).Val())
	})
}

func TestCheckTakesOneRoundTripInEitherProtocol(t *testing.T) {
	t.Parallel()
	testenv.ForEachBloomServer(t, func(t *testing.T, server *testenv.Cache, format jobs.Format) {
		buildFilter(t, server, format, []string{"1"})
		proxy := testenv.StartProxy(t, server.Server.Addr())
		for _, protocol := range []int{2, 3} {
			client := redis.NewClient(&redis.Options{Addr: proxy.Addr(), Protocol: protocol})
			defer client.Close()
			connect := client.Pipeline()
			connect.Ping(t.Context())
			_, err := connect.Exec(t.Context())
			require.NoError(t, err)
			before := proxy.CountRoundTrips()
			answers, err := filter.New(client, server.Names, filterKey, filter.Format(format)).Check(t.Context(), "1", "2")
			require.NoError(t, err)
			require.Equal(t, []filter.Answer{filter.Present, filter.Absent}, answers)
			require.EqualValues(t, 1, proxy.CountRoundTrips()-before)
		}
	})
}

func TestUnreachableFilterReturnsUnknown(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	f := buildFilter(t, server, jobs.Bitmap, nil)
	server.Server.Kill()
	answers, err := f.Check(t.Context(), "1")
	require.Error(t, err)
	require.Equal(t, []filter.Answer{filter.Unknown}, answers)
}

func TestScriptsAndImageSetTheSameBits(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testenv.StartRedis(t)
	buildFilter(t, server, jobs.Bitmap, listItems("", 300))
	fromImage := server.Get(ctx, filterKey).Val()
	f := buildFilter(t, server, jobs.Bitmap, nil)
	require.NoError(t, f.Add(ctx, listItems("", 300)...))
	require.NoError(t, f.Add(ctx, listItems("", 300)...))
	require.True(t, fromImage == server.Get(ctx, filterKey).Val(), "the bits or the count of items differ")
}

func TestTruncatedOrLaterVersionBitmapIsRejected(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testenv.StartRedis(t)
	f := buildFilter(t, server, jobs.Bitmap, []string{"1"})
	server.Set(ctx, filterKey, server.GetRange(ctx, filterKey, 0, 99).Val(), 0)
	requireAnswer(t, f, filter.Unknown, "1")

	server.SetRange(ctx, filterKey, 4, "\x02")
	_, err := f.Check(ctx, "1")
	require.ErrorIs(t, err, filter.ErrLaterVersion)
	require.ErrorContains(t, f.Add(ctx, "1"), "later version")
}

func TestAddTrimsOldJournalEntries(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testenv.StartRedis(t)
	f := buildFilter(t, server, jobs.Bitmap, nil)
	for i := range 500 {
		server.Do(ctx, "XADD", f.JournalKey(), i+1, filter.JournalField, "old")
	}
	require.NoError(t, f.Add(ctx, "1"))
	require.EqualValues(t, 1, server.XLen(ctx, f.JournalKey()).Val())
}

// readRecipe returns the code block of docs/other-languages.md whose first line names it.
func readRecipe(t *testing.T, name string) string {
	page, err := os.ReadFile("../../docs/other-languages.md")
	require.NoError(t, err)
	block := regexp.MustCompile("(?s)```\\w+\\s+((?:--|//|#) " + name + ".*?)```").FindSubmatch(page)
	require.NotNil(t, block, "docs/other-languages.md has no recipe "+name)
	return string(block[1])
}

func TestTheDocumentedRecipesWork(t *testing.T) {
	t.Parallel()
	testenv.ForEachBloomServer(t, func(t *testing.T, server *testenv.Cache, format jobs.Format) {
		ctx, f := t.Context(), newFilter(server, format)
		run := func(operation, id string) *redis.Cmd {
			script := readRecipe(t, string(format)+"-"+operation+".lua")
			arguments := []string{id}
			if format == jobs.Bitmap {
				script, arguments = readRecipe(t, "bitmap-bits.lua")+script, f.EncodeTokens([]string{id, hashCheckText})
			}
			return server.Eval(ctx, script, []string{filterKey, f.JournalKey()}, arguments)
		}
		check := func(id string) string {
			answer, err := run("check", id).Text()
			require.NoError(t, err)
			return answer
		}
		require.NoError(t, run("add", "early").Err())
		require.Equal(t, "unknown", check("0"))
		require.Zero(t, server.Exists(ctx, filterKey).Val())

		buildFilter(t, server, format, listItems("", 50))
		for i, id := range listItems("new", 50) {
			require.Equal(t, "present", check(fmt.Sprint(i)))
			require.Equal(t, "absent", check(id))
			require.NoError(t, run("add", id).Err())
		}
		requireAnswer(t, f, filter.Present, listItems("new", 50)...)
		entries := server.XRange(ctx, f.JournalKey(), "-", "+").Val()
		require.Len(t, entries, 51)
		require.Equal(t, f.EncodeTokens([]string{"early"})[0], entries[0].Values[filter.JournalField])
	})
}
