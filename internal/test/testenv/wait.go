package testenv

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/servers"
)

// WaitTimeout bounds every wait of a test.
const WaitTimeout = servers.WaitTimeout

const minPollInterval, maxPollInterval = 20 * time.Millisecond, 250 * time.Millisecond

// WaitUntil polls condition, and fails the test with description after WaitTimeout.
func WaitUntil(t testing.TB, description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(WaitTimeout); ; {
		startTime := time.Now()
		if condition() {
			return
		}
		require.True(t, time.Now().Before(deadline), "timed out waiting until %s", description)
		// An expensive condition, such as one that starts a process, would otherwise occupy a core.
		time.Sleep(min(max(2*time.Since(startTime), minPollInterval), maxPollInterval))
	}
}

// WaitForInterceptor fails the test unless interceptor triggers within WaitTimeout.
func WaitForInterceptor(t testing.TB, interceptor *servers.Interceptor) {
	t.Helper()
	select {
	case <-interceptor.Triggered:
	case <-time.After(WaitTimeout):
		require.Fail(t, "timed out waiting for a request that contains the interceptor's marker")
	}
}
