package notify

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// listAttemptTimes polls two senders on one outbox until it is empty, and returns when each request began.
func listAttemptTimes(t *testing.T, box outbox, results ...error) (offsets []time.Duration) {
	synctest.Test(t, func(*testing.T) {
		start := time.Now()
		box.Pending[0].QueuedAt = start
		postNotification := func(context.Context, notification) error {
			offsets = append(offsets, time.Since(start))
			return results[min(len(offsets), len(results))-1]
		}
		log := slog.New(slog.DiscardHandler)
		senders := []*sender{{replicaName: "a", postNotification: postNotification, log: log}, {replicaName: "b", postNotification: postNotification, log: log}}
		for ; len(box.Pending) > 0; time.Sleep(pollInterval) {
			for _, s := range senders {
				for range 2 { // the end of an attempt wakes its replica
					s.updateOutbox(&box, time.Now())
					s.startAttempt(context.Background(), box)
					synctest.Wait()
				}
			}
		}
	})
	return offsets
}

func TestSenderDelays(t *testing.T) {
	const ms = time.Millisecond
	newOutbox := func(headline string) outbox { return outbox{Pending: []notification{{ID: "1", Headline: headline}}} }
	unavailable := responseError{statusCode: http.StatusServiceUnavailable}
	require.Equal(t, []time.Duration{1500 * ms}, listAttemptTimes(t, newOutbox(""), nil), "a group waits")
	require.Equal(t, []time.Duration{0, 500 * ms, 1500 * ms, 3500 * ms, 7500 * ms},
		listAttemptTimes(t, newOutbox("GO"), unavailable, unavailable, unavailable, unavailable, nil))
	require.Equal(t, []time.Duration{0, 20 * time.Second}, listAttemptTimes(t, newOutbox("GO"), responseError{http.StatusTooManyRequests, 20 * time.Second}, nil))
	require.Len(t, listAttemptTimes(t, newOutbox("GO"), responseError{statusCode: http.StatusBadRequest}), maxRejectionCount)
	offsets := listAttemptTimes(t, newOutbox("GO"), unavailable)
	require.InDelta(t, maxNotificationAge, offsets[len(offsets)-1], float64(maxRetryDelay))

	abandoned := newOutbox("GO")
	abandoned.Sender, abandoned.AttemptCount = "killed", 1
	require.Equal(t, []time.Duration{claimTimeout}, listAttemptTimes(t, abandoned, nil))
}

func TestOutboxGroupsChangesAndKeepsEachJobsOrder(t *testing.T) {
	var box outbox
	for _, change := range []string{"failing a", "recovered a", "failing b", "failing a", "failing c"} {
		event, jobName, _ := strings.Cut(change, " ")
		box.addJobChange(eventType(event), jobDetail{Name: jobName}, time.Now())
	}
	var actual []string
	for _, pending := range box.Pending {
		actual = append(actual, fmt.Sprint(pending.Event, buildMessage(pending).Jobs))
	}
	require.Equal(t, []string{"failing[a b]", "recovered[a]", "failing[a c]"}, actual)

	inFlight := outbox{Pending: box.Pending[:1:1], AttemptCount: 1}
	inFlight.addJobChange(jobFailing, jobDetail{Name: "d"}, time.Now())
	require.Len(t, inFlight.Pending, 2)
}

func TestMessageOfManyJobsIsShort(t *testing.T) {
	var box outbox
	for index := range 1000 {
		box.addJobChange(jobFailing, jobDetail{fmt.Sprint("job", index), fmt.Sprint("reason ", index%10)}, time.Now())
	}
	require.Len(t, box.Pending, 1)
	m := buildMessage(box.Pending[0])
	require.Len(t, m.Jobs, 1000)
	require.Less(t, len(m.Text), 1000)
	for _, expected := range []string{"1,000 jobs are failing", "and 92 more: reason 0", "500 other jobs"} {
		require.Contains(t, m.Text, expected)
	}
}

func TestMessageTextHasNoMarkup(t *testing.T) {
	m := buildMessage(notification{Event: jobFailing, Jobs: []jobDetail{{"a", "<!channel> & @here\n[x](y)"}}})
	require.Equal(t, "preheat: job a is failing: &lt;!channel&gt; &amp; @\u2060here\\n[x]\u2060(y)", m.Text)
}

