package counter

import (
	"context"
	"maps"
	"slices"
)

const (
	// A snapshot replaces the log at these sizes, which bound the batch table and the duration of a takeover.
	maxLogBatches, maxLogEntriesPerKey, minLogEntries = 300, 4, 1000
	// A large snapshot is spread over snapshotPartCount passes, since it would delay the next write-back.
	snapshotPartCount, minSnapshotPartKeys = 4, 10_000
)

// snapshot repeats the state of each key in the log, after which the earlier batches are not needed. Other batches
// may commit between its parts: a replay ignores a base whose key has no state yet, and a later part includes it.
type snapshot struct {
	firstSequence int64
	remainingKeys []string
}

func (s *logState) isSnapshotDue() bool {
	// A large job needs more batches to justify the cost of a snapshot.
	return s.batchCount > maxLogBatches+len(s.keys)/50 || s.entryCount > minLogEntries+maxLogEntriesPerKey*len(s.keys)
}

// commitSnapshotPart commits the whole snapshot in a writer's first pass, which may be its only one.
func (w *writer) commitSnapshotPart(ctx context.Context) error {
	if w.snapshot == nil {
		w.snapshot = &snapshot{w.state.sequence + 1, slices.Collect(maps.Keys(w.state.keys))}
	}
	keyCount := len(w.snapshot.remainingKeys)
	if w.passCount > 0 {
		keyCount = min(keyCount, max(minSnapshotPartKeys, len(w.state.keys)/snapshotPartCount+1))
	}
	part := batch{Keys: make(map[string]keyState, keyCount)}
	for _, name := range w.snapshot.remainingKeys[:keyCount] {
		if state := w.state.keys[name]; state != nil {
			part.Keys[name] = *state
		}
	}
	if w.snapshot.remainingKeys = w.snapshot.remainingKeys[keyCount:]; len(w.snapshot.remainingKeys) == 0 {
		part.FirstSequence, part.Tokens, w.snapshot = w.snapshot.firstSequence, w.state.tokens, nil
	}
	_, err := w.commitBatch(ctx, w.state, part, nil)
	return err
}
