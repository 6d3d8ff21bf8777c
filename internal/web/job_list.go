package web

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/preheat/preheat/internal/readiness"
)

const jobsPerPage = 50

// statesByUrgency has the most urgent state first.
var statesByUrgency = []readiness.State{readiness.Failing, readiness.Running, readiness.Waiting, readiness.Paused, readiness.Idle}

// selection is the request's query string.
type selection struct {
	// JobName selects a job's page. Range names a chartRange.
	JobName, Search, Range string
	State                  readiness.State
	// pageNumber counts from 1.
	pageNumber int
}

func parseSelection(query url.Values) selection {
	pageNumber, _ := strconv.Atoi(query.Get("page")) // an invalid number selects page 1
	return selection{
		JobName: query.Get("job"), Search: strings.TrimSpace(query.Get("q")), Range: query.Get("range"),
		State: readiness.State(query.Get("state")), pageNumber: max(pageNumber, 1),
	}
}

func (s selection) buildLink() string {
	query := url.Values{}
	for name, value := range map[string]string{"job": s.JobName, "q": s.Search, "range": s.Range, "state": string(s.State)} {
		if value != "" {
			query.Set(name, value)
		}
	}
	if s.pageNumber > 1 {
		query.Set("page", strconv.Itoa(s.pageNumber))
	}
	return "?" + query.Encode()
}

func buildJobLink(jobName string) string { return selection{JobName: jobName}.buildLink() }

// link is one of several alternative selections.
type link struct {
	Label, URL string
	Count      string
	IsSelected bool
}

// jobList is one page of the jobs that match a selection.
type jobList struct {
	States []link
	Rows   []jobRow
	// Range says which of the jobs are on this page. It is empty if all jobs fit one page.
	Range string
	// PreviousURL and NextURL are empty on the first and the last page.
	PreviousURL, NextURL string
}

// isSearchMatch is true for a part of the job's name or key template, and for a key that the template can give.
func isSearchMatch(job *readiness.Job, search string) bool {
	if search == "" || strings.Contains(strings.ToLower(job.Name+"\n"+job.Definition.GetKeyTemplate()), strings.ToLower(search)) {
		return true
	}
	request := job.Definition.Request
	return job.Definition.MatchesKey(search) || request != nil && request.Key != nil && request.Key.Matches(search)
}

// newJobList returns a list with no Rows, and the jobs of the selected page by descending severity.
// The sort is stable, so that rows keep the file's order between refreshes.
func newJobList(allJobs []*readiness.Job, s selection) (list *jobList, listedJobs []*readiness.Job) {
	matches := slices.DeleteFunc(slices.Clone(allJobs), func(job *readiness.Job) bool { return !isSearchMatch(job, s.Search) })
	list = &jobList{}
	addStateLink := func(jobState readiness.State, count int) {
		target := s
		target.State, target.pageNumber = jobState, 1
		list.States = append(list.States, link{cmp.Or(string(jobState), "all"), target.buildLink(), humanize.Comma(int64(count)), jobState == s.State})
	}
	// Every state has a link, so that the links do not move when a job's state changes.
	addStateLink("", len(matches))
	for _, jobState := range statesByUrgency {
		addStateLink(jobState, countJobsInState(matches, jobState))
	}
	matches = slices.DeleteFunc(matches, func(job *readiness.Job) bool { return s.State != "" && job.State != s.State })
	slices.SortStableFunc(matches, compareSeverity)

	pageCount := max(1, (len(matches)+jobsPerPage-1)/jobsPerPage)
	pageNumber := min(s.pageNumber, pageCount)
	startIndex, endIndex := (pageNumber-1)*jobsPerPage, min(pageNumber*jobsPerPage, len(matches))
	if pageCount > 1 {
		list.Range = fmt.Sprintf("%s to %s of %s", humanize.Comma(int64(startIndex+1)), humanize.Comma(int64(endIndex)), humanize.Comma(int64(len(matches))))
	}
	if s.pageNumber = pageNumber - 1; s.pageNumber >= 1 {
		list.PreviousURL = s.buildLink()
	}
	if s.pageNumber = pageNumber + 1; s.pageNumber <= pageCount {
		list.NextURL = s.buildLink()
	}
	return list, matches[startIndex:endIndex]
}

// severity orders jobs by how urgently they need an operator.
type severity int

const (
	severityNone severity = iota
	severityWarning
	severityUnchecked
	severityPreloadPending
	severityNotReady
	severityFailing
)

func getSeverity(job *readiness.Job) severity {
	switch {
	case job.State == readiness.Failing:
		return severityFailing
	case job.Readiness.IsPreloadPending:
		return severityPreloadPending
	case job.Readiness.Status == readiness.NotReady:
		return severityNotReady
	case job.Readiness.Status != readiness.Ready:
		return severityUnchecked
	case len(job.Warnings) > 0:
		return severityWarning
	}
	return severityNone
}

// compareSeverity orders the most severe job first.
func compareSeverity(a, b *readiness.Job) int { return cmp.Compare(getSeverity(b), getSeverity(a)) }

func countJobsInState(allJobs []*readiness.Job, jobState readiness.State) (count int) {
	for _, job := range allJobs {
		if job.State == jobState {
			count++
		}
	}
	return count
}
