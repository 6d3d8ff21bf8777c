package scenarios_test

import (
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
)

// initFixture runs commands with the variables that a generated file reads.
type initFixture struct{ *testenv.CLIFixture }

func (f initFixture) startCommand(args ...string) *servers.Preheat {
	env := []string{"PREHEAT_CONFIG=" + f.ConfigPath, "DATABASE_URL=" + f.DatabaseURL, "REDIS_URL=" + f.RedisSettings.URL}
	return testenv.StartPreheat(f.T, env, args...)
}

func (f initFixture) runCommand(args ...string) testenv.CommandResult {
	f.T.Helper()
	return testenv.WaitForExit(f.T, f.startCommand(args...))
}

// runNextCommands runs the three commands that init printed.
func (f initFixture) runNextCommands(result testenv.CommandResult) {
	f.T.Helper()
	commands := strings.Split(result.Stdout, "\n  preheat ")[1:]
	require.Len(f.T, commands, 3)
	for _, command := range commands {
		result = f.runCommand(strings.Fields(command)...).RequireExit(0)
	}
	require.Regexp(f.T, `: GO\b`, result.Stdout)
}

func (f initFixture) readFile() string {
	text, err := os.ReadFile(f.ConfigPath)
	require.NoError(f.T, err)
	return string(text)
}

func TestInitWritesAFileThatRunsAsItIs(t *testing.T) {
	t.Parallel()
	shared := testenv.NewCLIFixture(t, `CREATE EXTENSION citext; CREATE SCHEMA "Shop";
		CREATE TABLE users (id int PRIMARY KEY, name text, password_hash text, "apiKey" text); INSERT INTO users VALUES (1, 'a', 'x', 'y');
		CREATE TABLE "Shop"."Order Lines" ("Order" int, "select" text, note json, PRIMARY KEY ("select", "Order") INCLUDE (note));
		INSERT INTO "Shop"."Order Lines" VALUES (7, 'a', '{}');
		CREATE TABLE "a: #${HOME}'""; --" ("${id}" int PRIMARY KEY, key_1 int, "$1 # x" int, U&"new\000Aline" int);
		INSERT INTO "a: #${HOME}'""; --" VALUES (1, 2, 3, 4);
		CREATE VIEW names AS SELECT id, name FROM users UNION ALL SELECT NULL, 'b';
		CREATE MATERIALIZED VIEW totals AS SELECT 1.50 AS price; CREATE UNIQUE INDEX ON totals (price);
		CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE parts_all PARTITION OF parts DEFAULT; INSERT INTO parts VALUES (1);
		CREATE TABLE sessions (token text PRIMARY KEY, alias text UNIQUE, email citext NOT NULL UNIQUE); INSERT INTO sessions VALUES ('x', NULL, 'A@b');
		CREATE TABLE paths (a text, b text); INSERT INTO paths VALUES ('a:b', 'c'), ('a', 'b:c');
		CREATE TABLE preheat (weight float8 PRIMARY KEY); INSERT INTO preheat VALUES (0.5)`)
	for _, testCase := range []struct {
		args                                       []string
		expectedKey, expectedValue, expectedOutput string
		// expectedID is in the filter; "" if the file has none.
		expectedID string
	}{
		{[]string{"USERS"}, "users:1", `{"id":1,"name":"a"}`, `look like secrets: password_hash, "apiKey"`, "1"},
		{[]string{"Shop.Order Lines"}, "Shop.Order_Lines:a:7", `{"select":"a","Order":7,"note":{}}`, `"Shop"."Order Lines"`, "a:7"},
		{[]string{`"a: #${HOME}'""; --"`}, "a_HOME_:1", `{"key_2":1,"key_1":2,"$1 # x":3,"new\nline":4}`, "renames it to key_2", "1"},
		{[]string{"names"}, "names:1", `{"id":1,"name":"a"}`, "no unique index guarantees the key (id)", "1"},
		{[]string{"totals"}, "totals:1.50", `{"price":1.50}`, "trim_scale(price)", "1.5"},
		{[]string{"public.parts"}, "parts:1", `{"id":1}`, "parts:{id}", "1"},
		{[]string{"sessions"}, "sessions:A@b", `{"email":"A@b","alias":null}`, "lower(email::text)", "a@b"},
		{[]string{"paths", "--key", "a, B"}, "paths:a:b|c", `{"a":"a:b","b":"c"}`, "paths:{a}|{b}", "a|b:c"},
		{[]string{"preheat"}, "preheat_rows:0.5", `{"weight":0.5}`, "has no filter", ""},
	} {
		t.Run(testCase.args[0], func(t *testing.T) {
			t.Parallel()
			f := initFixture{testenv.NewCLIFixtureOn(t, shared.DB, shared.Client, shared.RedisSettings)}
			f.runNextCommands(f.runCommand(append([]string{"init", "--table"}, testCase.args...)...).RequireExit(0, testCase.expectedOutput))
			require.Equal(t, testCase.expectedValue, f.Client.Get(t.Context(), testCase.expectedKey).Val())
			require.Positive(t, f.Client.TTL(t.Context(), testCase.expectedKey).Val())
			require.Equal(t, testCase.expectedID != "", strings.Contains(f.readFile(), "bloom:"))
			if name, _, _ := strings.Cut(testCase.expectedKey, ":"); testCase.expectedID != "" {
				f.runCommand("bloom", "check", name+"-ids", testCase.expectedID).RequireExit(0, "present")
			}
		})
	}
}

