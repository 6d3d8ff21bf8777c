package schedule_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/schedule"
)

var noon = time.Date(2027, 6, 1, 12, 0, 0, 0, time.UTC)

func addMinutesToNoon(minutes int) time.Time { return noon.Add(time.Duration(minutes) * time.Minute) }

func newEvent(from, start, end int) schedule.Window {
	return schedule.Window{From: addMinutesToNoon(from), Start: addMinutesToNoon(start), End: addMinutesToNoon(end)}
}

// runDueWork simulates a daemon at now, and returns the work that was due and the misses.
func runDueWork(input *schedule.Input, now time.Time) (due schedule.Due, misses schedule.Misses) {
	if due = input.FindDue(now); due.Cause != "" || len(input.ListMissedWindows(now)) > 0 {
		misses, input.Checkpoint = input.CountMisses(now)
	}
	switch due.Cause {
	case "":
	case schedule.Verify:
		input.Checkpoint = input.AdvanceAfterVerify(now)
	case schedule.TopUp:
		input.Checkpoint.ToppedUp = now
	default:
		input.Checkpoint = input.AdvanceAfterLoad(now)
	}
	return due, misses
}

func TestAfterDowntimeOnlyTheNewestSlotRunsAndTheRestAreCounted(t *testing.T) {
	event := newEvent(50, 60, 90)
	input := schedule.Input{Triggers: schedule.Triggers{Schedule: mustParseCron(t, "* * * * *", "UTC"), Events: []schedule.Window{event}}}
	due, misses := runDueWork(&input, noon.Add(time.Second))
	require.Equal(t, schedule.Due{Cause: schedule.Slot, At: noon}, due, "no record means due at once")
	require.Zero(t, misses.Count())

	due, misses = runDueWork(&input, addMinutesToNoon(180).Add(time.Second))
	require.Equal(t, addMinutesToNoon(180), due.At)
	require.Equal(t, schedule.Misses{Slots: 179, Windows: []schedule.Window{event}}, misses)

	due, misses = runDueWork(&input, addMinutesToNoon(180).Add(2*time.Second))
	require.Zero(t, due)
	require.Zero(t, misses.Count())
}

func TestSlotsOfAnEarlierScheduleAreNotMissed(t *testing.T) {
	input := schedule.Input{Triggers: schedule.Triggers{Schedule: mustParseCron(t, "@daily", "UTC")}}
	runDueWork(&input, noon)
	input.Schedule = mustParseCron(t, "* * * * *", "UTC")
	input.Peaks = []schedule.Peak{{Start: mustParseCron(t, "0 * * * *", "UTC"), Duration: time.Minute}}
	due, misses := runDueWork(&input, addMinutesToNoon(200))
	require.Equal(t, schedule.Slot, due.Cause)
	require.Zero(t, misses.Count())
}

func TestStaleKeysMakeAJobDueOnlyWhileWarmKeysAreRequired(t *testing.T) {
	event := schedule.Triggers{Events: []schedule.Window{newEvent(10, 20, 30)}}
	for name, c := range map[string]struct {
		triggers   schedule.Triggers
		staleCause schedule.Cause
		at         int
		due        bool
	}{
		"schedule":                     {schedule.Triggers{Schedule: mustParseCron(t, "@daily", "UTC")}, schedule.Heal, 5, true},
		"before the lead":              {event, schedule.Heal, 9, false},
		"in the lead":                  {event, schedule.Heal, 10, true},
		"in the window":                {event, schedule.Heal, 29, true},
		"after the window":             {event, schedule.Heal, 30, false},
		"manual only":                  {schedule.Triggers{}, schedule.Heal, 0, false},
		"late write, after the window": {event, schedule.LateWrite, 30, true},
		"late write, manual only":      {schedule.Triggers{}, schedule.LateWrite, 0, true},
	} {
		input := schedule.Input{Triggers: c.triggers}
		runDueWork(&input, addMinutesToNoon(c.at))
		input.IsProofMissing, input.Local.HasUnrecordedLateWrite = c.staleCause == schedule.Heal, c.staleCause == schedule.LateWrite
		require.Equal(t, c.due, input.FindDue(addMinutesToNoon(c.at)).Cause == c.staleCause, name)
	}
}

