package scenarios_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/testenv"
)

// buildApplication compiles testdata/application as a module of its own, which cannot import internal packages.
func buildApplication(t *testing.T) (binaryPath string) {
	rootDirectory, err := filepath.Abs("../../..")
	require.NoError(t, err)
	directory := t.TempDir()
	require.NoError(t, os.CopyFS(directory, os.DirFS("testdata/application")))
	buildInfo, _ := debug.ReadBuildInfo()
	buildArgs := []string{"build", "-ldflags=-w", "-o", "application"}
	for _, flag := range []string{"-race", "-trimpath"} {
		if slices.Contains(buildInfo.Settings, debug.BuildSetting{Key: flag, Value: "true"}) {
			buildArgs = append(buildArgs, flag)
		}
	}
	// A workspace with this build's flags needs no download and reuses the build cache. A replace
	// directive would give preheat a version, which under -trimpath is part of the cache key.
	for _, args := range [][]string{{"mod", "init", "example.test/application"}, {"work", "init", ".", rootDirectory}, buildArgs} {
		command := exec.CommandContext(t.Context(), "go", args...)
		command.Dir, command.Env = directory, append(os.Environ(), "GOWORK="+filepath.Join(directory, "go.work"))
		output, err := command.CombinedOutput()
		require.NoError(t, err, string(output))
	}
	return filepath.Join(directory, "application")
}

func TestAnotherModuleRunsJobsUnderTheirLeases(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t, createItemsTable(5))
	f.WriteJobs(formatRefreshJob("rates", "fx:{id}") + `
  - {name: warm, query: TABLE items LIMIT 3, warmup: {key: "p:{id}", ttl: 1h}}
  - {name: known, query: SELECT id FROM items, bloom: {key: "bf:items", format: bitmap}}`)
	application := exec.CommandContext(t.Context(), buildApplication(t), f.ConfigPath)
	application.Stderr = t.Output()
	output, err := application.Output()
	require.NoError(t, err)
	require.Equal(t, []string{
		"warm 3", "rates 5", "known 5",
		`run job "rates": its kind is refresh, not warmup`,
		`find job "warm": the Config is not from LoadConfig or Parse`,
		`find job "rates": it was changed after it was validated; pass the changed YAML to Parse`,
		"held by application",
	}, strings.Split(strings.TrimSpace(string(output)), "\n"))
	for _, jobName := range []string{"warm", "rates", "known"} {
		f.RunCommand("history", jobName).RequireExit(0, "manual", "ok")
		f.RunCommand("verify", jobName).RequireExit(0)
	}
}
