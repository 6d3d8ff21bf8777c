package counter

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/test/testenv"
)

func TestRenamingARowWithALostKeyDoesNotSeedIt(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.addPrimaryKey()
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	f.Del(t.Context(), "stock:1")
	require.Equal(t, []string{"stock:1"}, f.requirePass(w, false).LostKeys)

	f.Del(t.Context(), "stock:2", "stock:3") // no pass detects these losses before the rows change
	f.executeSQL("UPDATE %s SET id = 10 * id WHERE id <= 2; DELETE FROM %[1]s WHERE id = 3")
	for range 2 {
		require.Equal(t, []string{"stock:1", "stock:2"}, f.requirePass(w, false).LostKeys)
		require.Empty(t, f.ListMatchingKeys("stock:*"))
	}

	require.Zero(t, f.requirePass(w, true).LostKeyCount)
	f.requireStock(10, 100)
	f.requireStock(20, 100)
}

// newIdentifiedFixture has seeded the keys 1 to 3, whose rows have the same serial numbers and the stock 100, 50 and 100.
func newIdentifiedFixture(t *testing.T, db *testenv.Database, client *redisconn.Client, name, afterLoss string) *counterFixture {
	f := newFixture(t, db, client, name, "after_loss: "+afterLoss)
	f.addPrimaryKey()
	f.executeSQL("UPDATE %s SET stock = 50 WHERE id = 2")
	f.runTakeoverPass()
	return f
}

// swapKeys exchanges the keys 1 and 2.
func (f *counterFixture) swapKeys() {
	f.executeSQL("UPDATE %s SET id = -id WHERE id < 3; UPDATE %[1]s SET id = 3 + id WHERE id < 0")
}

func TestKeyPassesToAnotherRow(t *testing.T) {
	t.Parallel()
	db, client := testenv.CreateDatabase(t), testenv.StartRedis(t).Client
	for name, testCase := range map[string]struct {
		statements             string
		expectedStock          map[int]int
		expectedDiscardedCount int64
	}{
		"swap":       {"UPDATE %s SET id = -id WHERE id < 3; UPDATE %[1]s SET id = 3 + id WHERE id < 0", map[int]int{1: 43, 2: 95}, 0},
		"restocked":  {"UPDATE %s SET id = 4, stock = stock + 50 WHERE id = 1", map[int]int{4: 145}, 0},
		"chain":      {"UPDATE %s SET id = 4 WHERE id = 2; UPDATE %[1]s SET id = 2 WHERE id = 1", map[int]int{2: 95, 4: 43}, 0},
		"reused":     {"UPDATE %s SET id = 4 WHERE id = 1; INSERT INTO %[1]s VALUES (1, 2)", map[int]int{1: 2, 4: 95}, 0},
		"deleted":    {"DELETE FROM %s WHERE id = 1; UPDATE %[1]s SET id = 1 WHERE id = 2", map[int]int{1: 43}, 1},
		"reinserted": {"DELETE FROM %s WHERE id = 1; INSERT INTO %[1]s VALUES (1, 200)", map[int]int{1: 195}, 0},
		"reloaded":   {"TRUNCATE %s RESTART IDENTITY; INSERT INTO %[1]s VALUES (2, 50), (1, 100)", map[int]int{1: 95, 2: 43}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			f := newIdentifiedFixture(t, db, client, name, "stop")
			w := f.openWriterVia(db.URL, client)
			f.requirePass(w, false)
			f.decrementKey(1, 5)
			f.decrementKey(2, 7)
			f.executeSQL(testCase.statements)
			for range 2 {
				status := f.requirePass(w, false)
				require.Zero(t, status.Backlog+status.LostKeyCount)
				require.Equal(t, testCase.expectedDiscardedCount, status.LastLoss.DiscardedCount)
				for id, expected := range testCase.expectedStock {
					f.requireStock(id, expected)
				}
			}
		})
	}
}

// A rewrite with other keys looks like a reload with other IDs, so no row receives the change.
func TestKeyChangeWithARewriteStopsBothRows(t *testing.T) {
	t.Parallel()
	db, client := testenv.CreateDatabase(t), testenv.StartRedis(t).Client
	for name, testCase := range map[string]struct {
		keyExpression string
		stoppedIDs    []int
	}{
		"swapped": {"CASE id WHEN 3 THEN 3 ELSE 3 - id END", []int{1, 2}},
		"equal":   {"4 - id", []int{1, 3}},
		"renamed": {"CASE id WHEN 1 THEN 10 ELSE id END", []int{1, 10}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newIdentifiedFixture(t, db, client, name, "stop")
			f.decrementKey(1, 5)
			f.executeSQL("ALTER TABLE %s ALTER id TYPE int USING " + testCase.keyExpression)
			stoppedKeys := []string{f.buildKey(testCase.stoppedIDs[0]), f.buildKey(testCase.stoppedIDs[1])}
			for range 2 {
				status := f.runTakeoverPass()
				require.Equal(t, stoppedKeys, status.LostKeys)
				require.EqualValues(t, 1, status.LastLoss.DiscardedCount)
				require.Zero(t, f.Exists(t.Context(), stoppedKeys...).Val())
			}
			var stock []int
			require.NoError(t, db.Select(&stock, "SELECT stock FROM "+name+" ORDER BY serial_number"))
			require.Equal(t, []int{100, 50, 100}, stock)

			f.executeSQL("UPDATE %s SET stock = 95 WHERE serial_number = 1")
			require.Zero(t, f.requirePass(f.openWriterVia(db.URL, client), true).LostKeyCount)
			f.requireStock(testCase.stoppedIDs[1], 95)
		})
	}
}

