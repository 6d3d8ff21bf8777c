package counter

import (
	"context"
	"database/sql/driver"

	"github.com/preheat/preheat/internal/source"
)

// inheritStop applies to the first pass under after_loss: stop. A new key template starts a new log. If another log of the
// same column has keys that wait for a reseed, the column may have stock that was sold, so this log's keys wait too.
func (p *pass) inheritStop(ctx context.Context) error {
	if p.mayReseed || p.isPruning() || !p.state.SyncedAt.IsZero() || len(p.state.keys) > 0 {
		return nil
	}
	logNames, err := p.listOtherLogNames(ctx)
	if err != nil {
		return err
	}
	for _, logName := range logNames {
		other, err := p.readNamedLog(ctx, logName)
		if err != nil {
			return err
		}
		if len(other.lostKeys) == 0 {
			continue
		}
		states := map[string]keyState{}
		for _, c := range p.rows.counters {
			c.stopKeys(states)
		}
		p.state.LastLoss, p.hasLoss = other.LastLoss, true
		_, err = p.commitBatch(ctx, p.state, batch{Keys: states}, nil)
		return err
	}
	return nil
}

// listOtherLogNames returns the logs of the job's column with another key template.
func (t *table) listOtherLogNames(ctx context.Context) (logNames []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	query := source.Query{
		SQL:  "SELECT DISTINCT counter FROM " + t.batchTable + " WHERE starts_with(counter, $1) AND counter <> $2",
		Args: []string{buildLogNamePrefix(t.job.Counter), buildLogName(t.job.Counter)},
	}
	err = t.db.Read(ctx, query, func(row []driver.Value) error {
		logNames = append(logNames, row[0].(string))
		return nil
	})
	return logNames, err
}