func TestBackoffDelaysARetryButNotTheNextSlot(t *testing.T) {
	backoff := schedule.Backoff{Since: noon, Until: addMinutesToNoon(5)}
	require.True(t, backoff.IsDelaying(schedule.Due{Cause: schedule.Slot, At: noon}, addMinutesToNoon(1)))
	require.True(t, backoff.IsDelaying(schedule.Due{Cause: schedule.Heal}, addMinutesToNoon(1)))
	require.False(t, backoff.IsDelaying(schedule.Due{Cause: schedule.Slot, At: addMinutesToNoon(1)}, addMinutesToNoon(1)))
	require.False(t, backoff.IsDelaying(schedule.Due{Cause: schedule.Heal}, addMinutesToNoon(5)))
}

func newRandomInput(t *testing.T, random *rand.Rand) (input schedule.Input) {
	minutes := func(n int) time.Duration { return time.Duration(random.IntN(n)) * time.Minute }
	if random.IntN(3) > 0 {
		input.Schedule = mustParseCron(t, fmt.Sprintf("@every %dm", 1+random.IntN(40)), "UTC")
	}
	for range random.IntN(3) {
		start := mustParseCron(t, fmt.Sprintf("%d * * * *", random.IntN(60)), "UTC")
		input.Peaks = append(input.Peaks, schedule.Peak{Start: start, Duration: time.Minute + minutes(20), Lead: minutes(10)})
	}
	for range random.IntN(3) {
		start := 20 + random.IntN(200)
		input.Events = append(input.Events, newEvent(start-random.IntN(15), start, start+1+random.IntN(30)))
	}
	input.VerifyBefore = minutes(4)
	return input
}

func TestReplicasWithSkewedClocksAndOutagesServeOrCountEachSlotOnce(t *testing.T) {
	for seed := range uint64(80) {
		random := rand.New(rand.NewPCG(seed, 1))
		input := newRandomInput(t, random)
		served, missedSlots, missed := map[schedule.Due]int{}, 0, map[schedule.Window]int{}
		slots, covered := map[time.Time]bool{}, map[schedule.Window]bool{}
		simulateAt := func(now time.Time) {
			due, misses := runDueWork(&input, now)
			missedSlots += misses.Slots
			for _, w := range misses.Windows {
				missed[w]++
			}
			if due.Cause == "" {
				return
			}
			served[due]++
			if due.Cause != schedule.Verify {
				if input.Schedule != nil {
					slots[input.Schedule.Last(now)] = true
				}
				for _, w := range input.ListOpenWindows(now) {
					covered[w] = true
				}
			}
		}
		// A run at noon gives the job a record; earlier peaks are not counted as missed.
		_, input.Checkpoint = input.CountMisses(noon)
		now := noon
		for simulateAt(now); now.Before(addMinutesToNoon(300)); simulateAt(now) {
			if now = now.Add(20 * time.Second); random.IntN(100) == 0 {
				now = now.Add(time.Duration(random.IntN(90)) * time.Minute)
			}
			simulateAt(now)
			simulateAt(now.Add(-time.Duration(random.IntN(20)) * time.Second))
		}

		for due, runCount := range served {
			require.Equal(t, 1, runCount, "seed %d: %v", seed, due)
		}
		if input.Schedule != nil {
			slotCount := 1
			for slot := input.Schedule.Next(noon); !slot.After(now); slot = input.Schedule.Next(slot) {
				slotCount++
			}
			require.Equal(t, slotCount, len(slots)+missedSlots, "seed %d", seed)
		}
		for _, w := range input.ListWindowsBetween(noon, now) {
			if !w.End.After(now) {
				require.NotEqual(t, covered[w], missed[w] > 0, "seed %d: %v", seed, w)
			}
		}
		require.LessOrEqual(t, len(input.Checkpoint.Preloaded)+len(input.Checkpoint.Verified), 12, "seed %d: the checkpoint grows", seed)
	}
}

func TestNothingComesDueBeforeNextChange(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 2))
		input := newRandomInput(t, random)
		input.TopUpEvery = time.Duration(random.IntN(2)) * 7 * time.Minute
		for now := noon; !now.IsZero() && now.Before(addMinutesToNoon(240)); now = input.FindNextChange(now) {
			for input.FindDue(now).Cause != "" {
				runDueWork(&input, now)
			}
			if next := input.FindNextChange(now); !next.IsZero() {
				require.True(t, next.After(now))
				require.Zero(t, input.FindDue(next.Add(-time.Nanosecond)), "seed %d", seed)
			}
			require.Empty(t, input.ListMissedWindows(now), "seed %d: a punctual daemon misses nothing", seed)
		}
	}
}
