package encode_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/testenv"
)

// newProductFixture runs jobs that store the row of testdata/products.sql as a whole, in a list, and as single columns.
func newProductFixture(t *testing.T, encoding, keyPrefix string) *testenv.CLIFixture {
	setup, err := os.ReadFile("testdata/products.sql")
	require.NoError(t, err)
	fixture := testenv.NewCLIFixture(t, string(setup))
	var jobsYAML string
	for name, settings := range map[string]string{"product": "type: string", "list": "type: array", "name": "value: name", "stock": "value: stock"} {
		jobsYAML += fmt.Sprintf("\n- {name: %s, query: SELECT * FROM products, warmup: {key: '%s%[1]s:{id}', ttl: 1h, encoding: %[3]s, %[4]s}}",
			name, keyPrefix, encoding, settings)
	}
	fixture.WriteJobs(jobsYAML)
	fixture.RunCommand("run", "--all").RequireExit(0)
	return fixture
}

// findInterpreter skips the test unless .ci/with has found the framework, and set variable.
func findInterpreter(t *testing.T, variable string) string {
	interpreter := os.Getenv(variable)
	if interpreter == "" {
		t.Skipf("%s is not set; `make test-all` installs the frameworks", variable)
	}
	return interpreter
}

func runClient(t *testing.T, interpreter string, arguments ...string) {
	output, err := exec.CommandContext(t.Context(), interpreter, arguments...).CombinedOutput()
	require.NoError(t, err, string(output))
}

func TestFrameworksReadTheRowAndTheirOwnValuesVerify(t *testing.T) {
	t.Parallel()
	for _, framework := range []struct{ encoding, keyPrefix, variable, script string }{
		{"django", ":1:", "PREHEAT_DJANGO", "django_client.py"},
		{"msgpack", "", "PREHEAT_DJANGO", "msgpack_client.py"},
		{"laravel", "laravel_database_laravel_cache:", "PREHEAT_LARAVEL", "laravel_client.php"},
		{"keyv", "keyv::keyv:", "PREHEAT_KEYV", "keyv_client.cjs"},
	} {
		t.Run(framework.encoding, func(t *testing.T) {
			t.Parallel()
			interpreter := findInterpreter(t, framework.variable)
			fixture := newProductFixture(t, framework.encoding, framework.keyPrefix)
			fixture.RunCommand("verify", "--all").RequireExit(0)
			preheatValue := fixture.GetStringValue(framework.keyPrefix + "product:1")

			runClient(t, interpreter, filepath.Join("testdata", framework.script), fixture.RedisServer.Server.Addr(), fixture.DatabaseURL)
			require.NotEqual(t, preheatValue, fixture.GetStringValue(framework.keyPrefix+"product:1"))
			fixture.RunCommand("verify", "--all").RequireExit(0)

			fixture.DB.MustExec("UPDATE products SET changed = changed + interval '1 ms'")
			fixture.RunCommand("verify", "product").RequireExit(1)
		})
	}
}

func TestRailsReadsJSONWithTheDocumentedRecipe(t *testing.T) {
	t.Parallel()
	interpreter := findInterpreter(t, "PREHEAT_RAILS")
	page, err := os.ReadFile("../../docs/other-languages.md")
	require.NoError(t, err)
	recipePath := filepath.Join(t.TempDir(), "recipe.rb")
	require.NoError(t, os.WriteFile(recipePath, regexp.MustCompile("(?s)```ruby\n(.*?)```").FindSubmatch(page)[1], 0o600))

	fixture := newProductFixture(t, "json", "")
	runClient(t, interpreter, "testdata/rails_client.rb", fixture.RedisServer.Server.Addr(), recipePath)
	fixture.RunCommand("verify", "product").RequireExit(0)
}