func TestInitForAnEmptyTableRunsAndSaysGoOnceItHasRows(t *testing.T) {
	t.Parallel()
	f := initFixture{testenv.NewCLIFixture(t, `CREATE TABLE unfilled (id uuid PRIMARY KEY)`)}
	result := f.runCommand("init", "--table", "unfilled").RequireExit(0, "has no rows", "UNCHECKED")
	f.runCommand("run", "--all").RequireExit(0)
	_, err := f.DB.Exec("INSERT INTO unfilled VALUES (gen_random_uuid())")
	require.NoError(t, err)
	f.runNextCommands(result)
}

func TestInitReportsWhyItWritesNoFile(t *testing.T) {
	t.Parallel()
	f := initFixture{testenv.NewCLIFixture(t, `CREATE TABLE visits (id int UNIQUE, page text NOT NULL); INSERT INTO visits VALUES (1, 'a'), (2, 'a');
		CREATE UNIQUE INDEX ON visits (page) WHERE id > 5;
		CREATE VIEW pages AS SELECT page AS id, id AS visit FROM visits; CREATE TABLE tokens (token text PRIMARY KEY);
		CREATE MATERIALIZED VIEW later AS SELECT 1 AS id WITH NO DATA;
		CREATE SCHEMA a; CREATE SCHEMA b; CREATE TABLE a.items (); CREATE TABLE b.items ()`)}
	for table, expectedText := range map[string]string{
		"visits": "no primary key", "pages": "several rows have the same (id)", "tokens": "token looks like a secret", "a.items": "--key COLUMN",
		"visit": "visits", "items": "choose from a.items, b.items", "tokens_pkey": "it is an index", `x"; y`: "no table or view", " ": "--table is empty",
	} {
		f.runCommand("init", "--table", table).RequireExit(2, expectedText)
	}
	f.runCommand("init", "--table", "visits", "--key", "pag").RequireExit(2, `no column "pag"`)
	f.runCommand("init", "--table", "later").RequireExit(1, "REFRESH MATERIALIZED VIEW")
	f.runCommand("init", "--table", "visits", "--key", "id", "-c", filepath.Join(f.ConfigPath, "missing")).RequireExit(1, "no such file or directory")
	for databaseURL, expectedText := range map[string]string{"": "DATABASE_URL is not set", "postgres://u:hunter2@localhost:port/db": "DATABASE_URL is invalid"} {
		f.DatabaseURL = databaseURL
		require.NotContains(t, f.runCommand("init", "--table", "visits").RequireExit(2, expectedText).Stderr, "hunter2")
	}
	require.NoFileExists(t, f.ConfigPath)
}

func TestInitFollowsTheRolesPrivileges(t *testing.T) {
	t.Parallel()
	role := fmt.Sprint("init_reader_", os.Getpid())
	f := initFixture{testenv.NewCLIFixture(t, fmt.Sprintf(`CREATE ROLE %[1]s LOGIN PASSWORD 'hunter2';
		CREATE TABLE staff (id int PRIMARY KEY, name text, salary int); INSERT INTO staff VALUES (1, 'a', 2); GRANT SELECT (id, name) ON staff TO %[1]s;
		CREATE TABLE hidden_key (id int PRIMARY KEY, name text); GRANT SELECT (name) ON hidden_key TO %[1]s;
		CREATE TABLE tenants (id int PRIMARY KEY); ALTER TABLE tenants ENABLE ROW LEVEL SECURITY; GRANT SELECT ON tenants TO %[1]s;
		CREATE TABLE denied (id int PRIMARY KEY); CREATE SCHEMA hr; CREATE TABLE hr.pay (id int PRIMARY KEY)`, role))}
	databaseURL, err := url.Parse(f.DatabaseURL)
	require.NoError(t, err)
	databaseURL.User = url.UserPassword(role, "hunter2")
	f.DatabaseURL = databaseURL.String()
	for table, expectedText := range map[string]string{
		"denied": "GRANT SELECT ON denied TO " + role, "hr.pay": "GRANT USAGE ON SCHEMA hr", "hidden_key": "GRANT SELECT (id) ON hidden_key", "tenants": "BYPASSRLS",
	} {
		f.runCommand("init", "--table", table).RequireExit(1, expectedText)
	}
	result := f.runCommand("init", "--table", "staff").RequireExit(0, "cannot read: salary")
	require.NotContains(t, f.readFile()+result.Stdout+result.Stderr, "hunter2")
	f.runNextCommands(result)
}

func TestInitNeverOverwritesAFile(t *testing.T) {
	t.Parallel()
	f := initFixture{testenv.NewCLIFixture(t, `CREATE TABLE tokens (token text PRIMARY KEY)`)}
	f.RedisSettings.URL = ""
	args := []string{"init", "--table", "tokens", "--key", "token"}

	// The lock holds init after its check for the file, and before its write.
	transaction, err := f.DB.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	_, err = transaction.Exec("LOCK tokens")
	require.NoError(t, err)
	process := f.startCommand(args...)
	testenv.WaitUntil(t, "init waits for the lock", func() (isWaiting bool) {
		require.NoError(t, f.DB.QueryRow("SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND relation = 'tokens'::regclass)").Scan(&isWaiting))
		return isWaiting
	})
	require.NoError(t, os.WriteFile(f.ConfigPath, []byte("existing"), 0o600))
	require.NoError(t, transaction.Rollback())
	testenv.WaitForExit(t, process).RequireExit(2, "already exists")
	f.runCommand(args...).RequireExit(2, "already exists")
	require.Equal(t, "existing", f.readFile())

	var report struct{ Notes, Next []string }
	otherPath := filepath.Join(t.TempDir(), "my jobs.yaml")
	f.runCommand(append(args, "--json", "--config", otherPath)...).RequireExit(0, "part of each key's name", "REDIS_URL is not set").DecodeJSON(&report)
	require.Equal(t, "preheat run --all --config '"+otherPath+"'", report.Next[1])
}
