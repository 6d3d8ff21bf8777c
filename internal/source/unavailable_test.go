package source

import (
	"os"
	"testing"

	"github.com/lib/pq"
	"github.com/stretchr/testify/assert"
)

func TestIsUnavailableExcludesErrorsOfTheQueryAndTheCredentials(t *testing.T) {
	t.Parallel()
	for driverErr, isExpected := range map[error]bool{
		os.ErrDeadlineExceeded:   true,
		&pq.Error{Code: "55P03"}: true,
		&pq.Error{Code: "57014"}: true,
		&pq.Error{Code: "53200"}: true,
		&pq.Error{Code: "55000"}: false,
		&pq.Error{Code: "42703"}: false,
		&pq.Error{Code: "28P01"}: false,
	} {
		assert.Equal(t, isExpected, IsUnavailable(wrapDriverError("localhost:5432", driverErr)), "%#v", driverErr)
	}
}
