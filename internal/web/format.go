package web

import (
	"strconv"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/schedule"
)

const (
	day = 24 * time.Hour
	// maxTextLength is the number of characters shown of one name or error.
	maxTextLength = 1000
)

// sanitizeText truncates untrusted text and escapes its control characters, such as
// bidirectional overrides. The template escapes markup.
func sanitizeText(s string) string {
	if runes := []rune(s); len(runes) > maxTextLength {
		s = string(runes[:maxTextLength]) + "…"
	}
	return human.EscapeUnprintable(s)
}

// span is a part of a message.
type span struct {
	Text   string
	IsCode bool
}

// splitCodeSpans sanitizes a message, and splits it at the backticks around its commands.
func splitCodeSpans(message string) (spans []span) {
	message = sanitizeText(message)
	if strings.Count(message, "`")%2 != 0 {
		return []span{{Text: message}}
	}
	for i, text := range strings.Split(message, "`") {
		spans = append(spans, span{text, i%2 == 1})
	}
	return spans
}

// formatSVGPercent formats a ratio of a chart's width or height as an SVG length.
func formatSVGPercent(ratio float64) string { return strconv.FormatFloat(100*ratio, 'f', 2, 64) + "%" }

// timeFormatter formats times relative to now, in zone.
type timeFormatter struct {
	now  time.Time
	zone *time.Location
}

// formatAbsolute omits the parts of the date that are unambiguous near now.
func (c timeFormatter) formatAbsolute(t time.Time) string {
	t, now := t.In(c.zone), c.now.In(c.zone)
	switch distance := t.Sub(now).Abs(); {
	case distance < day && t.Day() == now.Day():
		return t.Format("15:04")
	case distance < 6*day:
		return t.Format("Mon 15:04")
	case t.Year() == now.Year():
		return t.Format("Jan 2, 15:04")
	}
	return t.Format("Jan 2 2006, 15:04")
}

// formatWindow returns a window's start and end with the name of the zone.
func (c timeFormatter) formatWindow(window schedule.Window) string {
	start, end := window.Start.In(c.zone), window.End.In(c.zone)
	endText := c.formatAbsolute(end)
	if start.Format(time.DateOnly) == end.Format(time.DateOnly) {
		endText = end.Format("15:04")
	}
	return c.formatAbsolute(start) + " to " + endText + " " + end.Format("MST")
}

// formatRelative returns "in 5m30s" or "2h10m ago".
func (c timeFormatter) formatRelative(t time.Time) string {
	switch d := t.Sub(c.now); {
	case d <= 0 && d > -time.Second:
		return "just now"
	case d < 0:
		return formatRoundedDuration(-d) + " ago"
	default:
		return "in " + formatRoundedDuration(d)
	}
}

// formatRoundedDuration formats d in at most two units.
func formatRoundedDuration(d time.Duration) string {
	switch {
	case d < 10*time.Minute:
		return human.FormatDuration(max(d.Round(time.Second), time.Second))
	case d < day:
		return human.FormatDuration(d.Round(time.Minute))
	}
	return human.FormatDuration(d.Round(time.Hour))
}
