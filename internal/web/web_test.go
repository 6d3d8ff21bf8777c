package web

import (
	"context"
	"errors"
	"fmt"
	"html"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/ratelimit"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

var noon = time.Date(2027, 11, 25, 12, 0, 0, 0, time.UTC)

// newWarmJob has loaded 7,200 keys that expire from 13:00 to 13:12, and has an event from 18:00 to 24:00.
func newWarmJob(t *testing.T, name, cronLine string) readiness.Job {
	cron, err := schedule.ParseCron(cronLine, time.UTC)
	require.NoError(t, err)
	event := schedule.Window{From: noon.Add(3 * time.Hour), Start: noon.Add(6 * time.Hour), End: noon.Add(12 * time.Hour)}
	run := state.Run{Outcome: state.OK, Started: noon.Add(-time.Minute), Seconds: 1.5, Result: jobs.Result{KeyCount: 7200}}
	return readiness.Job{
		Readiness: readiness.Assessment{Status: readiness.Ready, LiveKeyCount: 7200}, KeySample: newUniformSample(7200),
		Name: name, Kind: "warmup", State: readiness.Idle, Warm: true, Last: &run, History: []state.Run{run, {Outcome: state.Missed}},
		LastSuccess: &state.SuccessfulLoad{Keys: 7200, ExpiresFrom: noon.Add(time.Hour), ExpiresTo: noon.Add(72 * time.Minute)},
		Triggers:    schedule.Triggers{Schedule: cron, Events: []schedule.Window{event}},
		Windows:     []readiness.JobWindow{{Window: event, EventName: "sale", ExpiryNote: "the keys outlive it", Readiness: readiness.Assessment{Status: readiness.Ready}}},
		NextWindow:  &event, NextRun: cron.Next(noon),
		Definition: &jobs.Job{Warmup: &jobs.Warmup{Shape: jobs.Shape{Key: format.MustParseTemplate(name + ":{id}")}}},
	}
}

func newUniformSample(keyCount int) *readiness.KeySample {
	sample := &readiness.KeySample{ListedCount: int64(keyCount)}
	for i := range keyCount {
		sample.ExpiryTimes = append(sample.ExpiryTimes, noon.Add(time.Hour+12*time.Minute*time.Duration(i)/time.Duration(keyCount)).UnixMilli())
	}
	return sample
}

const hostile = `"'></title></svg><img src=x onerror=alert(1)><script>alert(1)</script>` + "\u202e\x1b"

// newHostileReport has markup in every text that comes from a user or a server.
func newHostileReport(t *testing.T) readiness.Report {
	job := newWarmJob(t, hostile, "@hourly")
	job.State, job.Leader, job.Waiting, job.Warnings = readiness.Running, hostile, hostile, []string{hostile}
	job.Last.Error, job.History[0].Holder = hostile+strings.Repeat("W", 2_000), hostile
	job.Windows[0].EventName, job.Windows[0].Readiness, job.Definition.Query = hostile, readiness.Assessment{Status: readiness.NotReady, Reason: hostile}, hostile
	job.Running, job.Progress = job.Last, &ratelimit.Status{Phase: hostile}
	return readiness.Report{Now: noon, Jobs: []readiness.Job{job}, Daemons: []state.Daemon{{Name: hostile, ReloadError: hostile}}}
}

// fakeSource serves the History of its report's jobs through ReadHistory.
type fakeSource struct {
	RedisSampler
	report readiness.Report
	err    error
	// readCount counts reports, and historyJobCount the jobs of the last ReadHistory.
	readCount, historyJobCount atomic.Int64
}

func (s *fakeSource) ReadReport(context.Context) (readiness.Report, error) {
	s.readCount.Add(1)
	return s.report, s.err
}

func (s *fakeSource) ReadHistory(_ context.Context, _ int, jobNames ...string) (map[string][]state.Run, error) {
	s.historyJobCount.Store(int64(len(jobNames)))
	history := map[string][]state.Run{}
	for _, job := range s.report.Jobs {
		history[job.Name] = job.History
	}
	return history, nil
}

func newHandlerForJobs(allJobs ...readiness.Job) http.Handler {
	return Handler(&fakeSource{report: readiness.Report{Now: noon, Jobs: allJobs}})
}

var tagPattern = regexp.MustCompile(`<[^>]*>`)

// fetchText returns the page at target without its markup.
func fetchText(handler http.Handler, target string) string {
	return html.UnescapeString(tagPattern.ReplaceAllString(sendRequest(handler, "GET", target).Body.String(), ""))
}

func listPointers(allJobs ...readiness.Job) (pointers []*readiness.Job) {
	for i := range allJobs {
		pointers = append(pointers, &allJobs[i])
	}
	return pointers
}

func sendRequest(handler http.Handler, method, target string) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequest(method, target, nil))
	return response
}

