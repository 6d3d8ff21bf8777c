package scenarios_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
)

// runShellLine runs a line in bash, with preheat on the PATH, in the directory of the jobs file. It must exit with 0.
func runShellLine(f *testenv.CLIFixture, line string) (output string) {
	f.T.Helper()
	binary, err := servers.BuildBinary()
	require.NoError(f.T, err)
	binDirectory := f.T.TempDir()
	require.NoError(f.T, os.Symlink(binary, filepath.Join(binDirectory, "preheat")))
	ctx, cancel := context.WithTimeout(f.T.Context(), testenv.WaitTimeout)
	defer cancel()
	shell := exec.CommandContext(ctx, "bash", "-c", line)
	shell.Dir, shell.WaitDelay = filepath.Dir(f.ConfigPath), testenv.WaitTimeout
	shell.Env = append(os.Environ(), "PREHEAT_CONFIG="+f.ConfigPath, "PATH="+binDirectory+string(os.PathListSeparator)+os.Getenv("PATH"))
	combinedOutput, err := shell.CombinedOutput()
	require.NoError(f.T, err, "%s\n%s", line, combinedOutput)
	return string(combinedOutput)
}

func TestInvalidateReadsKeysFromStdin(t *testing.T) {
	t.Parallel()
	f := testenv.NewCLIFixture(t)
	// The job is invalid, and its backup copies are deleted all the same.
	f.WriteJobs(`[{name: a, query: TABLE a, warmup: {key: "a:{id}", ttl: 1hh, backup: {key: "old:{id}", ttl: 1d}}}]`)
	require.NoError(t, f.MSet(t.Context(), "-", 1, "a:1", 1, "old:1", 1, "a:2", 1, "a:3", 1, "a:4", 1).Err())
	require.Contains(t, runShellLine(f, `! printf 'a:1\n\npreheat:controls\n' | preheat invalidate -`), `stdin:3: "preheat:controls"`)
	require.Contains(t, runShellLine(f, `preheat invalidate - < /dev/null`), "stdin has no keys")
	require.Len(t, f.ListMatchingKeys("*"), 6)
	runShellLine(f, `printf '\xef\xbb\xbfa:1\r\n\r\na:2' | preheat invalidate a:3 - --delay 0`)
	require.Equal(t, []string{"-", "a:4"}, f.ListMatchingKeys("*"))
}

func readRunbookLines(t *testing.T) (lines []string) {
	page, err := os.ReadFile("../../../docs/operations.md")
	require.NoError(t, err)
	runbook := regexp.MustCompile("(?s)\n## Runbook\n\n```sh\n(.*?)```").FindSubmatch(page)
	require.NotNil(t, runbook, "docs/operations.md has no runbook")
	for line := range strings.Lines(string(runbook[1])) {
		if command, _, _ := strings.Cut(line, "#"); strings.TrimSpace(command) != "" {
			lines = append(lines, strings.TrimSpace(command))
		}
	}
	return lines
}

func TestRunbookWorksOnTwoReplicas(t *testing.T) {
	t.Parallel()
	const retiredJob = "\n  - {name: old-prices, query: 'SELECT id, price FROM items LIMIT 20', refresh: {key: 'old:{id}', value: price}}"
	f := newIncidentFixture(t, retiredJob)
	f.RunCommand("run", "old-prices").RequireExit(0)
	f.WriteJobs(formatItemsJob("products", rareSchedule) + formatItemsJob("sale-prices", "") + formatItemsJob("sale-pages", ""))
	f.RunCommand("throttle", "products", "--rate", "5").RequireExit(0)
	f.startReplicas()
	f.waitForWaitReason("products", "rate limit of 5 a second")
	require.NoError(t, os.WriteFile(filepath.Join(filepath.Dir(f.ConfigPath), "keys.txt"), []byte("products:1\nproducts:2\n"), 0o600))

	// Each line of the runbook has one step, in the same order.
	steps := []struct {
		prepare        func()
		command        string
		expectedOutput string
	}{
		{nil, "status", "throttled: rate limit of 5 a second"},
		{nil, "throttle", "products is throttled to 500 rows a second"},
		{nil, "stop", "products is stopped: cancelled the run"},
		{nil, "pause", "sale-pages is paused"},
		{nil, "history", "stopped by"},
		{nil, "--rate off", "products is no longer throttled"},
		{nil, "resume", "products is no longer paused"},
		{func() {
			f.waitForKeys("products")
			f.DB.MustExec("UPDATE items SET price = 200 WHERE id <= 3")
		}, "--keys-file", "3 rows, 3 keys"},
		{nil, "verify", "products: GO"},
		{func() { require.Equal(t, "200", f.GetStringValue("products:3")) }, "invalidate", "products:2  deleted"},
		{nil, "prune", "would delete 20 keys"},
		{nil, "schedule add", "sale  sale-pages   scheduled"},
		{nil, "--at", "sale-prices: dry run"},
		{nil, "schedule move", "sale-prices"},
		{func() { f.waitForKeys("sale-prices"); f.waitForKeys("sale-pages") }, "verify", "GO"},
		{nil, "--check", "daemon"},
		{nil, "schedule cancel", "sale-pages: restored the usual TTL of 5,000 keys"},
	}
	lines := readRunbookLines(t)
	require.Len(t, lines, len(steps))
	for index, step := range steps {
		if step.prepare != nil {
			step.prepare()
		}
		require.Contains(t, lines[index], step.command)
		require.Contains(t, runShellLine(f.CLIFixture, lines[index]), step.expectedOutput, lines[index])
	}
	f.waitForReplicaLogs(`msg=command job=sale-prices,sale-pages operation="schedule move" .* by=\S+@`)
}
