package schedule

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestCachedSlotsEqualSearchedSlotsAndNeedNoSearch(t *testing.T) {
	t.Parallel()
	zone, err := time.LoadLocation("America/New_York")
	require.NoError(t, err)
	random := rand.New(rand.NewPCG(1, 2))
	for _, spec := range []string{"*/20 * * * *", "30 1 * * *", "0 0 L * *"} {
		parseCron := func() *calendarCron {
			cron, err := ParseCron(spec, zone)
			require.NoError(t, err)
			return cron.(*calendarCron)
		}
		cachingCron, now := parseCron(), time.Date(2027, 11, 7, 5, 0, 0, 0, time.UTC) // an hour before the clocks go back
		for range 200 {
			now = now.Truncate(10 * time.Minute).Add(time.Duration(random.IntN(8)-3)*10*time.Minute + time.Duration(random.IntN(3)-1)*time.Millisecond)
			require.Equal(t, parseCron().findLastSlot(now), cachingCron.Last(now), "%s at %s", spec, now)
			require.Equal(t, parseCron().findNextSlot(now), cachingCron.Next(now), "%s at %s", spec, now)
		}
		cachingCron.wall = nil // a search now panics
		require.True(t, cachingCron.Last(now).Before(cachingCron.Next(now)))
	}
}