// Each request of a pass that swaps two keys is held in turn, while the application sells from a key that has stock.
func TestSwapCountsEachSaleForItsRowThroughFaults(t *testing.T) {
	t.Parallel()
	db := testenv.CreateDatabase(t)
	cache, redisProxy := testenv.StartRedis(t).ConnectViaProxy(t)
	databaseURL, databaseProxy := db.ConnectViaProxy(t)
	const drainStep, seedStep = "\r\nadd\r\n$3\r\n-95", "\r\nadd\r\n$2\r\n95"
	for i, step := range []string{commitStep, drainStep, seedStep} {
		for _, fault := range []string{"delayed", "superseded", "disconnected"} {
			t.Run(fmt.Sprintf("%s at %q", fault, step), func(t *testing.T) {
				f := newIdentifiedFixture(t, db, cache.Client, fmt.Sprint(fault, i), "stop")
				w := f.openWriterVia(databaseURL, f.Client)
				f.decrementKey(1, 5)
				f.swapKeys()
				proxy := redisProxy
				if step == commitStep {
					proxy = databaseProxy
				}
				intercept := proxy.HoldRequest
				if fault == "disconnected" {
					intercept = proxy.CutAfter
				}
				interceptor, ended := intercept(step), make(chan struct{})
				go func() {
					defer close(ended)
					_, _ = w.runPass(t.Context(), false) // the fault may fail it
				}()
				testenv.WaitForInterceptor(t, interceptor)
				if fault == "disconnected" {
					<-ended
				}
				expectedStock := map[int]int{1: 50, 2: 95}
				if id := map[string]int{"95": 2, "50": 1}[f.GetStringValue(f.buildKey(1))]; id != 0 {
					f.decrementKey(1, 2)
					expectedStock[id] -= 2
				}
				if fault == "superseded" {
					f.runTakeoverPass()
				}
				interceptor.Release()
				<-ended
				require.Zero(t, f.runTakeoverPass().LastLoss)
				f.requireStock(1, expectedStock[1])
				f.requireStock(2, expectedStock[2])
			})
		}
	}
}

func TestSwapDuringAPassMisdirectsNoChange(t *testing.T) {
	t.Parallel()
	db, client := testenv.CreateDatabase(t), testenv.StartRedis(t).Client
	databaseURL, proxy := db.ConnectViaProxy(t)
	for name, expectedID := range map[string]int{"swapped": 2, "truncated": 1} {
		f := newIdentifiedFixture(t, db, client, name, "stop")
		w := f.openWriterVia(databaseURL, client)
		f.decrementKey(1, 5)
		interceptor, ended := proxy.HoldRequest(commitStep), make(chan struct{})
		go func() {
			defer close(ended)
			_, _ = w.runPass(t.Context(), false) // a truncation fails it
		}()
		testenv.WaitForInterceptor(t, interceptor)
		if name == "swapped" {
			f.swapKeys()
		} else {
			f.executeSQL("TRUNCATE %s RESTART IDENTITY; INSERT INTO %[1]s VALUES (2, 50), (1, 100)")
		}
		interceptor.Release()
		<-ended
		f.runTakeoverPass()
		f.requireStock(expectedID, 95)
		f.requireStock(3-expectedID, 50)
	}
}

func TestSwapUnderResumeReseedsALostKeyFromItsNewRow(t *testing.T) {
	t.Parallel()
	f := newIdentifiedFixture(t, testenv.CreateDatabase(t), testenv.StartRedis(t).Client, "likes", "resume")
	f.decrementKey(1, -5)
	f.Del(t.Context(), "likes:2")
	f.swapKeys()
	require.Zero(t, f.runTakeoverPass().LostKeyCount)
	f.requireStock(1, 50)
	f.requireStock(2, 105)
}

