package cache

import (
	"cmp"
	"context"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/lock"
)

// clusterWriter writes to a Cluster or a sharding proxy, with one key in each command. It checks the term just before each batch.
type clusterWriter struct{ *Target }

func (*clusterWriter) addWrites(commands *commandBuffer, entries []Entry) {
	commands.addSingleKeyWrites(entries, false)
}

// sendOnce sends the commands to all shards concurrently.
func (w *clusterWriter) sendOnce(ctx context.Context, writer *BatchWriter, registryCommands RegistryCommands, deadlineMillis int64) ([]bool, error) {
	ctx = context.WithoutCancel(ctx) // once sent, a batch is waited for, so that its outcome is known
	pipe := w.Pipeline()
	for _, command := range registryCommands {
		pipe.Do(ctx, command...)
	}
	term := pipe.Get(ctx, w.fence.Key)
	checkClaims := writer.queueClaimCheck(ctx, pipe)
	if err := redisconn.ExecAndCheck(ctx, pipe); err != nil {
		return nil, err
	}
	if err := cmp.Or(lock.CheckToken(term, w.fence.Term), checkClaims()); err != nil {
		return nil, err
	}
	writer.hasUnfencedBatch = true
	sentAt := time.Now()
	applied, err := w.sendCommands(ctx, writer.commands.list, deadlineMillis)
	// go-redis resends a batch without reporting it, so only the elapsed time shows that an attempt timed out.
	if time.Since(sentAt) >= w.ReadTimeout {
		w.hasTimedOutBatch.Store(true)
	}
	return applied, err
}

func (w *clusterWriter) sendCommands(ctx context.Context, commands []command, deadlineMillis int64) (applied []bool, err error) {
	// The shards behind a proxy are unknown.
	if cluster, isDirect := w.UniversalClient.(*redis.ClusterClient); !isDirect || deadlineMillis == 0 {
		applied = make([]bool, len(commands))
	} else if applied, err = sendShardScripts(ctx, cluster, commands, deadlineMillis); err != nil {
		return applied, err
	}
	pipe, cmds := w.Pipeline(), make([]*redis.Cmd, len(commands))
	for i, command := range commands {
		if !applied[i] {
			cmds[i] = pipe.Do(ctx, addDeadline(command.args, deadlineMillis)...)
		}
	}
	err = redisconn.ExecAndCheck(ctx, pipe)
	for i, cmd := range cmds {
		applied[i] = applied[i] || cmd.Err() == nil && isAppliedReply(cmd.Val())
	}
	return applied, err
}

func (*clusterWriter) deleteKeys(ctx context.Context, writer *BatchWriter, entries []Entry) error {
	return writer.sendUnclaimed(entries, func(entries []Entry) error {
		for _, entry := range entries {
			writer.commands.addArgs("unlink", entry.Key).endCommand(0)
		}
		_, err := writer.sendBatch(ctx, nil)
		return err
	})
}

func (w *clusterWriter) withPipeline(ctx context.Context, use func(context.Context, redis.Pipeliner) error) error {
	return use(ctx, w.Pipeline())
}
