package querycheck

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/source"
)

// A check opens a connection, so repeating it for every job would load PostgreSQL. Instead, one digest of each database's
// catalog is polled. After it changes, the query of each job with a near window is probed: described on a shared connection.
const (
	schemaReadInterval = 10 * time.Second
	// probeIntervalPerJob delays the read that follows a change, which bounds the rate of probes under continuous DDL.
	probeIntervalPerJob = 3 * time.Millisecond
	// probingTimeout is how long one poll starts new probes on a database.
	probingTimeout = pollInterval * 3 / 4
)

// schemaState is the last read of one database's catalog.
type schemaState struct {
	digest     string
	nextReadAt time.Time
}

// probeState is the result of one job's last probes.
type probeState struct {
	// schemaDigest is that of the last conclusive probe, and columnsDigest that of the last one that passed.
	schemaDigest  string
	columnsDigest uint64
	// retryAt is set by an inconclusive probe.
	retryAt time.Time
	// isOnlyFailure is true if the job was valid until a probe failed. It is then valid again with the same columns.
	isOnlyFailure bool
}

// probeDatabase probes those of entries that a schema change may have affected. It returns an error only if a result cannot be stored.
func (c *checker) probeDatabase(ctx context.Context, databaseName string, entries []*jobEntry) error {
	start, schema := time.Now(), c.schemas[databaseName]
	isUpToDate := func(e *jobEntry) bool { return e.probe.schemaDigest == schema.digest || start.Before(e.probe.retryAt) }
	isReadDue := !start.Before(schema.nextReadAt)
	if !isReadDue && !slices.ContainsFunc(entries, func(e *jobEntry) bool { return !isUpToDate(e) }) {
		return nil
	}
	p := prober{runner: c.runner, db: source.Open(c.config.Databases[databaseName]), results: map[string]probeResult{}}
	defer p.db.Close()
	if p.loginErr = callWithTimeout(ctx, p.db.Ping); isInconclusive(p.loginErr) {
		for _, entry := range entries {
			entry.probe.retryAt = start.Add(schemaReadInterval)
		}
		c.schemas[databaseName] = schemaState{schema.digest, start.Add(schemaReadInterval)}
		return nil
	}
	if isReadDue {
		schema.nextReadAt = start.Add(schemaReadInterval)
		if digest := p.readSchemaDigest(ctx); digest != schema.digest {
			schema = schemaState{digest, start.Add(max(schemaReadInterval, time.Duration(len(entries))*probeIntervalPerJob))}
		}
		c.schemas[databaseName] = schema
	}
	entries = slices.DeleteFunc(entries, isUpToDate)
	// The oldest attempt is first, so that repeated changes and locked tables starve no job.
	slices.SortStableFunc(entries, func(a, b *jobEntry) int { return a.probe.retryAt.Compare(b.probe.retryAt) })
	for deadline := time.Now().Add(probingTimeout); len(entries) > 0 && time.Now().Before(deadline); entries = entries[1:] {
		if err := c.applyProbe(ctx, entries[0], schema.digest, p.probeEntry(ctx, entries[0])); err != nil {
			return err
		}
	}
	return nil
}

func (c *checker) applyProbe(ctx context.Context, entry *jobEntry, schemaDigest string, result probeResult) (err error) {
	probe := &entry.probe
	if isInconclusive(result.err) {
		probe.retryAt = time.Now().Add(retryInterval)
		return ctx.Err()
	}
	switch {
	case result.err != nil:
		probe.isOnlyFailure = probe.isOnlyFailure || entry.last.Error == "" && entry.priority == notRequested
		err = c.storeCheck(ctx, entry, entry.newCheck(result.startedAt, result.err), result.err)
	case probe.columnsDigest == result.columnsDigest && probe.isOnlyFailure:
		err = c.storeCheck(ctx, entry, entry.newCheck(result.startedAt, nil), nil)
	case probe.columnsDigest == 0 && entry.last.Error == "":
		entry.priority = firstProbe
	case probe.columnsDigest != result.columnsDigest || entry.last.Error != "":
		entry.priority, probe.isOnlyFailure = afterSchemaChange, false
	}
	if err != nil {
		return err
	}
	if probe.schemaDigest, probe.retryAt = schemaDigest, result.startedAt; result.err == nil {
		probe.columnsDigest = result.columnsDigest
	}
	return nil
}

// prober holds one poll's connection to a database.
type prober struct {
	runner   *runner.Runner
	db       *source.DB
	loginErr error
	// results are keyed by the query and its params, which jobs may share.
	results map[string]probeResult
}

type probeResult struct {
	startedAt     time.Time
	columnsDigest uint64
	err           error
}

// readSchemaDigest returns a new value if the catalog cannot be read, so that the jobs are probed after each read.
func (p *prober) readSchemaDigest(ctx context.Context) (digest string) {
	if p.loginErr != nil {
		return readiness.DescribeError(p.loginErr.Error())
	}
	err := callWithTimeout(ctx, func(ctx context.Context) (err error) {
		digest, err = p.db.ReadCatalogDigest(ctx)
		return err
	})
	if err != nil {
		return time.Now().String()
	}
	return digest
}

func (p *prober) probeEntry(ctx context.Context, entry *jobEntry) probeResult {
	result, job := probeResult{startedAt: time.Now(), err: p.loginErr}, entry.job
	if result.err == nil && len(job.Params) > 0 {
		result.err = callWithTimeout(ctx, func(ctx context.Context) error {
			env, err := readEnv(ctx, p.runner, job, entry.getParamsTime())
			if err == nil {
				job = env.Job
			}
			return err
		})
	}
	if result.err != nil {
		return result
	}
	query := source.NewJobQuery(job)
	queryID := fmt.Sprintf("%q %q %t", query.SQL, query.Args, job.RowSecurity)
	if sharedResult, found := p.results[queryID]; found {
		return sharedResult
	}
	result.err = callWithTimeout(ctx, func(ctx context.Context) error {
		columns, err := p.db.Describe(ctx, query)
		result.columnsDigest = xxh3.HashString(fmt.Sprint(columns))
		return err
	})
	p.results[queryID] = result
	return result
}
