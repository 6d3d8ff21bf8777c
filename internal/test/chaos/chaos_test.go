package main

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
)

func startPostgres(t *testing.T) *servers.Postgres {
	t.Helper()
	_, err := servers.FindRedis()
	testenv.RequireStarted(t, err)
	postgres, err := servers.StartPostgresFromTemplate()
	testenv.RequireStarted(t, err)
	t.Cleanup(postgres.Close)
	return postgres
}

func TestSuite(t *testing.T) {
	postgres := startPostgres(t)

	t.Run("finds no violation under a few faults", func(t *testing.T) {
		t.Parallel()
		const faultNames = "kill daemon|retype column$|hot rows|queued deletes|sell out stock|cancel window"
		o := options{seed: 1, faultCount: 7, faultPattern: faultNames, maxDuration: 12 * time.Second, out: t.Output()}
		require.NoError(t, runSuite(t.Context(), o, postgres, "kept", standalone))
	})

	t.Run("finds a stale value when warm-ups do not settle", func(t *testing.T) {
		t.Parallel()
		o := options{seed: 1, faultCount: 30, faultPattern: "slow postgres", isSettleDisabled: true, out: io.Discard}
		err := runSuite(t.Context(), o, postgres, "broken", standalone)
		require.ErrorContains(t, err, "VIOLATION of promise 1")
		require.ErrorContains(t, err, "-seed 1")
		require.ErrorContains(t, err, `msg="run started"`)
	})
}

func TestOrdinaryOnlyGeneratesEachOrdinaryKindOnce(t *testing.T) {
	next, err := newFaultGenerator(options{seed: 1, isOrdinaryOnly: true}, standalone)
	require.NoError(t, err)
	var expected, actual []string
	for _, kind := range ordinaryKinds {
		expected, actual = append(expected, kind.name), append(actual, next().name)
	}
	require.ElementsMatch(t, expected, actual)
}

func TestSeedDeterminesTheFaults(t *testing.T) {
	generateFaults := func(seed uint64) (faults []string) {
		next, err := newFaultGenerator(options{seed: seed}, cluster)
		require.NoError(t, err)
		for range 50 {
			faults = append(faults, next().String())
		}
		return faults
	}
	require.Equal(t, generateFaults(7), generateFaults(7))
	require.NotEqual(t, generateFaults(7), generateFaults(8))
}
