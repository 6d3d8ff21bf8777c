package notify

import (
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/preheat/preheat/internal/human"
)

// These keep a text to about one screen. message.Jobs is complete.
const (
	maxReasonCount    = 5
	maxNamesPerReason = 8
)

// message is the JSON body of a request. Its fields are documented in docs/monitoring.md.
type message struct {
	Text string `json:"text"`
	// IsMarkdown is false, so that Slack shows * and _ in a job's name literally.
	IsMarkdown bool      `json:"mrkdwn"`
	Event      eventType `json:"event"`
	// Job is the first of Jobs.
	Job        string    `json:"job"`
	Jobs       []string  `json:"jobs"`
	EventName  string    `json:"name,omitempty"`
	EventStart time.Time `json:"start,omitzero"`
	ID         string    `json:"id"`
	Time       time.Time `json:"time"`
}

// predicatesByEvent complete the headline of a group, for one job and for several.
var predicatesByEvent = map[eventType][2]string{
	jobFailing:   {"is failing", "are failing"},
	jobRecovered: {"has recovered", "have recovered"},
	jobMissed:    {"missed a run", "missed a run"},
	jobNotReady:  {"is not ready for its window", "are not ready for their windows"},
}

// markupEscaper disables links and mentions. A word joiner follows @, since some receivers match @channel in plain text.
var markupEscaper = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;", "@", "@\u2060", "](", "]\u2060(")

func buildMessage(n notification) message {
	m := message{Event: n.Event, Jobs: []string{}, EventName: n.EventName, EventStart: n.EventStart, ID: n.ID, Time: n.QueuedAt}
	for _, job := range n.Jobs {
		m.Jobs = append(m.Jobs, job.Name)
	}
	if len(m.Jobs) > 0 {
		m.Job = m.Jobs[0]
	}
	lines := formatLines(n)
	for i, line := range lines {
		lines[i] = markupEscaper.Replace(human.EscapeUnprintable(line))
	}
	m.Text = "preheat: " + strings.Join(lines, "\n")
	return m
}

func formatLines(n notification) []string {
	headline, predicates := n.Headline, predicatesByEvent[n.Event]
	switch {
	case n.isGroup() && len(n.Jobs) == 1:
		return []string{fmt.Sprintf("job %s %s: %s", n.Jobs[0].Name, predicates[0], n.Jobs[0].Reason)}
	case n.isGroup():
		headline = human.FormatCount(int64(len(n.Jobs)), "job") + " " + predicates[1]
	}
	return append([]string{headline}, formatJobsByReason(n.Jobs)...)
}

func formatJobsByReason(jobList []jobDetail) (lines []string) {
	var reasons []string
	namesByReason := map[string][]string{}
	for _, job := range jobList {
		if namesByReason[job.Reason] == nil {
			reasons = append(reasons, job.Reason)
		}
		namesByReason[job.Reason] = append(namesByReason[job.Reason], job.Name)
	}
	remainingCount := len(jobList)
	for _, reason := range reasons[:min(len(reasons), maxReasonCount)] {
		names := namesByReason[reason]
		remainingCount -= len(names)
		line := "• " + strings.Join(names[:min(len(names), maxNamesPerReason)], ", ")
		if len(names) > maxNamesPerReason {
			line += " and " + humanize.Comma(int64(len(names)-maxNamesPerReason)) + " more"
		}
		if reason != "" {
			line += ": " + reason
		}
		lines = append(lines, line)
	}
	if remainingCount > 0 {
		lines = append(lines, "• "+human.FormatCount(int64(remainingCount), "other job")+": see `preheat status`")
	}
	return lines
}
