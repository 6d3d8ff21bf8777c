package state_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/testenv"
)

func TestRecordUpdaterNeverActsOnAnOutdatedRecord(t *testing.T) {
	t.Parallel()
	store, ctx := newStore(testenv.StartRedis(t)), t.Context()
	updateConcurrently := func() {
		_, err := store.UpdateRecord(ctx, "job", state.Target{}, incrementMissed)
		require.NoError(t, err)
	}
	updater := store.NewRecordUpdater("job")
	updater.Prefetch(ctx)
	updateConcurrently()
	record, err := updater.Update(ctx, state.Target{}, incrementMissed)
	require.NoError(t, err)
	require.Equal(t, 2, record.Missed)

	updateConcurrently()
	record, err = updater.Update(ctx, state.Target{}, func(record *state.Record) error {
		if record.Missed == 2 {
			return errors.New("the record is outdated")
		}
		return incrementMissed(record)
	})
	require.NoError(t, err)
	require.Equal(t, 4, record.Missed)
}
