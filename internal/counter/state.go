package counter

import (
	"maps"
	"time"

	"github.com/preheat/preheat/internal/format"
)

// batchFormat is the version of the JSON in the batch table.
const batchFormat = 1

// lossKind is why a key's value cannot be used. The zero value means that it can.
type lossKind string

const (
	// keyReplaced is a key that is missing, or that preheat did not write.
	keyReplaced lossKind = "replaced"
	// keyRolledBack is a key that may hold an earlier value.
	keyRolledBack lossKind = "rolled_back"
)

// rowReference finds a counter's row.
type rowReference struct {
	// Row holds the text of the key's columns.
	Row []string `json:"row,omitempty"`
	// RowID identifies the row after a change of those. It is empty if the table has no column that does.
	RowID string `json:"row_id,omitempty"`
	// Generation is the table's when RowID was read.
	Generation int64 `json:"generation,omitempty"`
	// IsRenamed is true once a pass has found that the row with RowID has got another key, and was not reloaded.
	IsRenamed bool `json:"renamed,omitempty"`
}

// keyState is what PostgreSQL records about one Redis key.
type keyState struct {
	rowReference
	Base int64 `json:"base,omitempty"`
	// Version is zero if the key is not seeded, or is lost.
	Version format.CounterVersion `json:"version,omitempty"`
	Loss    lossKind              `json:"loss,omitempty"`
	// Pending is a write that may or may not have been made.
	Pending *pendingWrite `json:"pending,omitempty"`
}

// pendingWrite adds Amount to a key's base and sets its Version. The zero value deletes the key.
type pendingWrite struct {
	Amount  int64                 `json:"amount,omitempty"`
	Version format.CounterVersion `json:"version,omitempty"`
}

// completeWrite returns the state after the pending write was made.
func (k keyState) completeWrite() keyState {
	if k.Pending.Version == 0 {
		return keyState{}
	}
	return keyState{rowReference: k.rowReference, Base: k.Base + k.Pending.Amount, Version: k.Pending.Version}
}

// lossPeriod is a time range whose changes may be missing from the column.
type lossPeriod struct {
	From time.Time `json:"from"`
	To   time.Time `json:"to"`
	// KeyCount counts the keys that are treated as lost, and DiscardedCount
	// the counters whose changes had no row. If both are 0, Redis was replaced.
	KeyCount       int64 `json:"keys"`
	DiscardedCount int64 `json:"discarded,omitempty"`
	// IsServerReplaced is true if keys were counted as lost after a restart or a failover.
	IsServerReplaced bool `json:"server_replaced,omitempty"`
	// IsReseeded is true once `run --reseed` has followed, and so the table has been corrected for the period.
	IsReseeded bool `json:"reseeded,omitempty"`
}

// summary is the part of the state that every batch repeats.
type summary struct {
	// SyncedAt is the start of the last pass that wrote back all changes; zero before the first one.
	SyncedAt time.Time `json:"synced_at,omitzero"`
	masterSet
	LastLoss lossPeriod `json:"last_loss,omitzero"`
	// FormerMasterDeadline is when the selling permit of the last master that was replaced has expired.
	FormerMasterDeadline time.Time `json:"former_master_deadline,omitzero"`
}

// extendLossPeriod ends LastLoss at now, or later if a former master may still accept changes.
func (s *summary) extendLossPeriod(now time.Time) {
	if s.LastLoss.To = now; s.FormerMasterDeadline.After(now) {
		s.LastLoss.To = s.FormerMasterDeadline
	}
}

// batch is one entry of the log.
type batch struct {
	Format  int     `json:"format"`
	Summary summary `json:"summary"`
	// FirstSequence is not zero in the last part of a snapshot. Its transaction deletes the batches before that one.
	FirstSequence int64          `json:"first_sequence,omitempty"`
	Tokens        map[int]string `json:"tokens,omitempty"`
	// Keys replaces states. One without a Row is removed.
	Keys map[string]keyState `json:"keys,omitempty"`
	// BaseKeys[i] gets the base Bases[i], unless the transaction skipped the row with the ordinal BaseRows[i].
	BaseKeys []string `json:"base_keys,omitempty"`
	Bases    []int64  `json:"bases,omitempty"`
	BaseRows []int64  `json:"base_rows,omitempty"`
}

// logState is the result of replaying the log.
type logState struct {
	summary
	// sequence and batchID identify the latest batch.
	sequence int64
	batchID  string
	tokens   map[int]string
	keys     map[string]*keyState
	// lostKeys is the set of keys that have a Loss, which each pass reports.
	lostKeys map[string]bool
	// batchCount and entryCount are the size of the log since its snapshot.
	batchCount, entryCount int
}

func newLogState() *logState {
	return &logState{tokens: map[int]string{}, keys: map[string]*keyState{}, lostKeys: map[string]bool{}}
}

// applyBatch updates existing keyStates in place, so pointers to them stay current.
func (s *logState) applyBatch(sequence int64, batchID string, b *batch, skippedRows map[int64]bool) {
	s.sequence, s.batchID, s.summary = sequence, batchID, b.Summary
	maps.Copy(s.tokens, b.Tokens)
	for key, next := range b.Keys {
		if s.keys[key] == nil {
			s.keys[key] = &keyState{}
		}
		if *s.keys[key] = next; next.Row == nil {
			delete(s.keys, key)
		}
		if delete(s.lostKeys, key); next.Loss != "" {
			s.lostKeys[key] = true
		}
	}
	for i, key := range b.BaseKeys {
		if state := s.keys[key]; state != nil && !skippedRows[b.BaseRows[i]] {
			state.Base = b.Bases[i]
		}
	}
	if s.batchCount, s.entryCount = s.batchCount+1, s.entryCount+len(b.Keys)+len(b.BaseKeys)+len(b.Tokens); b.FirstSequence != 0 {
		s.batchCount, s.entryCount = 0, 0
	}
}