func TestPageShowsProgressCoverageAndFailures(t *testing.T) {
	running, failed := newWarmJob(t, "products", "@hourly"), newWarmJob(t, "prices", "@hourly")
	running.State, running.Leader, running.Running = readiness.Running, "replica-2", running.Last
	running.Progress, running.Waiting = &ratelimit.Status{Phase: "settling", Rows: 1800, Expected: 7200}, "rate limit of 900 a second"
	running.Verification = &state.Verification{Ended: noon.Add(-5 * time.Minute), Check: jobs.Check{Checked: 7200, Missing: 180, Repaired: 180}}
	failed.KeySample = nil
	failed.State, failed.Warm, failed.Last.Outcome, failed.Last.Error = readiness.Failing, false, state.LostLease, "its term was taken over"

	body := sendRequest(newHandlerForJobs(running, failed), "GET", "/").Body.String()
	for _, expected := range []string{
		"1 job failing", "on replica-2", "settling · 1,800 of about 7,200", "throttled: rate limit of 900 a second", "97.5%", "180 repaired 5m ago",
		"lost lease 59s ago", "the run lost its lease", "cold", "last 1.5s", "in 6h", "Up to 10 a second, at 13:00",
	} {
		assert.Contains(t, body, expected)
	}
	assert.Less(t, strings.Index(body, ">prices</a></h3>"), strings.Index(body, ">products</a></h3>"), "failing jobs come first")
}

func TestTheTimelinePlacesLeadsWindowsAndRuns(t *testing.T) {
	zone := time.FixedZone("", 19800)
	allJobs := listPointers(newWarmJob(t, "nightly", "0 3 * * *"), newWarmJob(t, "busy", "@every 1s"))
	timeline := newTimeline(allJobs, timeFormatter{noon, zone})
	nightly, busy := timeline.Rows[0], timeline.Rows[1]
	assert.Equal(t, []mark{{0.125, 0.125, "preload from 20:30"}}, nightly.Leads)
	assert.Equal(t, []mark{{0.25, 0.25, "window from 23:30 to Fri 05:30"}}, nightly.Windows)
	assert.Equal(t, []mark{{0.625, 0, "runs at Fri 08:30"}}, nightly.Runs)
	require.Len(t, busy.Runs, 1)
	assert.InDelta(t, 1, busy.Runs[0].Width, 0.001)
	assert.Equal(t, axisTick{6.5 / 24, "00:00", ""}, timeline.Axis.Ticks[1])
}

func TestTheExpiryChartStacksJobsAndCountsEveryKey(t *testing.T) {
	var allJobs []readiness.Job
	for i := range 6 {
		allJobs = append(allJobs, newWarmJob(t, fmt.Sprint("job", i), "@hourly"))
	}
	chart := newExpiryChart(listPointers(allJobs...), timeFormatter{noon, time.UTC})
	assert.Equal(t, []string{"job0", "job1", "job2", "job3", "2 other jobs"}, chart.Series)
	assert.Equal(t, "4,000 keys in 1m", chart.MaxLabel)
	var keys float64
	for _, bar := range chart.Bars {
		keys += 4000 * bar.Height
	}
	assert.InDelta(t, 6*7200, keys, 1)
	assert.InDelta(t, 5.0/6, chart.Bars[0].X, 0.001)
	assert.Contains(t, chart.Summary, "Up to 60 a second")
}

func TestExpiryChartShadesOnlyTheWindowsOfItsOnlyJob(t *testing.T) {
	sale, other, cold := newWarmJob(t, "sale", "@hourly"), newWarmJob(t, "other", "@hourly"), newWarmJob(t, "cold", "@hourly")
	sale.Triggers.Events = []schedule.Window{{From: noon.Add(time.Hour), Start: noon.Add(time.Hour), End: noon.Add(2 * time.Hour)}}
	other.Triggers.Events, cold.Triggers.Events, cold.KeySample = nil, sale.Triggers.Events, nil
	utcClock := timeFormatter{noon, time.UTC}

	assert.Len(t, newExpiryChart(listPointers(sale), utcClock).Windows, 1)
	assert.Empty(t, newExpiryChart(listPointers(other, cold), utcClock).Windows)
	chart := newExpiryChart(listPointers(other, sale), utcClock)
	assert.Empty(t, chart.Windows)
	require.Len(t, chart.WindowRows, 1)
	assert.Equal(t, "sale", chart.Series[chart.WindowRows[0].Series])
}

