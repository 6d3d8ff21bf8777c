package source

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/source/pgconfig"
)

const (
	// lockMonitorDelay is the age at which a transaction is first checked. Shorter ones never need the monitor's connection.
	lockMonitorDelay = 250 * time.Millisecond
	lockPollInterval = 200 * time.Millisecond
	// lockMonitorRetryInterval follows a failed check, such as a refused connection.
	lockMonitorRetryInterval = time.Second
)

// ErrBlockedSession means that a read was cancelled to release a lock that another session had requested. It is transient.
var ErrBlockedSession = errors.New("the read was cancelled because it blocked another session's lock request")

// monitoredRead is a transaction that has lasted lockMonitorDelay.
type monitoredRead struct {
	backendPID int64
	cancel     context.CancelCauseFunc
	observer   *lockObserverState
}

// lockMonitor polls pg_locks for all reads of this process on one database, over one connection.
type lockMonitor struct {
	// The fields are guarded by lockMonitorsMu.
	reads map[*monitoredRead]bool
	// users are the open DBs that have needed the monitor. It stops when the last one is closed.
	users map[*DB]bool
	// target is the endpoint of the latest read, whose credentials are the most recent.
	target *endpoint

	wake chan struct{}
	stop func()
}

var (
	lockMonitorsMu sync.Mutex
	// lockMonitors is keyed by endpoint.getDatabaseID.
	lockMonitors = map[string]*lockMonitor{}
)

// monitorLocks calls cancel if the transaction of backendPID, which began at start, blocks another session before stop is called.
func (db *DB) monitorLocks(ctx context.Context, backendPID int64, start time.Time, cancel context.CancelCauseFunc) (stop func()) {
	if db.isLockMonitor {
		return func() {}
	}
	observer, _ := ctx.Value(lockObserverKey{}).(*lockObserverState)
	read, target := &monitoredRead{backendPID, cancel, observer}, db.connector.current.Load()
	registered := make(chan *lockMonitor, 1)
	timer := time.AfterFunc(lockMonitorDelay-time.Since(start), func() { registered <- registerRead(db, target, read) })
	return func() {
		if timer.Stop() {
			return
		}
		monitor := <-registered
		lockMonitorsMu.Lock()
		defer lockMonitorsMu.Unlock()
		delete(monitor.reads, read)
		observer.setWait(read, LockWait{})
	}
}

func registerRead(db *DB, target *endpoint, read *monitoredRead) *lockMonitor {
	lockMonitorsMu.Lock()
	defer lockMonitorsMu.Unlock()
	monitor := lockMonitors[target.getDatabaseID()]
	if monitor == nil {
		monitor = startLockMonitor()
		lockMonitors[target.getDatabaseID()] = monitor
	}
	monitor.reads[read], monitor.users[db], monitor.target = true, true, target
	retry.SendSignal(monitor.wake)
	return monitor
}

// releaseLockMonitors stops the monitors that only db has used.
func (db *DB) releaseLockMonitors() {
	var unused []*lockMonitor
	lockMonitorsMu.Lock()
	for databaseID, monitor := range lockMonitors {
		if delete(monitor.users, db); len(monitor.users) == 0 {
			delete(lockMonitors, databaseID)
			unused = append(unused, monitor)
		}
	}
	lockMonitorsMu.Unlock()
	for _, monitor := range unused {
		monitor.stop()
	}
}

func startLockMonitor() *lockMonitor {
	ctx, cancel := context.WithCancel(context.Background())
	m := &lockMonitor{reads: map[*monitoredRead]bool{}, users: map[*DB]bool{}, wake: make(chan struct{}, 1)}
	db := newDB(m.loadConfig)
	db.isLockMonitor = true
	var group sync.WaitGroup
	group.Go(func() {
		defer db.Close()
		m.pollLocks(ctx, db)
	})
	m.stop = func() {
		cancel()
		group.Wait()
	}
	return m
}

