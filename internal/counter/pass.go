package counter

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

// writer writes one job back, until an error of PostgreSQL.
type writer struct {
	*table
	client    *redisconn.Client
	state     *logState
	keys      *keyspace
	rows      *rowCache
	passCount int
	// hasCheckedOrphans is false after a takeover and after a rollback of Redis, either of which may leave orphans.
	hasCheckedOrphans bool
	// rejections holds, by counter name, the rows whose last UPDATE failed.
	rejections map[string]rejection
	// deltaBuffer is reused, since each garbage collection marks all counters.
	deltaBuffer []rowDelta
	// snapshot is not nil while its parts are being committed.
	snapshot *snapshot
	// permitDuration is how long after a pass a master that lacks a replica may sell.
	permitDuration time.Duration
	// replicaMissingSince has, by master_replid, when a pass first found fewer replicas than expected.
	replicaMissingSince map[string]time.Time
}

type rejection struct {
	reason      string
	attemptedAt time.Time
}

func newWriter(t *table, client *redisconn.Client, state *logState) *writer {
	keys := newKeyspace(client, t.job)
	return &writer{
		table: t, client: client, state: state, keys: keys, rows: newRowCache(t, keys, state), rejections: map[string]rejection{},
		permitDuration: minPermitDuration + t.job.Counter.Interval,
	}
}

// openWriter is step 1 of the protocol.
func openWriter(ctx context.Context, settings jobs.Postgres, client *redisconn.Client, job *jobs.Job, isReseed bool) (*writer, error) {
	t, err := openTable(ctx, settings, job)
	if err != nil {
		return nil, err
	}
	state, err := t.readLog(ctx)
	w := newWriter(t, client, state)
	if err == nil {
		err = w.takeOverLog(ctx, isReseed)
	}
	if err != nil {
		t.db.Close()
		return nil, err
	}
	return w, nil
}

// takeOverLog refuses a log that has moved from this Redis deployment to another one, unless isReseed. Otherwise
// the two would take it over in turn, and discard each other's changes.
func (w *writer) takeOverLog(ctx context.Context, isReseed bool) error {
	status, _ := readStatus(ctx, w.client, w.job) // the pass reports an error of Redis, and serves the other shards
	isShared := func(serverID string) bool { return slices.Contains(w.state.ServerIDs, serverID) }
	if !isReseed && len(status.ServerIDs) > 0 && !slices.ContainsFunc(status.ServerIDs, isShared) && w.state.SyncedAt.After(status.SyncedAt) {
		info, err := w.client.ReadShardInfo(ctx, "server")
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(info.ListServerIDs(), isShared) && !info.IsServerReplaced(status.ServerIDs) {
			return fmt.Errorf("%w: another Redis deployment has taken over the counters of %s with this key; stop the job there, then run `preheat run %s --reseed` here",
				runner.ErrRefused, w.name, w.job.Name)
		}
	}
	_, err := w.commitBatch(ctx, w.state, batch{}, nil)
	return err
}

// passResult is what one pass did.
type passResult struct {
	jobs.Result
	// blockedRows has, by counter name, why a row could not be synchronized.
	blockedRows map[string]string
	// hasLoss is true if the pass has updated summary.LastLoss.
	hasLoss bool
	// changeReports describe the changes that were discarded, or whose key and row no longer belong together. They contain row data.
	changeReports []string
	// refusal is why the pass has seeded no new row. It has served the keys that exist.
	refusal error
	// redisErr is the first error of a slot. The pass has served the other slots.
	redisErr error
}

type pass struct {
	*writer
	passResult
	// isReseed is true for `run --reseed`, and mayReseed also for after_loss: resume.
	isReseed, mayReseed bool
	selector            selector
	// deltasWithoutRow are the deltas of the current chunk that discardDeltas must handle.
	deltasWithoutRow []rowDelta
	// skippedCounters are those whose row a batch has skipped.
	skippedCounters []*counter
}

// runPass is steps 2 to 8 of the protocol. After an error, the writer must be closed.
func (w *writer) runPass(ctx context.Context, isReseed bool) (passResult, error) {
	p := &pass{
		writer: w, passResult: passResult{blockedRows: map[string]string{}},
		isReseed: isReseed, mayReseed: isReseed || w.job.Counter.AfterLoss == jobs.ResumeAfterLoss,
	}
	err := p.synchronizeCounters(ctx)
	w.passCount, p.redisErr = w.passCount+1, p.keys.firstErr
	return p.passResult, err
}

func newKeyspace(client *redisconn.Client, job *jobs.Job) *keyspace {
	return &keyspace{client: client, logID: buildLogID(job.Counter), slots: map[int]*slot{}}
}

