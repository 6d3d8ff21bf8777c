package web

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// maxMarkedJobs is the number of jobs whose runs and windows the overview's Redis chart marks.
const maxMarkedJobs = 50

// page is the template's data. With an Outage it has no Tiles, Timeline, Expiry or Job.
type page struct {
	httpStatus int
	Selection  selection
	Now        string
	// RenderedAt lets the script detect a response from a proxy's cache.
	RenderedAt int64
	// Outage is why there is no report; empty if there is one.
	Outage   string
	Headline headline
	Alerts   []alert
	Tiles    []tile
	Redis    *redisChart
	Timeline *timeline
	Expiry   *expiryChart
	// At most one of List and Job is set.
	List *jobList
	Job  *jobDetail
}

type tile struct{ Label, Value, Note string }

type alert struct {
	Text  string
	Lines []string
}

func buildPage(ctx context.Context, source Source, reports *reportCache, s selection) page {
	report, err := reports.getReport(ctx)
	p := newPage(report, s)
	var markedJobs []readiness.Job
	if err == nil && s.JobName != "" {
		markedJobs, err = p.addJobDetail(ctx, source, report)
	} else if err == nil {
		markedJobs, err = p.addOverview(ctx, source, report)
	}
	if err != nil {
		report = readiness.Report{Now: time.Now(), Location: report.Location}
		p = newPage(report, s)
		p.httpStatus, p.Outage = http.StatusServiceUnavailable, "No job can be checked: "+readiness.DescribeError(err.Error())+". `preheat status` prints the error."
		p.Headline = headline{Tone: "bad", Title: "Readiness is unknown"}
		if s.JobName == "" {
			p.List = &jobList{} // keeps the search box, which may have the focus
		}
	}
	p.Redis = newRedisChart(source.ListRedisSamples(), markedJobs, s, newTimeFormatter(report))
	return p
}

func newTimeFormatter(report readiness.Report) timeFormatter {
	return timeFormatter{report.Now, cmp.Or(report.Location, time.UTC)}
}

func newPage(report readiness.Report, s selection) page {
	c := newTimeFormatter(report)
	return page{httpStatus: http.StatusOK, Selection: s, Now: c.now.In(c.zone).Format("Mon 2 Jan, 15:04:05 MST"), RenderedAt: time.Now().UnixNano()}
}

// readJobsWithHistory returns copies of selectedJobs, which belong to a shared report.
func readJobsWithHistory(ctx context.Context, source Source, limit int, selectedJobs []*readiness.Job) ([]readiness.Job, error) {
	var jobNames []string
	for _, job := range selectedJobs {
		jobNames = append(jobNames, job.Name)
	}
	slices.Sort(jobNames)
	history, err := source.ReadHistory(ctx, limit, slices.Compact(jobNames)...)
	copies := make([]readiness.Job, len(selectedJobs))
	for i, job := range selectedJobs {
		copies[i] = *job
		copies[i].History = history[job.Name]
	}
	return copies, err
}

// addOverview applies the search only to the list, so that the search box does not move while it is used.
func (p *page) addOverview(ctx context.Context, source Source, report readiness.Report) (markedJobs []readiness.Job, err error) {
	c, allJobs := newTimeFormatter(report), make([]*readiness.Job, len(report.Jobs))
	for i := range report.Jobs {
		allJobs[i] = &report.Jobs[i]
	}
	p.Headline, p.Alerts = newOverviewHeadline(report, allJobs, c), listAlerts(report, c)
	p.Tiles = []tile{newJobsTile(allJobs), newKeysTile(allJobs), newReplicasTile(report.Daemons, c)}
	p.Timeline, p.Expiry = newTimeline(allJobs, c), newExpiryChart(allJobs, c)
	var listedJobs []*readiness.Job
	p.List, listedJobs = newJobList(allJobs, p.Selection)
	withHistory, err := readJobsWithHistory(ctx, source, maxRunBars, slices.Concat(listedJobs, selectMarkedJobs(allJobs)))
	if err != nil {
		return nil, err
	}
	for _, job := range withHistory[:len(listedJobs)] {
		p.List.Rows = append(p.List.Rows, newJobRow(job, c))
	}
	return withHistory[len(listedJobs):], nil
}

