package daemon

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/runner"
)

// NewHandler serves /healthz, /readyz and /metrics, and page for all other paths.
func (d *Daemon) NewHandler(page http.Handler) http.Handler {
	mux := http.NewServeMux()
	// Restarting the daemon fixes no outage, so liveness depends on no server.
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		switch reason := d.unreadyReason.Load(); {
		case reason == nil:
			fmt.Fprintln(w, "ok")
		case *reason == "starting" || *reason == "stopping":
			http.Error(w, *reason, http.StatusServiceUnavailable)
		default:
			http.Error(w, readiness.DescribeError(*reason)+"; the daemon's log has the error", http.StatusServiceUnavailable)
		}
	})
	mux.Handle("GET /metrics", d.metrics.Handler(d.readAssessments))
	mux.Handle("GET /", page)
	return mux
}

// GetRunner returns the current runner, which a reload may replace.
func (d *Daemon) GetRunner() *runner.Runner { return d.runner.Load() }

func (d *Daemon) readReport(ctx context.Context) (readiness.Report, error) {
	r := d.runner.Load()
	return d.readinessReader.ReadReport(ctx, r, r.GetConfig().Jobs, readiness.Options{Kinds: d.kinds, SkipsIdleLeases: true})
}

// scrapeReadTimeout is under Prometheus's default scrape_timeout of 10 s, so that a scrape succeeds while Redis is unresponsive.
const scrapeReadTimeout = 4 * time.Second

// readAssessments is the daemon's metrics.ReadinessFunc.
func (d *Daemon) readAssessments(ctx context.Context) (assessments map[string]readiness.Assessment, isReadable bool) {
	ctx, cancel := context.WithTimeout(ctx, scrapeReadTimeout)
	defer cancel()
	assessments = map[string]readiness.Assessment{}
	report, err := d.readReport(ctx)
	if err != nil {
		for _, job := range d.runner.Load().GetConfig().Jobs {
			assessments[job.Name] = readiness.AssessJob(readiness.Input{StoredJobState: runner.StoredJobState{Job: job}, HasReadError: true})
		}
	}
	for _, job := range report.Jobs {
		assessments[job.Name] = job.Readiness
	}
	return assessments, err == nil
}
