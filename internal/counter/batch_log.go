package counter

import (
	"context"
	"crypto/rand"
	"database/sql/driver"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/lib/pq"
	"github.com/zeebo/xxh3"

	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

const (
	// lockTimeout bounds the wait for the lock of the table, of a batch's only row, or one that a trigger needs.
	lockTimeout = 100 * time.Millisecond
	// A batch of minOptimisticRows or more saves the cost of SKIP LOCKED, and is repeated with it if a lock outlasts
	// optimisticLockTimeout. All batches then use it for lockConflictDuration.
	minOptimisticRows, optimisticLockTimeout, lockConflictDuration = 100, 5 * time.Millisecond, time.Minute
	// commitTimeout bounds a transaction on the server, and grows by a second for each commitBytesPerSecond of its text.
	commitTimeout, commitBytesPerSecond = 5 * time.Second, 1 << 20
	// replyTimeout is how much longer the client waits.
	replyTimeout = 2 * time.Second
)

// errSuperseded means that the latest batch is not the one that this process knows, or that the table has another generation or other unique indexes.
var errSuperseded = errors.New("another process has taken over the counters, PostgreSQL has lost its latest commits, or the table was altered")

// buildLogName identifies a job's counters. It has no job name, so a renamed job continues the same log.
func buildLogName(counter *jobs.Counter) string {
	return buildLogNamePrefix(counter) + counter.Key.String()
}

func buildLogNamePrefix(counter *jobs.Counter) string {
	return strings.ToLower(counter.Table.Name+"."+counter.Value) + " "
}

// buildLogID is buildLogName for use in a Redis key.
func buildLogID(counter *jobs.Counter) string {
	return strconv.FormatUint(xxh3.HashString(buildLogName(counter)), 36)
}

// readLog replays the job's batches.
func (t *table) readLog(ctx context.Context) (*logState, error) {
	return t.readNamedLog(ctx, buildLogName(t.job.Counter))
}

func (t *table) readNamedLog(ctx context.Context, logName string) (*logState, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	state := newLogState()
	query := source.Query{
		SQL:  "SELECT sequence, id, changes, skipped_rows FROM " + t.batchTable + " WHERE counter = $1 ORDER BY sequence",
		Args: []string{logName},
	}
	// The batches are contiguous from firstSequence, and the log is complete from requiredSequence.
	firstSequence, requiredSequence := int64(1), int64(1)
	err := t.db.Read(ctx, query, func(row []driver.Value) error {
		var b batch
		sequence := row[0].(int64)
		skippedRows, err := parseOrdinals(row[3])
		if err = errors.Join(err, json.Unmarshal([]byte(row[2].(string)), &b)); err == nil && b.Format != batchFormat {
			err = fmt.Errorf("it has format %d, and this version of preheat reads %d", b.Format, batchFormat)
		}
		if err != nil {
			return fmt.Errorf("read batch %d of %q in %s: %w", sequence, logName, t.batchTable, err)
		}
		if sequence != state.sequence+1 {
			firstSequence = sequence
		}
		requiredSequence = max(requiredSequence, b.FirstSequence)
		state.applyBatch(sequence, row[1].(string), &b, skippedRows)
		return nil
	})
	if err == nil && firstSequence > requiredSequence {
		err = fmt.Errorf("read batch %d of %q in %s: earlier batches were deleted; delete all of this counter's batches to start again", firstSequence, logName, t.batchTable)
	}
	return state, err
}

func parseOrdinals(array driver.Value) (map[int64]bool, error) {
	var ordinals pq.Int64Array
	err := ordinals.Scan(array)
	set := make(map[int64]bool, len(ordinals))
	for _, ordinal := range ordinals {
		set[ordinal] = true
	}
	return set, err
}

// buildLatestIDQuery gives an empty ID for an empty log.
func (t *table) buildLatestIDQuery() string {
	return "SELECT coalesce((SELECT id FROM " + t.batchTable + " WHERE counter = " + pq.QuoteLiteral(buildLogName(t.job.Counter)) +
		" ORDER BY sequence DESC LIMIT 1), '')"
}

// checkLatestBatch returns errSuperseded unless state is current.
func (t *table) checkLatestBatch(ctx context.Context, state *logState) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	latestID, err := source.ReadValue[string](ctx, t.db, source.Query{SQL: t.buildLatestIDQuery()})
	if err == nil && latestID != state.batchID {
		return errSuperseded
	}
	return err
}

