package bloomrebuild

import (
	"strings"
	"testing"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/filter"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

// runAllOperations sends every Redis command that a bloom job uses.
func (s *bloomFixture) runAllOperations() {
	s.db.MustExec("DELETE FROM products WHERE id > 500")
	s.job.Bloom.Since = "id"
	require.NoError(s, Kind{}.CheckJob(s.Context(), s.newEnv()))
	require.NoError(s, s.getLiveFilter().Add(s.Context(), "new"))
	s.mustRun()
	s.mustRun()
	s.insertProducts(501, 501)
	_, err := Kind{}.TopUp(s.Context(), s.newEnv())
	require.NoError(s, err)
	s.requireAnswer(filter.Present, append(listIDs(1, 501), "new")...)
	require.Equal(s, &jobs.Check{Checked: 501}, s.verify(runner.VerifyOptions{}))
	require.Empty(s, s.getHealth().RebuildReason)
	_, err = pruneAllFilters(s.Context(), s.newEnv(), false)
	require.NoError(s, err)
}

// forEachRedisFormat runs test for the formats that a Redis can hold, with the options that it needs.
func forEachRedisFormat(t *testing.T, test func(t *testing.T, format jobs.Format, args []string)) {
	t.Parallel()
	t.Run("bitmap", func(t *testing.T) {
		t.Parallel()
		test(t, jobs.Bitmap, nil)
	})
	t.Run("module", func(t *testing.T) {
		t.Parallel()
		test(t, jobs.RedisBloom, testenv.RequireRedisBloomArgs(t))
	})
}

func TestAnyKeyNameSwapsOnACluster(t *testing.T) {
	forEachRedisFormat(t, func(t *testing.T, format jobs.Format, args []string) {
		s := newFixtureOn(t, testenv.CreateDatabase(t), testenv.StartCluster(t, servers.ClusterOptions{Args: args}).Client, format)
		for _, key := range []string{"bf:p", "bf:{eu}:p", "a{}b", "}{", "{known}"} {
			s.job.Bloom.Key = key
			s.runAllOperations()
		}

		// The term is in another slot here, so that only the record can stop a leader that stalled after checking it.
		s.job.Bloom.Key = "bf:p"
		session, err := openSession(t.Context(), s.newEnv())
		require.NoError(t, err)
		defer session.close()
		late := &rebuild{session: session, buildID: "late", staging: newStagingFilter(session.store, "late"), journal: &journalReader{lastID: "0-0"}}
		require.NoError(t, late.claimSwap(t.Context(), late.buildID))
		require.NoError(t, late.staging.uploadImage(t.Context(), filter.NewImage(late.format, late.computeParameters(0))))
		require.NoError(t, late.claimSwap(t.Context(), "successor"))
		_, err = late.swapFilter(t.Context(), late.journal.lastID)
		require.ErrorIs(t, err, cache.ErrFenced)
	})
}

func TestAStandbysLagLosesNoID(t *testing.T) {
	t.Parallel()
	primary, err := servers.StartPostgres()
	testenv.RequireStarted(t, err)
	t.Cleanup(primary.Close)
	db := &testenv.Database{DB: sqlx.MustOpen("postgres", primary.URL("postgres")), Name: "postgres", URL: primary.URL("postgres")}
	t.Cleanup(func() { db.Close() })
	server := testenv.StartRedis(t)
	s := newFixtureOn(t, db, server.Client, jobs.Bitmap)
	s.proxyJob(server)
	standby, err := primary.StartStandby()
	require.NoError(t, err)
	t.Cleanup(standby.Close)
	replica := sqlx.MustOpen("postgres", standby.URL("postgres"))
	defer replica.Close()

	primaryURL := s.url
	s.url = standby.URL("postgres")
	_, err = s.run()
	require.ErrorContains(t, err, "primary_url")

	primaryProxy := testenv.StartProxy(t, primary.Addr())
	s.primaryURL = strings.Replace(primaryURL, primary.Addr(), primaryProxy.Addr(), 1)
	r, swap := s.startRunUntilSwap()
	writer := db.MustBegin()
	writer.MustExec("INSERT INTO products (id) VALUES (-50)")
	s.insertProducts(501, 501) // a commit flushes the log, so that the standby has no lag at the swap
	swap()
	s.waitForWaitReason(r, "open at the swap")
	replica.MustExec("SELECT pg_wal_replay_pause()")
	// The run sends this query only after it has found the standby behind the primary.
	replayPoll := primaryProxy.HoldRequest("wal_writer_delay")
	require.NoError(t, writer.Commit())
	testenv.WaitForInterceptor(t, replayPoll)
	require.Empty(t, r.done, "the run did not wait for the standby")
	replayPoll.Release()
	replica.MustExec("SELECT pg_wal_replay_resume()")
	require.NoError(t, <-r.done)
	s.requireAnswer(filter.Present, "-50", "1")
}

func TestAJobWorksThroughPgBouncerWithOneServerConnection(t *testing.T) {
	s := newBitmapFixture(t)
	bouncer, err := s.db.Server.StartPgBouncer()
	testenv.RequireStarted(t, err)
	t.Cleanup(bouncer.Close)
	s.url = strings.Replace(s.url, s.db.Server.Addr(), bouncer.Addr(), 1)
	s.runAllOperations()
}

// requiredCommands are all that a bloom job sends, its scripts included.
const requiredCommands = "info get exists type unlink hdel rename persist pexpire pexpiretime hset hget hmget hgetall eval evalsha time xrange " +
	"getrange setrange strlen getbit setbit bitfield"

func TestAJobNeedsOnlyItsOwnCommands(t *testing.T) {
	forEachRedisFormat(t, func(t *testing.T, format jobs.Format, args []string) {
		server := testenv.StartRedis(t, args...)
		commands := requiredCommands + " set" // the test sets the term
		if format == jobs.RedisBloom {
			commands += " bf.loadchunk bf.insert bf.mexists bf.card"
		}
		rules := []any{"ACL", "SETUSER", "job", "on", ">secret", "~*"}
		for command := range strings.FieldsSeq(commands) {
			rules = append(rules, "+"+command)
		}
		require.NoError(t, server.Do(t.Context(), rules...).Err())
		s := newFixtureOn(t, testenv.CreateDatabase(t), server.Client, format)
		s.jobClient = testenv.OpenClient(t, jobs.Redis{URL: server.Settings.URL, Username: "job", Password: "secret"})
		s.runAllOperations()
		require.Empty(t, server.ACLLog(t.Context(), 10).Val())
	})
}
