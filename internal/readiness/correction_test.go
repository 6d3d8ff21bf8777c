package readiness

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

func TestJobIsUncheckedUntilARunFollowsItsSwitch(t *testing.T) {
	setRunning := func(in *Input) { in.IsRunning = true }
	setSettled := func(in *Input) { in.Record.LastSwitch.IsSettled = true }
	removeWindow := func(in *Input) { in.Job.Triggers.Events, in.Windows = nil, nil }
	for name, test := range map[string]struct {
		switchAge       time.Duration
		edit            inputEdit
		expectedStatus  Status
		expectedProblem bool
	}{
		"the run is about to start":     {time.Second, func(*Input) {}, Unchecked, false},
		"the run is in progress":        {time.Minute, setRunning, Unchecked, false},
		"the run has not started":       {time.Minute, func(*Input) {}, Unchecked, true},
		"not started, after the window": {time.Minute, removeWindow, Unchecked, true},
		"the run has ended":             {time.Minute, setSettled, Ready, false},
		"verified after the switch":     {time.Minute, addVerification(0, jobs.Check{Checked: 100}), Ready, false},
		"verified before the switch":    {time.Minute, addVerification(2*time.Minute, jobs.Check{Checked: 100}), Unchecked, true},
	} {
		t.Run(name, func(t *testing.T) {
			in, moment := newReadyInput(t), noon.Add(-test.switchAge)
			in.Job.Params = []jobs.Param{{Name: "as_of", From: jobs.EffectiveTime}}
			addWindow(-test.switchAge)(&in)
			in.Record.LastSuccess.Definition, in.Record.Checkpoint.Preloaded = in.Job.Digest(), in.Job.Triggers.Events
			in.Record.LastSwitch = &state.Switch{Moment: moment, EffectiveTime: moment, CompletedAt: moment}
			test.edit(&in)
			actual := AssessJob(in)
			require.Equal(t, test.expectedStatus, actual.Status, actual.Reason)
			require.Equal(t, test.expectedProblem, FindProblem(in, actual) != nil)
		})
	}
}

func TestFollowedJobIsUncheckedUntilAScanFollowsItsSwitch(t *testing.T) {
	for name, test := range map[string]struct {
		switchAge, scanAge time.Duration
		isRecorded         bool
		expectedStatus     Status
	}{
		"the switch is in progress":                  {time.Millisecond, time.Hour, false, Unchecked},
		"the last scan is that of a killed follower": {2 * time.Second, time.Hour, true, Unchecked},
		"a scan has followed":                        {2 * time.Second, time.Second, true, Ready},
	} {
		t.Run(name, func(t *testing.T) {
			in, moment := newReadyInput(t), noon.Add(-test.switchAge)
			in.Job.Params, in.Job.Follow = []jobs.Param{{Name: "as_of", From: jobs.EffectiveTime}}, &jobs.Follow{}
			addWindow(-test.switchAge)(&in)
			in.Record.LastSuccess.Definition, in.Record.Checkpoint.Preloaded = in.Job.Digest(), in.Job.Triggers.Events
			in.Record.LastSuccess.EffectiveTime = moment.Add(-time.Minute)
			if test.isRecorded {
				in.Record.LastSwitch, in.Record.ValuesChangedAt = &state.Switch{Moment: moment, EffectiveTime: moment, IsSettled: true}, moment
			}
			in.Follow = &state.FollowStatus{State: state.Following, Definition: in.Job.Digest(), ScanEffectiveTime: noon.Add(-test.scanAge)}
			actual := AssessJob(in)
			require.Equal(t, test.expectedStatus, actual.Status, actual.Reason)
			addVerification(0, jobs.Check{Checked: 100})(&in)
			require.Equal(t, test.expectedStatus, AssessVerification(in).Status)
		})
	}
}