func (p *pass) synchronizeCounters(ctx context.Context) error {
	started, firstSequence := time.Now().UTC(), p.state.sequence
	err := p.rows.updateCounters(ctx)
	if err != nil {
		return err
	}
	if p.refusal = p.newDifferenceError(p.rows.differingRowCount); !p.isPruning() {
		ensureDefinition(ctx, p.client, p.job)
	}
	retiredCounters := p.rows.listRetiredCounters()
	p.keys.readMarkers(ctx)
	info, infoErr := p.client.ReadShardInfo(ctx, infoSection)
	masters := newMasterSet(info)
	if p.keys.replicationIDs = strings.Join(masters.ReplicationIDs, " "); infoErr != nil {
		p.keys.replicationIDs += " unknown" // an empty list would accept any server
	}
	if err := p.checkLatestBatch(ctx, p.state); err != nil {
		return err
	}
	keys := append(slices.Clip(p.rows.keys), listKeys(retiredCounters)...)
	isServerReplaced := infoErr == nil && p.state.isAnyReplaced(info)
	p.checkFormerMaster(isServerReplaced)
	if err := p.recordRollbacks(ctx, keys, isServerReplaced, infoErr); err != nil {
		return err
	}
	if err := p.inheritStop(ctx); err != nil {
		return err
	}
	if !p.hasCheckedOrphans || isServerReplaced {
		if err := p.deleteOrphans(ctx); err != nil {
			return err
		}
	}
	if err := p.writeCounters(ctx, retiredCounters); err != nil {
		return err
	}
	if p.keys.firstErr = cmp.Or(p.keys.firstErr, infoErr); p.keys.firstErr != nil {
		return nil //nolint:nilerr // the caller reports firstErr
	}
	if isServerReplaced {
		p.recordLoss(0) // Redis may have lost changes that no pass had read
	}
	masters.ReplicaCounts = p.countExpectedReplicas(info, time.Now())
	if err := p.recordSummary(ctx, started, masters, p.state.sequence != firstSequence); err != nil {
		return err
	}
	p.keys.firstErr = p.publishPermits(ctx, info)
	return nil
}

// recordSummary ends a pass that has reached all slots. A successor starts a loss period at the committed SyncedAt, so
// that must follow the last change that was written back, and the last loss.
func (p *pass) recordSummary(ctx context.Context, started time.Time, masters masterSet, hasBatches bool) (err error) {
	before, loss := p.state.summary, &p.state.LastLoss
	if p.state.masterSet = masters; p.refusal == nil && (len(p.blockedRows) == 0 || before.SyncedAt.IsZero()) {
		p.state.SyncedAt = started
	}
	if p.isReseed && !loss.To.IsZero() && len(p.state.lostKeys) == 0 {
		loss.IsReseeded = true
	}
	isSyncNew := p.state.SyncedAt.After(before.SyncedAt) && (hasBatches || before.SyncedAt.IsZero() || loss.To.After(before.SyncedAt))
	if p.snapshot != nil || p.state.isSnapshotDue() {
		err = p.commitSnapshotPart(ctx)
	} else if isSyncNew || *loss != before.LastLoss || !before.isEqual(masters) {
		_, err = p.commitBatch(ctx, p.state, batch{}, nil)
	}
	return err
}

// recordLoss extends the last period if keys still wait for a reseed, or if it reaches into the time since the last
// complete pass. Otherwise it starts one.
func (p *pass) recordLoss(keyCount int64) {
	loss, now := &p.state.LastLoss, time.Now().UTC()
	isContinued := p.hasLoss || len(p.state.lostKeys) > 0 || !loss.IsReseeded && loss.To.After(p.state.SyncedAt)
	if !isContinued {
		*loss = lossPeriod{From: cmp.Or(p.state.SyncedAt, now)}
	}
	loss.KeyCount, p.hasLoss = loss.KeyCount+keyCount, true
	p.state.extendLossPeriod(now)
}

// recordRollbacks is step 3 of the protocol. It commits before step 5 replaces the markers, which are the evidence.
func (p *pass) recordRollbacks(ctx context.Context, keys []*counterKey, isServerReplaced bool, infoErr error) error {
	isRolledBack := map[*slot]bool{}
	if isServerReplaced && p.job.Counter.AfterLoss == jobs.StopAfterLoss { // no marker shows the loss of a sale that no pass had read
		isRolledBack = p.keys.findSlotsOnNewServers(ctx, p.state.masterSet)
	}
	for _, s := range p.keys.slots {
		token := p.state.tokens[s.index]
		s.isWriteExcluded = s.marker != "" && s.marker.getNewToken() == token
		if s.marker == "" && infoErr != nil {
			s.err = infoErr
		}
		// On the same server a marker can only be missing if it was deleted, which says nothing about the other keys.
		if s.err == nil && s.marker.isBefore(token) && (s.marker != "" || isServerReplaced) {
			isRolledBack[s] = true
		}
	}
	if len(isRolledBack) == 0 {
		return nil
	}
	p.hasCheckedOrphans = false
	lostStates := map[string]keyState{}
	for _, key := range keys {
		if isRolledBack[key.slot] && (key.state.Version != 0 || key.state.Pending != nil) {
			key.state = keyState{rowReference: key.state.rowReference, Base: key.state.Base, Loss: keyRolledBack}
			lostStates[key.name] = key.state
		}
	}
	if len(lostStates) == 0 {
		return nil
	}
	p.recordLoss(int64(len(lostStates)))
	p.state.LastLoss.IsServerReplaced = p.state.LastLoss.IsServerReplaced || isServerReplaced
	_, err := p.commitBatch(ctx, p.state, batch{Keys: lostStates}, nil)
	return err
}
