package jobs

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestIgnoredKeyThatCannotMatchIsRefused(t *testing.T) {
	t.Parallel()
	for ignoredKey, expectedError := range map[string]string{
		"user:lock": "", "user:session-{id}": "", "{app}:lock": "", "user:{'*'}": "",
		"user:session-*": `write "user:session-{any}"`, "user:session-${id}": "placeholder",
		"": "matches no key", "lock": "matches no key", "session-{id}": "matches no key",
	} {
		_, jobErrors, err := loadSkippingInvalidJobs(t, redisSetting+"jobs:\n"+firstJob+fmt.Sprintf(
			"  - name: users\n    query: SELECT 1\n    refresh: {key: 'user:{name}'}\n    follow: {ignore_keys: [%q]}\n", ignoredKey))
		require.NoError(t, err)
		if expectedError == "" {
			require.Empty(t, jobErrors, ignoredKey)
		} else {
			require.Contains(t, fmt.Sprint(jobErrors), expectedError)
		}
	}
}