// selectMarkedJobs prefers the jobs that have a window, and then those that ran last.
func selectMarkedJobs(allJobs []*readiness.Job) []*readiness.Job {
	getLastStart := func(job *readiness.Job) int64 {
		if run := cmp.Or(job.Running, job.Last); run != nil {
			return run.Started.Unix()
		}
		return 0
	}
	sortedJobs := slices.SortedFunc(slices.Values(allJobs), func(a, b *readiness.Job) int {
		return cmp.Or(min(len(b.Windows), 1)-min(len(a.Windows), 1), cmp.Compare(getLastStart(b), getLastStart(a)))
	})
	return sortedJobs[:min(len(sortedJobs), maxMarkedJobs)]
}

func (p *page) addJobDetail(ctx context.Context, source Source, report readiness.Report) (markedJobs []readiness.Job, err error) {
	jobName, _ := jobs.ParseName(p.Selection.JobName) // only normalizes: an invalid name matches no job
	index := slices.IndexFunc(report.Jobs, func(job readiness.Job) bool { return job.Name == jobName })
	if index < 0 {
		p.httpStatus, p.Headline = http.StatusNotFound, headline{Tone: "warn", Title: "No job is named " + p.Selection.JobName}
		return nil, nil
	}
	c, selectedJobs := newTimeFormatter(report), []*readiness.Job{&report.Jobs[index]}
	if markedJobs, err = readJobsWithHistory(ctx, source, state.MaxHistoryLength, selectedJobs); err != nil {
		return nil, err
	}
	p.Headline, p.Alerts, p.Job = newJobHeadline(markedJobs[0], c), listAlerts(report, c), newJobDetail(markedJobs[0], c)
	p.Timeline, p.Expiry = newTimeline(selectedJobs, c), newExpiryChart(selectedJobs, c)
	return markedJobs, nil
}

// listAlerts returns one alert for all replicas that have the same reload error.
func listAlerts(report readiness.Report, c timeFormatter) (alerts []alert) {
	namesByError := map[string][]string{}
	for _, daemon := range report.Daemons {
		namesByError[daemon.ReloadError] = append(namesByError[daemon.ReloadError], daemon.Name)
	}
	for _, daemon := range report.Daemons {
		if names := namesByError[daemon.ReloadError]; daemon.ReloadError != "" && names[0] == daemon.Name {
			alerts = append(alerts, alert{"The jobs file is invalid, so the previous jobs keep running on " + strings.Join(names, ", ") + ":", strings.Split(daemon.ReloadError, "\n")})
		}
	}
	for _, preload := range report.OrphanedPreloads {
		alerts = append(alerts, alert{Text: preload.FormatWarning(c.zone)})
	}
	return alerts
}

func newJobsTile(allJobs []*readiness.Job) tile {
	var parts []string
	for _, jobState := range statesByUrgency {
		if count := countJobsInState(allJobs, jobState); count > 0 {
			parts = append(parts, fmt.Sprintf("%s %s", humanize.Comma(int64(count)), jobState))
		}
	}
	return tile{"Jobs", humanize.Comma(int64(len(allJobs))), strings.Join(parts, " · ")}
}

func newKeysTile(allJobs []*readiness.Job) tile {
	var keyCount, jobCount int64
	for _, job := range allJobs {
		if job.Readiness.LiveKeyCount > 0 && (job.Definition.Shape() != nil || job.Definition.Counter != nil) {
			keyCount, jobCount = keyCount+job.Readiness.LiveKeyCount, jobCount+1
		}
	}
	return tile{"Keys loaded", humanize.Comma(keyCount), "by " + human.FormatCount(jobCount, "job")}
}

func newReplicasTile(daemons []state.Daemon, c timeFormatter) tile {
	if len(daemons) == 0 {
		return tile{"Replicas", "0", "no recent heartbeat"}
	}
	newest := slices.MaxFunc(daemons, func(a, b state.Daemon) int { return a.Started.Compare(b.Started) })
	return tile{"Replicas", strconv.Itoa(len(daemons)), "last start " + c.formatRelative(newest.Started)}
}