func TestSwappedKeySellsNothingWhileItsRowIsBlocked(t *testing.T) {
	t.Parallel()
	f := newIdentifiedFixture(t, testenv.CreateDatabase(t), testenv.StartRedis(t).Client, "stock", "stop")
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.decrementKey(1, 5)
	f.swapKeys()
	f.executeSQL("ALTER TABLE %s ADD CONSTRAINT refusal CHECK (stock <> 95)")
	for range 2 {
		status := f.requirePass(w, false)
		require.Contains(t, status.BlockedRows["stock:1"], "refusal")
		require.Contains(t, status.BlockedRows["stock:2"], "earlier key stock:1")
		require.Equal(t, []any{"0", "0"}, f.MGet(t.Context(), "stock:1", "stock:2").Val())
	}
	f.executeSQL("ALTER TABLE %s DROP CONSTRAINT refusal")
	f.requirePass(w, false)
	require.Zero(t, f.requirePass(w, false).Backlog)
	f.requireStock(1, 50)
	f.requireStock(2, 95)

	// The loss of a key stops the new key of its row.
	f.Del(t.Context(), "stock:1")
	f.swapKeys()
	for range 2 {
		require.Equal(t, []string{"stock:1"}, f.requirePass(w, false).LostKeys)
		require.Equal(t, []any{nil, "0"}, f.MGet(t.Context(), "stock:1", "stock:2").Val())
	}
	require.Zero(t, f.requirePass(w, true).LostKeyCount)
	f.requireStock(1, 95)
	f.requireStock(2, 50)
}

func TestRowsWithoutAnIDStopAfterAPossibleRename(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.executeSQL("UPDATE %s SET stock = 50 WHERE id = 2")
	f.runTakeoverPass()
	f.decrementKey(1, 5)
	f.decrementKey(2, 7)
	f.executeSQL("UPDATE %s SET id = 4 WHERE id = 2; UPDATE %[1]s SET id = 2 WHERE id = 1; UPDATE %[1]s SET stock = 9 WHERE id = 3")
	_, err := Kind{}.Run(t.Context(), testenv.NewEnv(t, f.DB.URL, f.Client, f.job))
	require.ErrorContains(t, err, "--reseed")
	require.Equal(t, []string{"stock:2", "stock:4"}, f.runTakeoverPass().LostKeys)
	require.Equal(t, []string{"stock:3"}, f.ListMatchingKeys("stock:*"))
	f.requireStock(3, 9)

	f.executeSQL("UPDATE %s SET id = 6 WHERE id = 4")
	require.Contains(t, f.runTakeoverPass().BlockedRows["stock:6"], "new key of stock:4")
	f.requirePass(f.openWriterVia(f.DB.URL, f.Client), true)
	f.requireStock(6, 50)
}

func TestRenameWithARestockSellsNothingTwiceWithoutAnID(t *testing.T) {
	t.Parallel()
	db := testenv.CreateDatabase(t)
	cache, proxy := testenv.StartRedis(t).ConnectViaProxy(t)
	for _, name := range []string{"before_pass", "before_delete"} {
		f := newFixture(t, db, cache.Client, name, "after_loss: stop")
		f.runTakeoverPass()
		f.executeSQL("UPDATE %s SET id = 4, stock = stock + 50 WHERE id = 1")
		step := map[string]string{"before_pass": readStep, "before_delete": "\r\ndelete\r\n"}[name]
		w, interceptor, ended := f.openWriterVia(db.URL, f.Client), proxy.HoldRequest(step), make(chan error)
		go func() {
			_, err := w.runPass(t.Context(), false)
			ended <- err
		}()
		testenv.WaitForInterceptor(t, interceptor)
		f.decrementKey(1, 5)
		interceptor.Release()
		require.NoError(t, <-ended)
		require.Equal(t, []string{f.buildKey(4)}, f.requirePass(w, false).LostKeys, name)
		require.Equal(t, []string{f.buildKey(2), f.buildKey(3)}, f.ListMatchingKeys(name+":*"))
	}
}

func TestLostCounterStaysStoppedOutsideTheQuery(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.runTakeoverPass()
	f.Del(t.Context(), "stock:1")
	f.runTakeoverPass()
	f.Del(t.Context(), "stock:2") // no pass detects this loss while the row is in the query
	for _, isListed := range []string{"false", "false", "true"} {
		f.executeSQL("UPDATE %s SET is_listed = " + isListed)
		require.Equal(t, []string{"stock:1", "stock:2"}, f.runTakeoverPass().LostKeys)
	}
	require.Equal(t, []string{"stock:3"}, f.ListMatchingKeys("stock:*"))

	f.executeSQL("UPDATE %s SET is_listed = false WHERE id = 2")
	require.Zero(t, f.requirePass(f.openWriterVia(f.DB.URL, f.Client), true).LostKeyCount)
	f.executeSQL("UPDATE %s SET is_listed = true")
	f.runTakeoverPass()
	f.requireStock(1, 100)
	f.requireStock(2, 100)
}
