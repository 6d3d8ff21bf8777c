package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/testenv"
)

func TestDemoCompletesAndRemovesItsServers(t *testing.T) {
	var out strings.Builder
	f := &demoFixture{ctx: t.Context(), out: &out, rootDirectory: "../.."}
	err := runDemo(f, false)
	t.Log(out.String())
	testenv.RequireStarted(t, err)

	require.Contains(t, out.String(), `{"id":1,"name":"Oak lamp 1","price":42.90,`)
	require.Contains(t, out.String(), "bestsellers: NO-GO: 50,000 keys checked, 1 missing, 1 wrong:")
	require.Contains(t, out.String(), "the aggregate has changed")
	require.Less(t, strings.Count(out.String(), "\n"), 110, "the output must stay short enough to read in a minute")
	require.NoDirExists(t, f.postgres.Dir)
	require.NoDirExists(t, f.redis.Dir)
}