// rowDelta is the change of one counter.
type rowDelta struct {
	counter *counter
	amount  int64
	// hasOtherRow is true if the key was recorded with another RowID.
	hasOtherRow bool
	// changedKeys get their observed values as bases.
	changedKeys []*counterKey
}

// commitResult holds the ordinals, from 1, of the deltas that were not applied, and of those among them that have no row.
type commitResult struct{ skippedRows, absentRows map[int64]bool }

// commitBatch applies deltas and appends b, or does neither. It then applies b to state.
func (t *table) commitBatch(ctx context.Context, state *logState, b batch, deltas []rowDelta) (result commitResult, err error) {
	b.Format, b.Summary = batchFormat, state.summary
	b.BaseKeys, b.Bases, b.BaseRows = make([]string, 0, len(deltas)), make([]int64, 0, len(deltas)), make([]int64, 0, len(deltas))
	for i, delta := range deltas {
		for _, key := range delta.changedKeys {
			b.BaseKeys, b.Bases, b.BaseRows = append(b.BaseKeys, key.name), append(b.Bases, key.observed.value), append(b.BaseRows, int64(i+1))
		}
	}
	changes, err := json.Marshal(b)
	if err != nil {
		return result, err
	}
	batchID, timeout := rand.Text(), commitTimeout+time.Duration(len(changes)/commitBytesPerSecond)*time.Second
	executeBatch := func(rowLockTimeout time.Duration, isSkipping bool) ([]driver.Value, error) {
		ctx, cancel := context.WithTimeout(ctx, timeout+replyTimeout)
		defer cancel()
		return t.db.ExecuteTransaction(ctx, t.buildPreamble(timeout, rowLockTimeout), t.buildCommitStatement(state, batchID, string(changes), deltas, b.FirstSequence, isSkipping))
	}
	var row []driver.Value
	isSkipping := true
	switch {
	case len(deltas) == 1: // a row with a queue of writers is never unlocked, so SKIP LOCKED would always skip it
		row, err = executeBatch(lockTimeout, false)
		isSkipping = errors.Is(err, source.ErrRolledBack)
	case len(deltas) >= minOptimisticRows && !t.hasRowTrigger && time.Since(t.lockConflictAt) > lockConflictDuration:
		row, err = executeBatch(optimisticLockTimeout, false)
		if isSkipping = errors.Is(err, source.ErrRolledBack); isSkipping {
			t.lockConflictAt = time.Now()
		}
	}
	if isSkipping {
		row, err = executeBatch(lockTimeout, true)
	}
	if err != nil {
		return result, err
	}
	if row == nil {
		return result, errSuperseded
	}
	if result.skippedRows, err = parseOrdinals(row[0]); err == nil {
		result.absentRows, err = parseOrdinals(row[1])
	}
	if err == nil {
		state.applyBatch(state.sequence+1, batchID, &b, result.skippedRows)
	}
	return result, err
}

// buildPreamble serializes the writers of one log, so that the next statement's snapshot has the latest batch. A
// pending write must be durable before it is made. The planner would scan the whole table for each chunk.
func (t *table) buildPreamble(timeout, rowLockTimeout time.Duration) string {
	return fmt.Sprintf(`SET LOCAL statement_timeout = %d; SET LOCAL lock_timeout = 0; SET LOCAL row_security = %t;
SET LOCAL jit = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
SELECT pg_advisory_xact_lock(%d); SET LOCAL lock_timeout = %d;
`, timeout.Milliseconds(), t.job.RowSecurity, xxh3.HashString(buildLogName(t.job.Counter))>>1, rowLockTimeout.Milliseconds())
}

