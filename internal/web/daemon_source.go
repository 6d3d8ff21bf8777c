package web

import (
	"context"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
)

// DaemonSource is the Source of a running daemon.
type DaemonSource struct {
	*RedisSampler
	// GetRunner returns the daemon's runner, which a reload may replace.
	GetRunner func() *runner.Runner
	Kinds     runner.Kinds

	// updater belongs to updaterRunner.
	updater       *readiness.ReportUpdater
	updaterRunner *runner.Runner
}

// ReadReport implements Source.
func (s *DaemonSource) ReadReport(ctx context.Context) (report readiness.Report, err error) {
	r := s.GetRunner()
	if r != s.updaterRunner {
		s.updater, s.updaterRunner = readiness.NewReportUpdater(r, s.Kinds), r
	}
	report, err = s.updater.ReadReport(ctx)
	report.Location = r.GetConfig().Location // also with an error, so that the page keeps its time zone in an outage
	return report, err
}

// ReadHistory implements Source.
func (s *DaemonSource) ReadHistory(ctx context.Context, limit int, jobNames ...string) (map[string][]state.Run, error) {
	return s.GetRunner().Store.ReadHistory(ctx, limit, jobNames...)
}
