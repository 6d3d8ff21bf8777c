package counter

import (
	"context"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
)

// scanCommand is an MGET of keys, which are in one slot.
type scanCommand struct {
	keys []*counterKey
	args []any
}

// scanChunk is one pipeline that reads all keys of its counters. It is built once for all passes.
type scanChunk struct {
	counters []*counter
	commands []scanCommand
}

func buildScanChunks(counters []*counter) (chunks []scanChunk) {
	for chunkCounters := range splitIntoChunks(counters) {
		chunks = append(chunks, scanChunk{chunkCounters, buildScanCommands(listKeys(chunkCounters))})
	}
	return chunks
}

func buildScanCommands(keys []*counterKey) (commands []scanCommand) {
	for _, group := range groupBySlot(keys) {
		args := append(make([]any, 0, 1+len(group)), "mget")
		for _, key := range group {
			args = append(args, key.name)
		}
		commands = append(commands, scanCommand{group, args})
	}
	return commands
}

// readValues sets each key's observed value, without its version.
func (k *keyspace) readValues(ctx context.Context, commands []scanCommand) {
	pipe, replies := k.client.Pipeline(), make([]*redis.StringSliceCmd, len(commands))
	for i, command := range commands {
		if command.keys[0].slot.err == nil {
			replies[i] = redis.NewStringSliceCmd(ctx, command.args...)
			_ = pipe.Process(ctx, replies[i]) // only queues
		}
	}
	_, _ = pipe.Exec(ctx) // each reply holds its own error
	for i, command := range commands {
		if replies[i] == nil {
			continue
		}
		values, err := replies[i].Result()
		if err != nil {
			k.excludeSlot(command.keys[0].slot, err)
		}
		for j, value := range values {
			command.keys[j].observed = parseObservation(value, value != "", 0) // a missing key gives ""
		}
	}
}

// readValuesInChunks is readValues for any number of keys.
func (k *keyspace) readValuesInChunks(ctx context.Context, keys []*counterKey) {
	for chunk := range slices.Chunk(keys, chunkKeyCount) {
		k.readValues(ctx, buildScanCommands(chunk))
	}
}

// readExpiries sets each key's observed expiry. The keys that step 4 selects at a time fit in one pipeline.
func (k *keyspace) readExpiries(ctx context.Context, keys []*counterKey) {
	for chunk := range slices.Chunk(keys, 2*chunkKeyCount) {
		pipe, names := k.client.Pipeline(), make([]string, len(chunk))
		for i, key := range chunk {
			names[i] = key.name
		}
		k.expiryReads = redisconn.QueueExpiryReads(ctx, pipe, names, k.expiryReads)
		_, _ = pipe.Exec(ctx) // each reply holds its own error
		for i, key := range chunk {
			var err error
			if key.observed.expiryMillis, err = k.expiryReads[i].Result(); err != nil && key.slot.err == nil {
				k.excludeSlot(key.slot, err)
			}
		}
	}
}
