package metrics_test

import (
	"os"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/metrics"
)

func TestDocsListExactlyTheMetrics(t *testing.T) {
	page, err := os.ReadFile("../../docs/monitoring.md")
	require.NoError(t, err)
	listed := regexp.MustCompile(`preheat_[a-z_]+`).FindAllString(string(page), -1)
	slices.Sort(listed)
	require.ElementsMatch(t, metrics.ListNames(), slices.Compact(listed))
}
