package readiness

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/redisconn"
)

func TestClockSkewExcludesLatency(t *testing.T) {
	info := redisconn.Info{{"server_time_usec": "5000000"}, {"server_time_usec": "2000000"}, {}}
	require.Equal(t, 2*time.Second, findClockSkew(info, time.Second))
	require.Zero(t, findClockSkew(info, 4*time.Second))
	require.Zero(t, findClockSkew(info[2:], 0))
}