// commitStatement gives no row, and changes nothing, unless the latest batch and the table's generation are the expected ones.
const commitStatement = `WITH
preheat_writer AS (SELECT WHERE %[1]s %[2]s),
preheat_delta AS (SELECT d.* FROM preheat_writer, unnest(%[3]s) WITH ORDINALITY d(%[4]s, amount, ordinal)),
preheat_locked AS MATERIALIZED (SELECT d.*, t.%[7]s AS old_value FROM preheat_delta d JOIN %[5]s t ON %[6]s FOR NO KEY UPDATE OF t %[17]s),
preheat_updated AS (UPDATE %[5]s t SET %[7]s = coalesce(t.%[7]s, 0) + d.amount FROM %[14]s d WHERE %[6]s RETURNING d.ordinal, %[16]s AS is_applied),
preheat_skipped AS (SELECT * FROM preheat_delta WHERE (SELECT count(*) FROM preheat_updated WHERE is_applied) <> %[15]d
  AND ordinal NOT IN (SELECT ordinal FROM preheat_updated WHERE is_applied)),
preheat_replaced AS (DELETE FROM %[8]s USING preheat_writer WHERE counter = %[10]s AND sequence < %[9]d)
INSERT INTO %[8]s (counter, sequence, id, skipped_rows, changes)
SELECT %[10]s, %[11]d, %[12]s, ARRAY(SELECT ordinal FROM preheat_skipped), %[13]s FROM preheat_writer
RETURNING skipped_rows::text, ARRAY(SELECT ordinal FROM preheat_skipped d WHERE NOT EXISTS (SELECT FROM %[5]s t WHERE %[6]s))::text`

func (t *table) buildCommitStatement(state *logState, batchID, changes string, deltas []rowDelta, firstSequence int64, isSkipping bool) string {
	counters, amounts := make([]*counter, len(deltas)), make([]byte, 0, 4*len(deltas))
	for i, delta := range deltas {
		counters[i], amounts = delta.counter, append(strconv.AppendInt(amounts, delta.amount, 10), ',')
	}
	matchRows := t.matchByID
	if len(t.idColumns) == 0 {
		matchRows = t.matchByKey
	}
	match := matchRows(counters)
	arrays := append(match.arrays, "'{"+strings.TrimSuffix(string(amounts), ",")+"}'::int8[]")
	isCurrent := "(" + t.buildLatestIDQuery() + ") = " + pq.QuoteLiteral(state.batchID)
	generationCheck := ""
	if t.generation != 0 {
		generationCheck = fmt.Sprintf("AND %s = %d", t.buildGeneration(), t.generation)
	}
	// A trigger can refuse a change by keeping the old value, which would look like a restock made in SQL.
	updatedRows, isApplied := "preheat_locked", "(d.amount = 0 OR t."+t.valueColumn+" IS DISTINCT FROM d.old_value)"
	lockOption := ""
	if isSkipping {
		lockOption = "SKIP LOCKED"
	} else if !t.hasRowTrigger { // PostgreSQL does not run a SELECT that nothing refers to
		updatedRows, isApplied = "preheat_delta", "true"
	}
	return fmt.Sprintf(commitStatement, isCurrent, generationCheck, strings.Join(arrays, ", "), strings.Join(match.aliases, ", "),
		t.name, match.condition, t.valueColumn, t.batchTable, firstSequence, pq.QuoteLiteral(buildLogName(t.job.Counter)),
		state.sequence+1, pq.QuoteLiteral(batchID), pq.QuoteLiteral(changes), updatedRows, len(deltas), isApplied, lockOption)
}
