package follow

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/follow/mapping"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/lock"
)

const (
	// schemaPollInterval bounds how long DDL that the stream does not report goes unnoticed.
	schemaPollInterval = time.Second
	// visibilityTimeout bounds the wait for a commit that a synchronous standby has not confirmed.
	visibilityTimeout = time.Minute
	// minBatchInterval gathers the commits of a busy table. A batch's round trips cost more than its keys, and
	// batches without a pause would compete with PostgreSQL for the CPU.
	minBatchInterval = 2 * time.Millisecond
	// writeChunkSize is the most keys in one query.
	writeChunkSize = 1000
)

// session follows a job with one mapping and no gap in the stream.
type session struct {
	*follower
	lease  *lock.Lease
	status *statusTracker

	mapping      *mapping.Mapping
	schemaDigest string
	writer       *keyWriter
	queue        *changeQueue
	// stream is nil until the session has subscribed.
	stream *sharedStream
}

func (s *session) openSession(ctx context.Context) (err error) {
	if s.writer, err = openKeyWriter(ctx, s.follower, s.lease); err != nil {
		return err
	}
	if err := s.streams.getPool(s.database).withDB(ctx, func(db *source.DB) error { return s.readMapping(ctx, db) }); err != nil {
		return err
	}
	s.writer.deletesOnlyFills = len(s.mapping.FillPaths) > 0
	s.queue = newChangeQueue(slices.Concat(s.mapping.Paths, s.mapping.FillPaths), &s.status.changeCount)
	s.queue.setRowCount(s.writer.env.LastRowCount)
	s.stream, err = s.streams.subscribeQueue(ctx, s.database, s.queue)
	return err
}

// readMapping analyzes the job twice: the first mapping says what the digest covers, and only the second follows the digest.
func (s *session) readMapping(ctx context.Context, db *source.DB) (err error) {
	job, publication := s.writer.env.Job, s.database.GetPublication()
	if s.mapping, err = AnalyzeJob(ctx, db, job, publication); err != nil {
		return err
	}
	if err := checkPublication(ctx, db, s.mapping, publication); err != nil {
		return err
	}
	if s.schemaDigest, err = s.readSchemaDigest(ctx, db); err != nil {
		return err
	}
	if s.mapping, err = AnalyzeJob(ctx, db, job, publication); err != nil {
		return err
	}
	return checkPublication(ctx, db, s.mapping, publication)
}

func (s *session) readSchemaDigest(ctx context.Context, db *source.DB) (string, error) {
	return db.ReadSchemaDigest(ctx, slices.Collect(maps.Keys(s.mapping.Relations)), s.mapping.FunctionNames, s.database.GetPublication())
}

func (s *session) closeSession() {
	if s.stream != nil {
		s.streams.unsubscribeQueue(s.stream, s.queue)
	}
	if s.writer != nil {
		s.writer.closeLoader()
	}
}

// followChanges applies the changes until ctx ends or something fails. It starts with a reload, for the changes that preceded the session.
func (s *session) followChanges(ctx context.Context, reason reloadReason) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.stream.ctx, func() { cancel(context.Cause(s.stream.ctx)) })()
	defer startGoroutine(ctx, func(ctx context.Context) { cancel(s.watchSchema(ctx)) })()
	defer func() { err = cmp.Or(context.Cause(ctx), err) }()

	s.queue.addReload(reason)
	if err := s.applyBatch(ctx, s.queue.takeBatch()); err != nil {
		return err
	}
	s.status.setSession(s)
	s.log.Info("following changes", "tables", len(s.mapping.Paths))
	return s.applyChanges(ctx)
}

