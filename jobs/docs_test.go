package jobs

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestManualNamesEverySetting(t *testing.T) {
	page, err := os.ReadFile("../docs/jobs.md")
	require.NoError(t, err)
	for _, fields := range fieldsBySection {
		for _, field := range fields {
			require.Regexp(t, "`"+field+"[`:]", string(page))
		}
	}
}
