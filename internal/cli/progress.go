package cli

import (
	"context"
	"io"
	"os"
	"sync"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/ratelimit"
	"github.com/preheat/preheat/internal/retry"
)

const (
	drawInterval = 100 * time.Millisecond
	logInterval  = 5 * time.Second
	eraseLine    = "\r\x1b[K"
)

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}

// wrapLogWriter returns a writer that erases a terminal's progress bar before each line.
func wrapLogWriter(w io.Writer) io.Writer {
	if isTerminal(w) {
		return erasingWriter{w}
	}
	return w
}

type erasingWriter struct{ terminal io.Writer }

func (w erasingWriter) Write(line []byte) (int, error) {
	n, err := w.terminal.Write(append([]byte(eraseLine), line...))
	return max(n-len(eraseLine), 0), err
}

// showProgress draws a bar on a terminal, and otherwise logs every logInterval, until stop is called.
func (c *invocation) showProgress(label string, progress *ratelimit.Progress) (stop func()) {
	interval, show, clearLine := logInterval, c.newProgressLogger(label), func() {}
	if isTerminal(c.stderr) {
		bar := &progressBar{terminal: c.stderr, label: label}
		interval, show, clearLine = drawInterval, bar.drawStatus, bar.clearLine
	}
	// The bar continues after Ctrl-C, during the run's cleanup.
	ctx, cancel := context.WithCancel(context.WithoutCancel(c.ctx))
	var showing sync.WaitGroup
	showing.Go(func() {
		defer clearLine()
		for retry.Sleep(ctx, interval) == nil {
			show(progress.GetStatus())
		}
	})
	return func() {
		cancel()
		showing.Wait()
	}
}

// watchProgress is showProgress for runner.Options.OnStart.
func (c *invocation) watchProgress(label string) (watch func(*ratelimit.Progress), stop func()) {
	stopShowing := func() {}
	return func(progress *ratelimit.Progress) { stopShowing = c.showProgress(label, progress) }, func() { stopShowing() }
}

func (c *invocation) newProgressLogger(label string) func(ratelimit.Status) {
	return func(status ratelimit.Status) {
		log := c.log.With("of", label, "phase", status.Phase, "rows", status.Rows)
		if status.Waiting != "" {
			log = log.With("waiting", status.Waiting)
		}
		log.Info("progress")
	}
}

// progressBar restarts with each phase of a run.
type progressBar struct {
	terminal io.Writer
	label    string
	phase    string
	bar      *progressbar.ProgressBar
}

func (p *progressBar) drawStatus(status ratelimit.Status) {
	// status.Expected is an estimate. Above it, the bar shows only the row count.
	total := status.Expected
	if status.Rows >= total {
		total = -1
	}
	if p.bar == nil || status.Phase != p.phase || total < 0 && p.bar.GetMax64() == status.Expected {
		p.phase, p.bar = status.Phase, progressbar.NewOptions64(total,
			progressbar.OptionSetWriter(p.terminal), progressbar.OptionSetWidth(15), progressbar.OptionShowCount(),
			progressbar.OptionUseANSICodes(true), progressbar.OptionSetSpinnerChangeInterval(0))
	}
	description := p.label + ": " + status.Phase
	if status.Waiting != "" {
		description += " (" + status.Waiting + ")"
	}
	// A line that wraps cannot be redrawn, so wrapping is off while the bar is drawn.
	_, _ = io.WriteString(p.terminal, eraseLine+"\x1b[?7l")
	p.bar.Describe(human.EscapeUnprintable(description))
	_ = p.bar.Set64(status.Rows) // a drawing error does not affect the run
	_, _ = io.WriteString(p.terminal, "\x1b[K\x1b[?7h")
}

func (p *progressBar) clearLine() { _, _ = io.WriteString(p.terminal, eraseLine) }
