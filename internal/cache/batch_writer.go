package cache

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
)

// BatchWriter sends one batch at a time to Redis, fenced by a term. It holds a connection only during a batch.
type BatchWriter struct {
	target   *Target
	commands commandBuffer
	// isReplyLost is true if a transaction was sent and no reply was received.
	isReplyLost bool
	// hasUnfencedBatch is true after a batch to a Cluster, where a successor may have run since the term was checked.
	hasUnfencedBatch bool
	// refusalCount counts the attempts that arrived after their deadline.
	refusalCount int
	// guardedKeys are the keys of the current batch, if it must not be sent while one of them is claimed.
	guardedKeys []any
	// skippedCount counts the entries that were not sent, because their keys were claimed.
	skippedCount int
}

// topologyWriter is what differs between serverWriter and clusterWriter. Its methods are called once per batch, not per key.
type topologyWriter interface {
	// addWrites encodes the entries that are not large.
	addWrites(commands *commandBuffer, entries []Entry)
	// sendOnce is one attempt of sendBatch. A deadlineMillis of 0 means no deadline.
	sendOnce(ctx context.Context, writer *BatchWriter, registryCommands RegistryCommands, deadlineMillis int64) (applied []bool, err error)
	deleteKeys(ctx context.Context, writer *BatchWriter, entries []Entry) error
	// withPipeline calls use with an unfenced pipeline.
	withPipeline(ctx context.Context, use func(context.Context, redis.Pipeliner) error) error
}

