package estimate_test

import (
	"errors"
	"fmt"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/estimate"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/warmup"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestEstimateIsWithin20PercentOfUsedMemory(t *testing.T) {
	fixture := testenv.NewJobFixture(t, `CREATE TABLE items AS
		SELECT g AS id, 'SKU-' || g AS sku, md5(g::text) AS name, g * 1.5 AS price, repeat(md5(g::text), 8) AS about FROM generate_series(1, 12000) g`)
	// One transaction, so that no client's buffer is resized between the two readings.
	measureFlushedBytes := func() int {
		pipe := fixture.TxPipeline()
		before := pipe.InfoMap(t.Context(), "memory")
		pipe.Do(t.Context(), "flushall", "sync")
		after := pipe.InfoMap(t.Context(), "memory")
		_, err := pipe.Exec(t.Context())
		require.NoError(t, err)
		bytesBefore, errBefore := strconv.Atoi(before.Item("Memory", "used_memory"))
		bytesAfter, errAfter := strconv.Atoi(after.Item("Memory", "used_memory"))
		require.NoError(t, errors.Join(errBefore, errAfter))
		return bytesBefore - bytesAfter
	}
	for _, testCase := range []struct {
		keyCount int
		shape    string
	}{
		{12000, "value: id"}, {12000, "value: sku"}, {12000, "columns: [sku, name]"}, {12000, "type: string"},
		{12000, "type: hash, columns: [id, sku, name]"}, {12000, "type: hash"}, {500, "type: array, columns: [sku, price]"},
		{1000, "type: set, member: id"}, {1000, "type: set, member: sku"}, {1, "type: set, member: name"},
		{1000, "type: list, member: sku"}, {1, "type: list, member: name"},
		{1000, "type: zset, member: sku, score: price"}, {1, "type: zset, member: sku, score: price"},
		{1000, "type: hash, field: sku, value: price"}, {1, "type: hash, field: sku, value: name"},
	} {
		query := fmt.Sprintf("SELECT id %% %d AS k, * FROM items", testCase.keyCount)
		settings := `warmup: {key: "item:{k}", ttl: 1h, settle: false, ` + testCase.shape + `}`
		estimate, err := estimate.Previewer{}.EstimateRun(t.Context(), fixture.NewEnv(query, settings))
		require.NoError(t, err)
		fixture.RequireRun(warmup.Kind{}.Run, fixture.NewEnv(query, settings))
		assert.InEpsilon(t, measureFlushedBytes(), estimate.Bytes, 0.2, "%d keys of %s", testCase.keyCount, testCase.shape)
		assert.Equal(t, [2]int64{12000, int64(testCase.keyCount)}, [2]int64{estimate.Rows, estimate.Keys})
	}
}
