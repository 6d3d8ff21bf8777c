package readiness

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
)

func listWindows(in Input) []JobWindow { return newJobAssessor(in).listJobWindows(AssessJob(in)) }

func TestReadyJobIsNotReadyForAWindowThatItWasNotComparedWith(t *testing.T) {
	in := newReadyInput(t)
	addWindow(48 * time.Hour)(&in)
	require.Equal(t, Ready, AssessJob(in).Status)
	distant := listWindows(in)[0]
	assert.Equal(t, Unchecked, distant.Readiness.Status)
	assert.True(t, distant.Readiness.IsPreloadPending)
	assert.Equal(t, "all of the keys expire before it ends", distant.ExpiryNote)

	addWindow(10 * time.Minute)(&in)
	in.Job.Triggers.Events = append(in.Job.Triggers.Events, distant.Window)
	windows := listWindows(in)
	assert.Equal(t, []Status{Ready, Unchecked}, []Status{windows[0].Readiness.Status, windows[1].Readiness.Status})
	assert.Equal(t, "the keys outlive it", windows[0].ExpiryNote)
}

func TestFailedQueryCheckPreventsReadyUntilItIsSuperseded(t *testing.T) {
	for name, c := range map[string]struct {
		edit     inputEdit
		expected Status
	}{
		"failed":             {func(*Input) {}, NotReady},
		"passed":             {func(in *Input) { in.QueryCheck.Error = "" }, Ready},
		"inconclusive":       {func(in *Input) { in.QueryCheck.IsInconclusive = true }, Ready},
		"another definition": {func(in *Input) { in.QueryCheck.Definition = "other" }, Ready},
		"a later good run":   {func(in *Input) { in.QueryCheck.CheckedAt = noon.Add(-time.Hour) }, Ready},
		"preloaded":          {func(in *Input) { in.Record.Checkpoint.Preloaded = in.Job.Triggers.Events }, NotReady},
		"params of a later event": {func(in *Input) {
			in.Record.Checkpoint.Preloaded, in.QueryCheck.IsForLaterWindow = in.Job.Triggers.Events, true
		}, Ready},
	} {
		in := newReadyInput(t)
		addWindow(10 * time.Minute)(&in)
		in.QueryCheck = &state.QueryCheck{CheckedAt: noon, Definition: in.Job.Digest(), Error: "an error"}
		c.edit(&in)
		assert.Equal(t, c.expected, AssessJob(in).Status, name)
	}
}

func TestSaleInsideAnOpenPeakIsFirstAndAnOrphanBlocksIt(t *testing.T) {
	peak := JobWindow{Window: schedule.Window{Start: noon.Add(-time.Hour), End: noon.Add(time.Hour)}, IsPeak: true, Readiness: Assessment{Status: Ready}}
	sale := JobWindow{Window: schedule.Window{Start: noon.Add(10 * time.Minute), End: noon.Add(time.Hour)}, EventName: "sale"}
	sale.Readiness = Assessment{Status: Unchecked, IsPreloadPending: true}
	report := Report{Now: noon, Jobs: []Job{{Name: "prices", Windows: []JobWindow{peak, sale}}}}
	windows := report.AssessWindows()
	require.Len(t, windows, 2)
	assert.Equal(t, []Status{Unchecked, Ready}, []Status{windows[0].Status, windows[1].Status})
	assert.True(t, windows[0].IsPreloadPending)

	report.OrphanedPreloads = []OrphanedPreload{{ID: "sale", Job: "renamed", Window: sale.Window}}
	actual := report.AssessWindows()[0]
	assert.Equal(t, NotReady, actual.Status)
	assert.False(t, actual.IsPreloadPending)
	assert.Equal(t, "renamed", actual.Blockers[0].JobName)
}

func TestReadyWindowDoesNotHideABlockedConcurrentOne(t *testing.T) {
	newJob := func(name string, untilStart time.Duration, assessment Assessment) Job {
		window := schedule.Window{Start: noon.Add(untilStart), End: noon.Add(untilStart + 2*time.Hour)}
		return Job{Name: name, Windows: []JobWindow{{Window: window, EventName: name, Readiness: assessment}}}
	}
	ready, blocked := Assessment{Status: Ready}, Assessment{Status: NotReady}
	for name, test := range map[string]struct {
		other         Job
		expectedFirst string
	}{
		"same start":        {newJob("other", 9*time.Minute, blocked), "other"},
		"open":              {newJob("other", -time.Hour, blocked), "other"},
		"overlapping":       {newJob("other", 2*time.Hour, blocked), "other"},
		"unchecked":         {newJob("other", 10*time.Minute, Assessment{Status: Unchecked}), "other"},
		"preload pending":   {newJob("other", 10*time.Minute, Assessment{Status: NotReady, IsPreloadPending: true}), "nearest"},
		"after the nearest": {newJob("other", 3*time.Hour, blocked), "nearest"},
	} {
		windows := Report{Now: noon, Jobs: []Job{newJob("nearest", 9*time.Minute, ready), test.other}}.AssessWindows()
		assert.Equal(t, test.expectedFirst, windows[0].EventName, name)
		assert.NotEqual(t, windows[0], windows[1], name)
	}
}
