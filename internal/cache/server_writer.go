package cache

import (
	"cmp"
	"context"
	"errors"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/jobs"
	"github.com/preheat/preheat/lock"
)

// serverWriter sends a batch as a transaction, on a connection that has watched the term's key and then seen the term in it.
// A successor's term aborts the batch, however long it was delayed. EXEC clears the watch, so each batch sets the next one's
// in the same round trip:
//
//	MULTI, writes, EXEC, WATCH term, GET term
type serverWriter struct {
	*Target
	watch     redisconn.WatchedKey
	hasMSETEX bool
}

func (w *serverWriter) addWrites(commands *commandBuffer, entries []Entry) {
	if w.needsDeadlines() {
		commands.addSingleKeyWrites(entries, false) // addDeadline takes one key
		return
	}
	// The batch's first command deletes the old values of all collections.
	commands.addArgs("unlink")
	for i := range entries {
		if value := entries[i].Value; value.Type != jobs.String && !value.IsLarge() {
			commands.addBytes(entries[i].Key)
		}
	}
	if len(commands.args) == 1 {
		commands.reset()
	} else {
		commands.endCommand(0)
	}
	for start, end := 0, 1; start < len(entries); start, end = end, end+1 {
		entry := &entries[start]
		// Consecutive strings that share an expiry share a command.
		canShare := entry.Value.Type == jobs.String && (entry.ExpireAt == 0 || w.hasMSETEX)
		for canShare && end < len(entries) && entries[end].ExpireAt == entry.ExpireAt && entries[end].Value.Type == jobs.String {
			end++
		}
		switch {
		case end-start > 1:
			commands.addMultiSet(entries[start:end])
		case entry.Value.Type == jobs.String:
			commands.addSet(entry, false)
		case !entry.Value.IsLarge():
			commands.addReplaceCommands(entry)
		}
	}
}

func (w *serverWriter) sendOnce(ctx context.Context, writer *BatchWriter, registryCommands RegistryCommands, deadlineMillis int64) (applied []bool, err error) {
	if writer.isReplyLost {
		if err := w.AbortDelayedBatches(context.WithoutCancel(ctx)); err != nil {
			return nil, err
		}
		writer.isReplyLost = false
	}
	var claimedErr claimedKeysError
	err = w.WithConnection(ctx, w.watch, func(ctx context.Context, conn *redisconn.DedicatedConnection) error {
		// Once sent, a batch is waited for, so that its outcome is known.
		ctx = context.WithoutCancel(ctx)
		// AbortDelayedBatches also invalidates the watch of an idle connection. The aborted attempt has renewed it.
		if applied, err = w.sendTransaction(ctx, writer, conn, registryCommands, deadlineMillis, false); errors.Is(err, redisconn.ErrTransactionAborted) {
			applied, err = w.sendTransaction(ctx, writer, conn, registryCommands, deadlineMillis, true)
		}
		if errors.As(err, &claimedErr) {
			return nil // the connection stays usable
		}
		return err
	})
	if claimedErr != nil {
		return nil, claimedErr
	}
	return applied, err
}

func (w *serverWriter) sendTransaction(ctx context.Context, writer *BatchWriter, conn *redisconn.DedicatedConnection,
	registryCommands RegistryCommands, deadlineMillis int64, isRetry bool,
) ([]bool, error) {
	if err := w.ensureWatch(ctx, conn); err != nil {
		return nil, err
	}
	if err := w.watchClaims(ctx, writer, conn, isRetry); err != nil {
		return nil, err
	}
	pipe := conn.Pipeline()
	pipe.Do(ctx, "multi")
	for _, command := range registryCommands {
		pipe.Do(ctx, command...)
	}
	for _, command := range writer.commands.list {
		pipe.Do(ctx, addDeadline(command.args, deadlineMillis)...)
	}
	exec := pipe.Do(ctx, "exec")
	err := w.execAndWatch(ctx, conn, pipe)
	replies, execErr := exec.Slice()
	if errors.Is(execErr, redis.Nil) && err == nil {
		return nil, redisconn.ErrTransactionAborted
	}
	if execErr != nil {
		writer.isReplyLost = !errors.As(execErr, new(redis.Error))
		return nil, err
	}
	applied := make([]bool, len(replies))
	for i, reply := range replies {
		if replyErr, isError := reply.(error); isError {
			err = replyErr
		} else {
			applied[i] = isAppliedReply(reply)
		}
	}
	return applied[len(replies)-len(writer.commands.list):], err
}

// watchClaims checks that no key of the batch is claimed, and makes a later claim abort the transaction. A busy follower would
// abort every attempt, so a retry watches the batch's own keys, which costs Redis more, and is aborted only by a write of one.
func (w *serverWriter) watchClaims(ctx context.Context, writer *BatchWriter, conn *redisconn.DedicatedConnection, isRetry bool) error {
	if len(writer.guardedKeys) == 0 {
		return nil
	}
	watchedKeys := []any{w.claims.runKey}
	if isRetry {
		watchedKeys = writer.guardedKeys
	}
	pipe := conn.Pipeline()
	pipe.Do(ctx, append([]any{"watch"}, watchedKeys...)...)
	checkClaims := writer.queueClaimCheck(ctx, pipe)
	if err := redisconn.ExecAndCheck(ctx, pipe); err != nil || checkClaims() == nil {
		return err
	}
	pipe.Do(ctx, "unwatch")
	return cmp.Or(w.execAndWatch(ctx, conn, pipe), checkClaims())
}

// execAndWatch sends what is in pipe, and after it the watch for the next batch.
func (w *serverWriter) execAndWatch(ctx context.Context, conn *redisconn.DedicatedConnection, pipe redis.Pipeliner) error {
	pipe.Do(ctx, "watch", w.fence.Key)
	term := pipe.Get(ctx, w.fence.Key)
	err := redisconn.ExecAndCheck(ctx, pipe)
	if err == nil {
		err = lock.CheckToken(term, w.fence.Term)
	}
	if conn.Watched = w.watch; err != nil {
		conn.Watched = redisconn.WatchedKey{}
	}
	return err
}

// UnlinkScript deletes its keys. It is a script, since Redis refuses every transaction while it is out of memory.
var UnlinkScript = NewFencedScript(`return redis.call('UNLINK', unpack(KEYS))`)

var unlinkBeforeDeadlineScript = NewFencedScript(luaCheckDeadline + `return redis.call('UNLINK', unpack(KEYS))`)

func (w *serverWriter) deleteKeys(ctx context.Context, writer *BatchWriter, entries []Entry) error {
	if w.claims != nil {
		_, err := w.Eval(ctx, deleteUnclaimedScript, append([]string{w.claims.runKey}, listKeys(entries)...))
		return err
	}
	return w.Retry(ctx, func() error {
		return w.sendWithDeadline(ctx, &writer.refusalCount, func(deadlineMillis int64) error {
			return unlinkBeforeDeadlineScript.Run(ctx, w.Client, w.fence, listKeys(entries), deadlineMillis).Err()
		})
	})
}

// withPipeline borrows a watching connection, which saves the two round trips of replacing it.
func (w *serverWriter) withPipeline(ctx context.Context, use func(context.Context, redis.Pipeliner) error) error {
	return w.WithConnection(ctx, w.watch, func(ctx context.Context, conn *redisconn.DedicatedConnection) error { return use(ctx, conn.Pipeline()) })
}
