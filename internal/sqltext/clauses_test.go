package sqltext

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestHasOtherOrder(t *testing.T) {
	for statement, expected := range map[string]bool{
		"SELECT * FROM t":                                       false,
		"SELECT * FROM t ORDER BY t.ID, name":                   false,
		`SELECT * FROM t ORDER BY "id" ASC`:                     false,
		"SELECT id, array_agg(x ORDER BY x) FROM t GROUP BY id": false,
		"SELECT * FROM t ORDER BY id DESC":                      true,
		"SELECT * FROM t ORDER BY id % 7":                       true,
		"SELECT * FROM t ORDER BY sales, id":                    true,
	} {
		require.Equal(t, expected, HasOtherOrder(statement, "id"), statement)
	}
}

func TestAppendToSelectList(t *testing.T) {
	for statement, expected := range map[string]string{
		"SELECT * FROM t": "SELECT * , x FROM t",
		"SELECT a AS from -- note\nFROM s.\"t\" AS p WHERE a IN (1, 2)": "SELECT a AS from -- note\n, x FROM s.\"t\" AS p WHERE a IN (1, 2)",
		"SELECT * FROM a JOIN b t USING (id)":                           "SELECT * , x FROM a JOIN b t USING (id)",
		"SELECT t FROM other":                                           "",
		"SELECT * FROM other WHERE id IN (TABLE t)":                     "",
		"WITH t AS (SELECT 1) SELECT * FROM t":                          "",
	} {
		actual, isAppended := AppendToSelectList(statement, []string{"t"}, "x")
		require.Equal(t, expected, actual, statement)
		require.Equal(t, expected != "", isAppended, statement)
	}
}
