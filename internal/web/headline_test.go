package web

import (
	"context"
	"errors"
	"os/exec"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
)

func TestHeadlineNamesTheNextWindowAndItsBlockers(t *testing.T) {
	for expected, assessment := range map[string]readiness.Assessment{
		"Ready for sale in 6h":         {Status: readiness.Ready},
		"Not ready for sale in 6h":     {Status: readiness.NotReady, Reason: "the reason"},
		"Not ready yet for sale in 6h": {Status: readiness.NotReady, Reason: "the reason", IsPreloadPending: true},
		"Unchecked for sale in 6h":     {Status: readiness.Unchecked, Reason: "the reason"},
	} {
		prices := newWarmJob(t, "prices", "@hourly")
		prices.Windows[0].Readiness = assessment
		report := readiness.Report{Now: noon, Jobs: []readiness.Job{newWarmJob(t, "stock", "@hourly"), prices}}
		actual := newOverviewHeadline(report, listPointers(report.Jobs...), newTimeFormatter(report))
		assert.Equal(t, expected, actual.Title)
		assert.Equal(t, assessment.Status == readiness.Ready, actual.Tone == "good")
		if assessment.Status != readiness.Ready {
			assert.Equal(t, []statusLine{newStatusLine("prices", assessment)}, actual.Blockers)
			assert.Equal(t, "18:00 to Fri 00:00 UTC · 1 of 2 jobs ready · preload at 15:00", actual.Detail)
		}
	}
}

func TestRowShowsASaleInsideAPeakInTheJobsZone(t *testing.T) {
	job := newWarmJob(t, "prices", "@hourly")
	job.Definition.Location = time.FixedZone("JST", 9*3600)
	peak := readiness.JobWindow{Window: schedule.Window{From: noon.Add(-time.Hour), Start: noon, End: noon.Add(day)}, IsPeak: true, IsPreloaded: true}
	job.Windows = append([]readiness.JobWindow{peak}, job.Windows...)
	text := fetchText(newHandlerForJobs(job), "/")
	assert.Contains(t, text, "peak 21:00 to Fri 21:00 JST · preload of 20:00 done")
	assert.Contains(t, text, "sale Fri 03:00 to 09:00 JST · preload at Fri 00:00, in 3h · the keys outlive it")
}

func TestJobPageShowsLagBacklogAndNoSecretLiteral(t *testing.T) {
	followed, counter := newWarmJob(t, "a/../b c", "@hourly"), newWarmJob(t, "stock", "@hourly")
	followed.Follow, followed.Definition.Query = &state.FollowStatus{State: state.FollowBehind, LagSeconds: 42}, "SELECT id\nFROM t WHERE kind = 'a'"
	counter.Service = &runner.ServiceStatus{Gauges: []runner.Gauge{{Name: "preheat_counter_backlog", Value: 3}}}
	handler := newHandlerForJobs(followed, counter)
	for _, expected := range []string{"Lag42s", followed.Definition.Query, "preheat verify 'a/../b c' --repair", "7,200 keys"} {
		assert.Contains(t, fetchText(handler, "/"+buildJobLink(followed.Name)), expected)
	}
	assert.Contains(t, fetchText(handler, "/?job=stock"), "Backlog3 counters")
	assert.Equal(t, 404, sendRequest(handler, "GET", "/?job=missing").Code)
	for _, query := range []string{
		`SELECT pgp_sym_decrypt(card, 's3') FROM t`, `SELECT * FROM dblink($x$password=s3$x$, 'SELECT 1')`, `SELECT f('postgres://app:s3@host')`, "SELECT 1 -- password: s3",
	} {
		assert.NotContains(t, formatQuery(query), "s3")
	}
}

func TestShellReadsTheJobNameOfACommandUnchanged(t *testing.T) {
	for _, jobName := range []string{"plain", "it's $HOME `pwd` \"a\" \\ *", "~", "#a", "a;b", "日本"} {
		output, err := exec.Command("sh", "-c", `preheat() { printf '%s|' "$@"; }; `+formatCommand("verify", jobName, "--repair")).Output()
		require.NoError(t, err)
		assert.Equal(t, "verify|"+jobName+"|--repair|", string(output))
	}
}

func TestSlowReadServesOnlyARecentReport(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cache := &reportCache{readReport: func(context.Context) (readiness.Report, error) {
			time.Sleep(2 * time.Second)
			return readiness.Report{Now: time.Now()}, nil
		}}
		getReportAge := func() time.Duration {
			report, err := cache.getReport(t.Context())
			require.NoError(t, err)
			return time.Since(report.Now)
		}
		assert.Zero(t, getReportAge())
		time.Sleep(3 * time.Second)
		assert.Equal(t, 3*time.Second+maxReadWait, getReportAge())
		time.Sleep(time.Minute)
		assert.Zero(t, getReportAge())

		cache.readReport = func(context.Context) (readiness.Report, error) { return readiness.Report{}, errors.New("down") }
		time.Sleep(3 * time.Second)
		_, err := cache.getReport(t.Context())
		assert.Error(t, err)
	})
}
