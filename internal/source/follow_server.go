package source

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// ReplicationSetup is what a database has of the prerequisites of logical replication, apart from its tables.
type ReplicationSetup struct {
	WALLevel string
	// Role is SQL for the role that logged in, and CanReplicate is true if it may stream.
	Role           string
	CanReplicate   bool
	HasFreeSlot    bool
	HasPublication bool
	// IsPublicationComplete is true if the publication has every kind of change, under the names of leaf partitions.
	IsPublicationComplete bool
}

const replicationSetupQuery = `SELECT current_setting('wal_level'), quote_ident(session_user),
  rolsuper OR rolreplication OR EXISTS (SELECT FROM pg_catalog.pg_roles g WHERE g.rolname = 'rds_replication' AND pg_has_role(r.oid, g.oid, 'MEMBER')),
  (SELECT count(*) FROM pg_catalog.pg_replication_slots WHERE NOT (temporary AND starts_with(slot_name, 'preheat_')))
    < current_setting('max_replication_slots')::int,
  pubname IS NOT NULL, (pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot) IS true
FROM pg_catalog.pg_roles r LEFT JOIN pg_catalog.pg_publication ON pubname = $1 WHERE rolname = session_user`

// ReadReplicationSetup reads the server's settings, the role and the publication.
func (db *DB) ReadReplicationSetup(ctx context.Context, publication string) (setup ReplicationSetup, err error) {
	err = db.Read(ctx, Query{SQL: replicationSetupQuery, Args: []string{publication}}, func(row []driver.Value) error {
		setup = ReplicationSetup{row[0].(string), row[1].(string), row[2].(bool), row[3].(bool), row[4].(bool), row[5].(bool)}
		return nil
	})
	return setup, err
}

// SlotStatus is a replication slot as the server that answers queries sees it.
type SlotStatus struct {
	// IsActive is false if this database has no such slot, as after a failover.
	IsActive bool
	// FlushPosition is the end of the server's WAL.
	FlushPosition           uint64
	SynchronousStandbyNames string
}

const slotStatusQuery = `SELECT (pg_current_wal_flush_lsn() - '0/0')::int8, current_setting('synchronous_standby_names')
FROM pg_catalog.pg_replication_slots WHERE slot_name = $1 AND database = current_database() AND active`

// ReadSlotStatus returns the status of a logical slot.
func (db *DB) ReadSlotStatus(ctx context.Context, slotName string) (status SlotStatus, err error) {
	err = db.Read(ctx, Query{SQL: slotStatusQuery, Args: []string{slotName}}, func(row []driver.Value) error {
		status = SlotStatus{true, uint64(row[0].(int64)), row[1].(string)}
		return nil
	})
	return status, err
}

// Snapshot says which transactions a query on the primary can see, by the low 32 bits of their IDs.
type Snapshot struct {
	nextID     uint32
	runningIDs []uint32
}

// ReadSnapshot returns a new snapshot.
func (db *DB) ReadSnapshot(ctx context.Context) (Snapshot, error) {
	var text string
	// It precedes each batch of a follower and reads no table, so it saves the round trips of a transaction.
	err := db.withConn(ctx, func(ctx context.Context, conn *sql.Conn) error {
		return conn.QueryRowContext(ctx, "SELECT pg_catalog.txid_current_snapshot()::text").Scan(&text)
	})
	if err != nil {
		return Snapshot{}, err
	}
	return ParseSnapshot(text)
}

// ParseSnapshot reads "xmin:xmax:xip,...".
func ParseSnapshot(text string) (Snapshot, error) {
	var transactionIDs []uint32
	for field := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ':' || r == ',' }) {
		id, err := strconv.ParseUint(field, 10, 64)
		if err != nil {
			return Snapshot{}, fmt.Errorf("parse snapshot %q: %w", text, err)
		}
		transactionIDs = append(transactionIDs, uint32(id))
	}
	if len(transactionIDs) < 2 {
		return Snapshot{}, fmt.Errorf("parse snapshot %q: xmax is missing", text)
	}
	return Snapshot{transactionIDs[1], transactionIDs[2:]}, nil
}

// IsVisible reports whether the snapshot includes a committed transaction. IDs wrap around, so they are compared modulo 2^32.
func (s Snapshot) IsVisible(transactionID uint32) bool {
	return int32(transactionID-s.nextID) < 0 && !slices.Contains(s.runningIDs, transactionID)
}