// loadConfig returns the settings of the monitored reads, limited to their host.
func (m *lockMonitor) loadConfig() (*pgconfig.Config, error) {
	lockMonitorsMu.Lock()
	defer lockMonitorsMu.Unlock()
	config := *m.target.config
	config.Hosts, config.TargetRole = []pgconfig.Host{m.target.host}, ""
	return &config, nil
}

func (m *lockMonitor) pollLocks(ctx context.Context, db *DB) {
	for ctx.Err() == nil {
		lockMonitorsMu.Lock()
		reads := slices.Collect(maps.Keys(m.reads))
		lockMonitorsMu.Unlock()
		if len(reads) == 0 {
			select {
			case <-m.wake:
			case <-ctx.Done():
			}
			continue
		}
		err := m.checkReads(ctx, db, reads)
		if retry.IsTransient(err) { // the server may have closed the idle connection
			err = m.checkReads(ctx, db, reads)
		}
		interval := lockPollInterval
		if err != nil && ctx.Err() == nil {
			interval = lockMonitorRetryInterval
			for _, read := range reads {
				read.observer.reportMonitorError(err)
			}
		}
		_ = retry.Sleep(ctx, interval) // the loop checks ctx
	}
}

// lockConflictsQuery returns a row for each backend in $1 that blocks a request, and for each that waits. It uses only what
// every role may see. pg_blocking_pids is expensive, and does not know a standby's recovery process, so it is not used for
// ACCESS SHARE locks, which conflict only with ACCESS EXCLUSIVE.
const lockConflictsQuery = `SELECT * FROM (
WITH locks AS MATERIALIZED (
  SELECT pid, granted, mode, locktype, relation, ROW(locktype, database, relation, virtualxid, classid, objid, objsubid)::text AS object
  FROM pg_catalog.pg_locks)
SELECT own.pid, true, coalesce(other.pid, 0), coalesce(own.relation::regclass::text, own.locktype)
FROM locks own JOIN locks other USING (object)
WHERE own.pid = ANY ($1::int[]) AND own.granted AND NOT other.granted AND other.pid <> own.pid
  AND CASE own.mode WHEN 'AccessShareLock' THEN other.mode = 'AccessExclusiveLock' ELSE own.pid = ANY (pg_blocking_pids(other.pid)) END
UNION ALL
SELECT pid, false, coalesce((pg_blocking_pids(pid))[1], 0), coalesce(relation::regclass::text, locktype)
FROM locks WHERE pid = ANY ($1::int[]) AND NOT granted) conflict(pid, is_blocking, other_pid, object)`

// checkReads cancels the reads that block another session, and reports those that wait.
func (m *lockMonitor) checkReads(ctx context.Context, db *DB, reads []*monitoredRead) error {
	pids := make([]string, len(reads))
	for i, read := range reads {
		pids[i] = strconv.FormatInt(read.backendPID, 10)
	}
	waits := map[*monitoredRead]LockWait{}
	query := Query{SQL: lockConflictsQuery, Args: []string{"{" + strings.Join(pids, ",") + "}"}}
	err := db.Read(ctx, query, func(row []driver.Value) error {
		pid, isBlocking, otherPID, object := row[0].(int64), row[1].(bool), row[2].(int64), row[3].(string)
		for _, read := range reads {
			if read.backendPID == pid && isBlocking {
				read.cancel(retry.MarkTransient(fmt.Errorf("postgres at %s: %w (pid %d, on %s)", db.getAddress(), ErrBlockedSession, otherPID, object)))
			} else if read.backendPID == pid {
				waits[read] = LockWait{otherPID, object}
			}
		}
		return nil
	})
	lockMonitorsMu.Lock()
	defer lockMonitorsMu.Unlock()
	for _, read := range reads {
		if m.reads[read] {
			read.observer.setWait(read, waits[read])
		}
	}
	return err
}