func TestWebhookFollowsNoRedirectAndHidesItsURL(t *testing.T) {
	receiver := httptest.NewServer(http.RedirectHandler("/s3cret/moved", http.StatusFound))
	hook := newWebhook(receiver.URL + "/s3cret")
	require.EqualError(t, hook.postNotification(t.Context(), notification{Headline: "GO"}), "post to notify.url: the receiver responded with HTTP 302 Found")
	receiver.Close()
	hook.client.CloseIdleConnections()
	require.EqualError(t, hook.postNotification(t.Context(), notification{Headline: "GO"}), "post to notify.url: connection refused")
}

func TestVerdictTime(t *testing.T) {
	start := time.Date(2027, 11, 26, 0, 0, 0, 0, time.UTC)
	for _, c := range []struct{ lead, seenBefore, verifyBefore, expectedMargin time.Duration }{
		{30 * time.Minute, time.Hour, 0, 3 * time.Minute},
		{2 * time.Hour, 3 * time.Hour, 0, 5 * time.Minute},
		{30 * time.Minute, time.Hour, 2 * time.Minute, time.Minute},
		{30 * time.Minute, time.Minute, 0, 6 * time.Second},
		{10 * time.Second, time.Hour, 0, 2 * time.Second},
		{0, time.Hour, 0, pollInterval},
		{time.Minute, -time.Minute, 0, -time.Minute - lateVerdictDelay},
	} {
		e := event{
			window:      schedule.Window{From: start.Add(-c.lead), Start: start, End: start.Add(time.Hour)},
			firstSeenAt: start.Add(-c.seenBefore), jobs: []*jobs.Job{{VerifyBefore: c.verifyBefore}},
		}
		require.Equal(t, c.expectedMargin, start.Sub(e.computeVerdictTime()), "%+v", c)
	}
}

func TestFailingJobSendsNothingUntilALaterRunSucceeds(t *testing.T) {
	now := time.Now()
	var reported reportedJob
	listEventTypes := func(job readiness.Job) (events []eventType) {
		for _, change := range reported.listChanges(job, new(watchedJob).confirmProblems(job, now), now) {
			events = append(events, change.event)
		}
		return events
	}
	failing := readiness.Job{Problem: &readiness.Problem{Kind: readiness.FailingProblem}, LastFailure: &state.Run{Started: now}}
	require.Equal(t, []eventType{jobFailing}, listEventTypes(failing))
	failing.Missed, failing.State = 3, readiness.Paused
	require.Empty(t, listEventTypes(failing))
	require.Empty(t, listEventTypes(readiness.Job{}), "a flush")
	require.Empty(t, listEventTypes(readiness.Job{LastSuccess: &state.SuccessfulLoad{Ended: now.Add(-time.Hour)}}), "an old snapshot")
	healthy := readiness.Job{LastSuccess: &state.SuccessfulLoad{Ended: now.Add(time.Second)}}
	require.Equal(t, []eventType{jobRecovered}, listEventTypes(healthy))
	healthy.Missed++
	require.Equal(t, []eventType{jobMissed}, listEventTypes(healthy))
	healthy.Missed++
	require.Empty(t, listEventTypes(healthy))
}

func TestLateJobIsReportedOnceAndOnlyAfterItCouldHaveStarted(t *testing.T) {
	var entry watchedJob
	var reported reportedJob
	start := time.Now()
	countChanges := func(job readiness.Job, elapsed time.Duration) int {
		now := start.Add(elapsed)
		job.NextRun = now.Add(time.Hour)
		return len(reported.listChanges(job, entry.confirmProblems(job, now), now))
	}
	late := readiness.Job{Problem: &readiness.Problem{Kind: readiness.LateProblem, Reason: "the run has not started"}}
	require.Zero(t, countChanges(late, 0))
	require.Zero(t, countChanges(late, time.Second))
	require.Equal(t, 1, countChanges(late, lateCheckDelay))
	require.Zero(t, countChanges(late, 2*time.Hour))
	require.Zero(t, countChanges(late, 3*time.Hour))
	require.Zero(t, countChanges(readiness.Job{Missed: 2}, 4*time.Hour), "the run that ends the delay counts the same misses")
}
