package counter

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/testenv"
)

func TestDeleteAndReloadMovesNoChangeToAnotherRow(t *testing.T) {
	t.Parallel()
	db, client := testenv.CreateDatabase(t), testenv.StartRedis(t).Client
	for name, statements := range map[string]string{
		"restarted": "DELETE FROM %s; ALTER SEQUENCE %[1]s_serial_number_seq RESTART; INSERT INTO %[1]s VALUES (3, 100), (2, 50), (1, 100)",
		"explicit":  "DELETE FROM %s; INSERT INTO %[1]s VALUES (3, 100, true, 1), (1, 100, true, 2), (2, 50, true, 3)",
		"equal":     "DELETE FROM %s; INSERT INTO %[1]s VALUES (3, 100, true, 1), (2, 50, true, 2), (1, 100, true, 3)",
		"restocked": "DELETE FROM %s; INSERT INTO %[1]s VALUES (3, 70, true, 1), (2, 50, true, 2), (1, 80, true, 3)",
		"shifted":   "DELETE FROM %s; INSERT INTO %[1]s VALUES (3, 100, true, 1), (2, 50, true, 2)",
	} {
		f := newIdentifiedFixture(t, db, client, name, "stop")
		f.decrementKey(1, 5)
		f.executeSQL(statements)
		readStock := func() (stock []int) {
			require.NoError(t, db.Select(&stock, "SELECT stock FROM "+name+" ORDER BY id"))
			return stock
		}
		reloadedStock := readStock()
		require.Contains(t, f.runTakeoverPass().LostKeys, f.buildKey(1), name)
		require.Equal(t, reloadedStock, readStock(), name)
		require.Zero(t, f.Exists(t.Context(), f.buildKey(1)).Val(), name)
	}
}

func TestReloadWithAnotherKeyAndIDStopsTheRowWithTheSameValue(t *testing.T) {
	t.Parallel()
	f := newIdentifiedFixture(t, testenv.CreateDatabase(t), testenv.StartRedis(t).Client, "stock", "stop")
	f.decrementKey(2, 5)
	f.executeSQL("DELETE FROM %s; INSERT INTO %[1]s VALUES (1, 100), (4, 50), (5, 9)")
	require.Equal(t, []string{"stock:4"}, f.runTakeoverPass().LostKeys)
	require.Equal(t, []string{"stock:1", "stock:5"}, f.ListMatchingKeys("stock:*"))
}

func TestStopOutlastsAMigration(t *testing.T) {
	t.Parallel()
	db, client := testenv.CreateDatabase(t), testenv.StartRedis(t).Client
	for name, migrate := range map[string]func(*counterFixture) (newKey string){
		"rewrite": func(f *counterFixture) string {
			f.executeSQL("ALTER TABLE %s ALTER id TYPE int USING id * 10")
			return f.buildKey(10)
		},
		"shards": func(f *counterFixture) string {
			f.setJob("shards", "after_loss: stop, shards: 2")
			return f.buildKey(1) + ":0"
		},
		"template": func(f *counterFixture) string {
			f.job = testenv.ParseJob(t, f.job.Query, `counter: {key: "v2:{id}", value: stock, table: template, after_loss: stop}`)
			return "v2:1"
		},
	} {
		f := newIdentifiedFixture(t, db, client, name, "stop")
		f.Del(t.Context(), f.buildKey(1))
		f.runTakeoverPass()
		newKey := migrate(f)
		for range 2 {
			require.Positive(t, f.runTakeoverPass().LostKeyCount, name)
			require.Equal(t, "(none)", f.GetStringValue(newKey), name)
		}
		require.Zero(t, f.requirePass(f.openWriterVia(db.URL, client), true).LostKeyCount, name)
		require.Equal(t, "100", f.GetStringValue(newKey), name)
	}
}

func TestRowThatChangesItsIDWithItsKeyStops(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.executeSQL("ALTER TABLE %s DROP CONSTRAINT %[1]s_pkey, ADD region int DEFAULT 1, ADD serial_number serial, ADD UNIQUE (region, id), ADD PRIMARY KEY (region, serial_number)")
	f.job = testenv.ParseJob(t, "SELECT * FROM stock", `counter: {key: "stock:{region}:{id}", value: stock, table: stock, after_loss: stop}`)
	f.runTakeoverPass()
	f.DecrBy(t.Context(), "stock:1:1", 100)
	f.executeSQL("UPDATE %s SET region = 2 WHERE id = 1")
	require.Equal(t, []string{"stock:2:1"}, f.runTakeoverPass().LostKeys)
}

func TestInheritanceIsRefused(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	f.executeSQL("CREATE TABLE child () INHERITS (%s); INSERT INTO child VALUES (1, 500)")
	f.decrementKey(1, 7)
	_, err := w.runPass(t.Context(), false)
	require.ErrorContains(t, err, `table "child" inherits`)
	require.ErrorContains(t, Kind{}.CheckJob(t.Context(), testenv.NewEnv(t, f.DB.URL, f.Client, f.job)), `table "child" inherits`)
}

func TestTriggerThatKeepsTheOldValueRestoresNoStock(t *testing.T) {
	t.Parallel()
	f := newStandaloneFixture(t, "after_loss: stop")
	f.executeSQL(fmt.Sprintf("INSERT INTO %%s SELECT generate_series(4, %d), 100", minOptimisticRows))
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.requirePass(w, false)
	f.executeSQL(`CREATE FUNCTION keep_old_row() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN OLD; END $$;
		CREATE TRIGGER refusal BEFORE UPDATE ON %s FOR EACH ROW WHEN (OLD.id = 1) EXECUTE FUNCTION keep_old_row()`)
	for id := 1; id <= minOptimisticRows; id++ {
		f.decrementKey(id, 5)
	}
	for range 2 {
		require.Contains(t, f.requirePass(w, false).BlockedRows["stock:1"], "trigger")
		require.Equal(t, "95", f.GetStringValue("stock:1"))
	}
	f.executeSQL("DROP TRIGGER refusal ON %s")
	f.requirePass(w, false)
	f.requireStock(1, 95)
	f.requireStock(2, 95)
}

func TestIDWithoutItsUniqueIndexIsNotUsed(t *testing.T) {
	t.Parallel()
	f := newIdentifiedFixture(t, testenv.CreateDatabase(t), testenv.StartRedis(t).Client, "stock", "stop")
	w := f.openWriterVia(f.DB.URL, f.Client)
	f.decrementKey(1, 5)
	f.executeSQL("ALTER TABLE %s DROP CONSTRAINT %[1]s_pkey; INSERT INTO %[1]s VALUES (4, 100, true, 1)")
	_, err := w.runPass(t.Context(), false)
	require.ErrorIs(t, err, errSuperseded)
	f.runTakeoverPass()
	f.requireStock(1, 95)
	f.requireStock(4, 100)
}