func TestPeakRateOfASampleIsNotInflatedAndFindsACliff(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	series := expirySeries{weight: 200}
	for range 5000 {
		series.expiryTimes = append(series.expiryTimes, noon.Add(time.Duration(random.Int64N(int64(1000*time.Second)))).UnixMilli())
	}
	actualRate, _ := findPeakRate([]expirySeries{series})
	assert.InEpsilon(t, 1000, actualRate, 0.15)

	cliffTime := noon.Add(time.Hour)
	for range 100 {
		series.expiryTimes = append(series.expiryTimes, cliffTime.UnixMilli())
	}
	actualRate, actualStart := findPeakRate([]expirySeries{series})
	assert.InEpsilon(t, 20_000, actualRate, 0.01)
	assert.True(t, cliffTime.Equal(actualStart))
}

func TestPageShowsNoPartOfAStoredErrorOrWarning(t *testing.T) {
	const rowData = "ann@example.test"
	job := newWarmJob(t, "logins", "@hourly")
	job.Last.Outcome, job.Last.Error = state.Failed, `invalid input syntax for type integer: "`+rowData+`" (SQLSTATE 22P02)`
	job.Last.Warnings, job.Waiting = []string{"an unknown warning about " + rowData}, "back-off until 12:00: 2 failures in a row: "+rowData
	job.History[0] = *job.Last
	job.Follow = &state.FollowStatus{State: state.FollowDown, Error: rowData}
	job.Service = &runner.ServiceStatus{Notes: []string{rowData}}
	job.Definition.Params = []jobs.Param{{Name: "email", Value: rowData}}
	for _, target := range []string{"/", "/?job=logins"} {
		text := fetchText(newHandlerForJobs(job), target)
		assert.NotContains(t, text, rowData)
		assert.Contains(t, text, "22P02 (invalid_text_representation); preheat status logins")
		assert.NotContains(t, fetchText(Handler(&fakeSource{err: errors.New(rowData)}), target), rowData)
	}
}

func TestUntrustedTextIsEscaped(t *testing.T) {
	handler := Handler(&fakeSource{report: newHostileReport(t)})
	for _, target := range []string{"/?q=" + url.QueryEscape(hostile[:30]), "/" + buildJobLink(hostile), "/" + buildJobLink(hostile+"x")} {
		response := sendRequest(handler, "GET", target)
		body := response.Body.String()
		assert.Contains(t, body, "&lt;script&gt;alert(1)")
		for _, raw := range []string{"<img src=x", "<script>alert", "\u202e", "\x1b", strings.Repeat("W", 1000)} {
			assert.NotContains(t, body, raw)
		}
		assert.Contains(t, response.Header().Get("Content-Security-Policy"), "default-src 'none'")
	}
}

func TestPaginationAndSearch(t *testing.T) {
	allJobs := make([]readiness.Job, 1000)
	for i := range allJobs {
		allJobs[i] = newWarmJob(t, fmt.Sprint("job", i), "@every 1h")
		allJobs[i].KeySample = newUniformSample(20)
	}
	allJobs[999].State = readiness.Failing
	source := &fakeSource{report: readiness.Report{Now: noon, Jobs: allJobs}}
	handler := Handler(source)
	for target, expected := range map[string]struct {
		rows int
		text string
	}{
		"/": {50, ">job999</a></h3>"}, "/?page=20": {50, "951 to 1,000 of 1,000"}, "/?page=99999": {50, ">job998</a></h3>"}, "/?page=-x": {50, "1 to 50"},
		"/?q=JOB77": {11, ">job777</a></h3>"}, "/?state=failing": {1, ">job999</a></h3>"}, "/?q=job42:7": {1, ">job42</a></h3>"}, "/?q=nothing": {0, "No job matches"},
	} {
		body := sendRequest(handler, "GET", target).Body.String()
		assert.Equal(t, expected.rows, strings.Count(body, "<article"), target)
		assert.Contains(t, body, expected.text, target)
		assert.Less(t, len(body), 200_000, target)
		assert.LessOrEqual(t, source.historyJobCount.Load(), int64(jobsPerPage+maxMarkedJobs), target)
	}
}

func TestOutageIsShownAndReportIsCached(t *testing.T) {
	source := &fakeSource{err: errors.New("cannot reach redis")}
	handler := Handler(source)
	for range 20 {
		response := sendRequest(handler, "GET", "/")
		assert.Equal(t, http.StatusServiceUnavailable, response.Code)
		assert.Contains(t, response.Body.String(), "cannot reach redis")
	}
	assert.Less(t, source.readCount.Load(), int64(10))
}

func TestOnlyThePageAndItsFilesAreServed(t *testing.T) {
	handler := newHandlerForJobs()
	assert.Equal(t, http.StatusOK, sendRequest(handler, "GET", "/").Code)
	assert.Equal(t, http.StatusMethodNotAllowed, sendRequest(handler, "POST", "/").Code)
	assert.Equal(t, http.StatusNotFound, sendRequest(handler, "GET", "/?asset=page.html").Code)
	assert.Contains(t, sendRequest(handler, "GET", "/?asset=page.css").Header().Get("Content-Type"), "text/css")
}