func (s *session) applyChanges(ctx context.Context) (err error) {
	rechecks := recheckQueue{onOverflow: s.status.reloader.scheduleRechecks}
	var lastBatchAt time.Time
	recheckTimer, envTimer := time.NewTimer(time.Hour), time.NewTimer(envPollInterval)
	defer recheckTimer.Stop()
	defer envTimer.Stop()
	for err == nil {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-s.queue.signal:
			time.Sleep(time.Until(lastBatchAt.Add(minBatchInterval)))
			lastBatchAt = time.Now()
			batch := s.queue.takeBatch()
			if err = s.applyBatch(ctx, batch); s.job.Shape() != nil {
				rechecks.addKeys(batch.keys, time.Now())
			}
		case <-recheckTimer.C:
			err = s.writer.writeKeys(ctx, rechecks.takeDueKeys(time.Now()), false)
		case <-envTimer.C:
			if err = s.writer.updateEnv(ctx); err == nil {
				s.queue.setRowCount(s.writer.env.LastRowCount)
				s.status.reloader.requestScan(s.writer.env.ValuesChangedAt)
			}
			envTimer.Reset(s.writer.computeEnvPollDelay())
			if s.mapping.ReadsClock && s.getJob().Triggers.Schedule == nil {
				s.status.reloader.scheduleClockReload()
			}
			if s.writer.needsCompaction() {
				s.status.reloader.requestReload(reasonCompaction, time.Time{})
			}
		}
		if dueAt := rechecks.getNextDueTime(); !dueAt.IsZero() {
			recheckTimer.Reset(time.Until(dueAt))
		}
	}
	return err
}

// applyBatch updates the batch's keys, after it has added those that its lookups find.
func (s *session) applyBatch(ctx context.Context, batch *changeBatch) error {
	defer s.queue.finishBatch()
	if batch.isEmpty() {
		return nil
	}
	if err := s.waitUntilVisible(ctx, batch.transactionIDs); err != nil {
		return err
	}
	if err := s.lookUpKeys(ctx, batch); err != nil {
		return err
	}
	if batch.reloadReason != "" {
		if err := s.logChanges(ctx, cache.AnyKey); err != nil {
			return err
		}
		s.status.reloader.requestReload(batch.reloadReason, batch.receivedAt)
	}
	for keys := range slices.Chunk(slices.Collect(maps.Keys(batch.keys)), writeChunkSize) {
		if err := s.writer.writeKeys(ctx, keys, true); err != nil {
			return err
		}
		s.status.keyCount.Add(int64(len(keys)))
	}
	return nil
}

// waitUntilVisible exists because a commit is streamed before a query can see it.
func (s *session) waitUntilVisible(ctx context.Context, transactionIDs []uint32) error {
	for delay, startedAt := time.Duration(0), time.Now(); len(transactionIDs) > 0; delay = min(2*delay+200*time.Microsecond, 50*time.Millisecond) {
		if time.Since(startedAt) > visibilityTimeout {
			return fmt.Errorf("transaction %d is not visible %s after its commit; check the synchronous standbys", transactionIDs[0], visibilityTimeout)
		}
		time.Sleep(delay)
		err := s.stream.pool.withDB(ctx, func(db *source.DB) error {
			snapshot, err := db.ReadSnapshot(ctx)
			if err == nil {
				transactionIDs = slices.DeleteFunc(transactionIDs, snapshot.IsVisible)
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// lookUpKeys adds to batch.keys, or replaces them with a reload if they are too many.
func (s *session) lookUpKeys(ctx context.Context, batch *changeBatch) error {
	for path, changedRows := range batch.changedRows {
		var tuples [][]string
		err := s.stream.pool.withDB(ctx, func(db *source.DB) (err error) {
			tuples, err = db.ReadAffectedKeys(ctx, s.job, *path.Lookup, changedRows.listValues(), batch.maxKeyCount+1)
			return err
		})
		if err != nil {
			return fmt.Errorf("look up the keys for a change of %s: %w", path.Table.QualifiedName, err)
		}
		for _, values := range tuples {
			batch.keys[joinTuple(values)] = struct{}{}
		}
		if len(batch.keys) > batch.maxKeyCount {
			batch.replaceWithReload(reasonBulk)
			return nil
		}
	}
	return nil
}

// watchSchema returns when the mapping may be outdated, or that cannot be checked.
func (s *session) watchSchema(ctx context.Context) error {
	for {
		if err := retry.WaitForTick(ctx, schemaPollInterval); err != nil {
			return err
		}
		var digest string
		err := s.stream.pool.withDB(ctx, func(db *source.DB) (err error) {
			digest, err = s.readSchemaDigest(ctx, db)
			return err
		})
		if err != nil {
			return err
		}
		if digest != s.schemaDigest {
			return errSchemaChanged
		}
	}
}