// sendBatch runs the batch writer's commands, and reports for each whether it took effect.
// A command's error leaves the others' results valid.
func (w *BatchWriter) sendBatch(ctx context.Context, registryCommands RegistryCommands) (applied []bool, err error) {
	defer w.commands.reset()
	if registryCommands == nil && len(w.commands.list) == 0 && len(w.guardedKeys) == 0 {
		return nil, nil
	}
	rejectionCount := 0
	err = w.target.Retry(ctx, func() error {
		select {
		case w.target.sendPermits <- struct{}{}:
			defer func() { <-w.target.sendPermits }()
		case <-ctx.Done():
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		send := func(deadlineMillis int64) (err error) {
			applied, err = w.target.topology.sendOnce(ctx, w, registryCommands, deadlineMillis)
			return err
		}
		if len(w.commands.list) == 0 {
			err = send(0)
		} else {
			err = w.target.sendWithDeadline(ctx, &w.refusalCount, send)
		}
		if sizeErr, isSizeError := errors.AsType[*redisconn.SizeLimitError](err); isSizeError {
			rejectionCount++
			sizeErr.IsConfirmed = sizeErr.IsConfirmed || rejectionCount == maxSizeRejections
		}
		return err
	})
	for i, isApplied := range applied {
		if isApplied {
			w.target.writtenCount.Add(int64(w.commands.list[i].keyCount))
		}
	}
	return applied, err
}

// maxSizeRejections is the number of connections closed while sending a large value after which its size counts as the
// cause.
const maxSizeRejections = 3

func isAppliedReply(reply any) bool { return reply != nil && reply != int64(0) }

// RegistryCommands update the job's key lists. They run no later than the writes of their batch.
type RegistryCommands [][]any

// WriteOptions control how entries are written.
type WriteOptions struct {
	RegistryCommands RegistryCommands
	// KeepExisting writes absent keys only.
	KeepExisting bool
	// DeleteIfFenced deletes the keys if the term ended during an unfenced write, so that they are missing rather than stale.
	// It has no effect under a DeadlinePolicy, where the successor waits for the write.
	DeleteIfFenced bool
}

// Write replaces each key atomically with its value and expiry, whatever type it had.
// It reorders the entries.
func (w *BatchWriter) Write(ctx context.Context, entries []Entry, options WriteOptions) error {
	// Roles are interleaved in a batch. Sorting by role makes keys with the same expiry consecutive.
	if slices.ContainsFunc(entries, func(entry Entry) bool { return entry.Role != Main }) {
		slices.SortStableFunc(entries, func(a, b Entry) int { return cmp.Compare(a.Role, b.Role) })
	}
	if err := w.logChangedKeys(ctx, entries, true); err != nil {
		return err
	}
	return w.sendUnclaimed(entries, func(entries []Entry) error { return w.writeEntries(ctx, entries, options) })
}

func (w *BatchWriter) writeEntries(ctx context.Context, entries []Entry, options WriteOptions) error {
	expected := anyContent
	if options.KeepExisting {
		expected = AbsentKey
		w.commands.addSingleKeyWrites(entries, true)
	} else {
		w.target.topology.addWrites(&w.commands, entries)
	}
	_, err := w.sendBatch(ctx, options.RegistryCommands)
	if options.DeleteIfFenced && w.hasUnfencedBatch && w.target.DeadlinePolicy == nil {
		err = cmp.Or(w.deleteKeysIfFenced(ctx, entries), err)
	}
	for i := 0; i < len(entries) && err == nil; i++ {
		if entries[i].Value.IsLarge() {
			_, err = w.target.writeLargeValue(ctx, &entries[i], expected)
		}
	}
	return err
}

// deleteKeysIfFenced deletes the keys of a batch that may have overwritten a successor's writes. A rerun would miss the keys
// whose rows have been deleted since.
func (w *BatchWriter) deleteKeysIfFenced(ctx context.Context, entries []Entry) error {
	w.hasUnfencedBatch, ctx = false, context.WithoutCancel(ctx)
	err := w.target.CheckFence(ctx)
	if !errors.Is(err, ErrFenced) {
		return err
	}
	return errors.Join(err, w.target.execPipeline(ctx, func(pipe redis.Pipeliner) {
		for _, key := range listKeys(entries) {
			pipe.Unlink(ctx, key)
		}
	}))
}

// RenewExpiry gives each entry's expiry to its key, if that exists and has a TTL.
func (w *BatchWriter) RenewExpiry(ctx context.Context, entries []Entry) error {
	for _, entry := range entries {
		w.commands.addArgs("pexpireat", entry.Key).addInt(entry.ExpireAt).addArgs("xx").endCommand(0)
	}
	_, err := w.sendBatch(ctx, nil)
	return err
}

// ApplyPatches applies patches[i] to entries[i], and returns the entries that changed meanwhile and must be passed to Write.
func (w *BatchWriter) ApplyPatches(ctx context.Context, entries []Entry, patches []*Patch, registryCommands RegistryCommands) (unpatched []Entry, err error) {
	if err := w.logChangedKeys(ctx, entries, false); err != nil {
		return nil, err
	}
	patchesByKey := make(map[string]*Patch, len(entries))
	for i := range entries {
		patchesByKey[string(entries[i].Key)] = patches[i]
	}
	err = w.sendUnclaimed(entries, func(entries []Entry) error {
		for i := range entries {
			w.commands.addPatch(&entries[i], patchesByKey[string(entries[i].Key)])
		}
		applied, err := w.sendBatch(ctx, registryCommands)
		for i, isApplied := range applied {
			if !isApplied {
				unpatched = append(unpatched, entries[i])
			}
		}
		return err
	})
	return unpatched, err
}

// DeleteKeys is a Handler that removes the entries' keys.
func DeleteKeys(ctx context.Context, writer *BatchWriter, entries []Entry) error {
	if err := writer.logChangedKeys(ctx, entries, false); err != nil {
		return err
	}
	return writer.target.topology.deleteKeys(ctx, writer, entries)
}

func listKeys(entries []Entry) []string {
	keys := make([]string, len(entries))
	for i, entry := range entries {
		keys[i] = string(entry.Key)
	}
	return keys
}

// DeleteEntries removes the keys of one batch.
func (t *Target) DeleteEntries(ctx context.Context, entries []Entry) error {
	return DeleteKeys(ctx, &BatchWriter{target: t}, entries)
}
