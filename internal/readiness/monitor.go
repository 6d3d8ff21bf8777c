package readiness

import (
	"context"

	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/jobs"
)

// Monitor keeps the shared state mirrored between reports, so that a caller that polls
// can assess only the jobs that changed. It is not safe for concurrent use.
type Monitor struct {
	runner      *runner.Runner
	controls    state.Controls
	records     *state.RecordMirror
	proofs      *state.ProofMirror
	queryChecks state.QueryCheckMirror
	// verifications is synced only for a report.
	verifications state.VerificationMirror
	reader        Reader
	// definitions caches the digests of the jobs of config.
	config      *jobs.Config
	definitions map[*jobs.Job]string
}

// NewMonitor returns a monitor that has read nothing yet.
func NewMonitor(r *runner.Runner) *Monitor {
	return &Monitor{
		runner: r, records: r.Store.NewRecordMirror(), proofs: r.Store.NewProofMirror(), queryChecks: r.Store.NewQueryCheckMirror(),
		verifications: state.VerificationMirror{Verifications: state.Verifications{Cache: r.Cache}},
	}
}

func (m *Monitor) getDefinition(job *jobs.Job) string {
	if config := m.runner.GetConfig(); config != m.config {
		m.config, m.definitions = config, map[*jobs.Job]string{}
	}
	if m.definitions[job] == "" {
		m.definitions[job] = job.Digest()
	}
	return m.definitions[job]
}

// Sync updates the mirrors. It returns the jobs whose record, proof or query check changed, even with
// an error. While nothing changes, its cost is independent of the job count.
func (m *Monitor) Sync(ctx context.Context) (changedJobs []string, err error) {
	if err = m.runner.CheckServers(ctx); err != nil {
		return nil, err
	}
	if m.controls, err = m.runner.Store.ReadControls(ctx); err != nil {
		return nil, err
	}
	if changedJobs, err = m.records.Sync(ctx); err != nil {
		return changedJobs, err
	}
	changedProofs, err := m.proofs.Sync(ctx)
	if changedJobs = append(changedJobs, changedProofs...); err != nil {
		return changedJobs, err
	}
	changedChecks, err := m.queryChecks.Sync(ctx)
	return append(changedJobs, changedChecks...), err
}

// GetControls returns the last controls that Sync could read.
func (m *Monitor) GetControls() state.Controls { return m.controls }

// ReadReport is Reader.ReadReport with the records, proofs, query checks and controls of the last Sync.
func (m *Monitor) ReadReport(ctx context.Context, selectedJobs []*jobs.Job, options Options) (Report, error) {
	return m.reader.buildReport(ctx, m, selectedJobs, options)
}

// HasProblem reports whether the job's Problem is of this kind.
func (j Job) HasProblem(kind ProblemKind) bool { return j.Problem != nil && j.Problem.Kind == kind }
