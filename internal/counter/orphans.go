package counter

import (
	"cmp"
	"context"
	"fmt"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/format"
)

// The key index of a slot is a hash in that slot, with the expiry that preheat last gave each key. It changes in the same
// script as the keys, so it still has them after Redis has restored a deleted key, or PostgreSQL has lost a seeded one.
func (k *keyspace) buildIndexKey(slotIndex int) string {
	return k.client.Names.BuildKeyInSlot(slotIndex, "counter-keys:1:"+k.logID)
}

// deleteOrphanScript takes the key index and a key, and the key's expiry in the index. It returns 1 if it has deleted the key.
var deleteOrphanScript = cache.NewFencedScript(luaHasExpiry + `
if redis.call('HGET', KEYS[1], KEYS[2]) ~= ARGV[1] then return 0 end
redis.call('HDEL', KEYS[1], KEYS[2])
return hasExpiry(KEYS[2], ARGV[1]) and redis.call('DEL', KEYS[2]) or 0`)

// deleteOrphans deletes the indexed keys that neither the log nor the query has. No pass would write their changes back.
func (p *pass) deleteOrphans(ctx context.Context) error {
	queryKeys := make(map[string]bool)
	for _, key := range p.rows.keys {
		if key.state.Row == nil {
			queryKeys[key.name] = true
		}
	}
	var calls []cache.ScriptCall
	redisErr := p.keys.scanIndexes(ctx, func(indexKey, name, expiry string) {
		if p.state.keys[name] == nil && !queryKeys[name] {
			calls = append(calls, cache.ScriptCall{Keys: []string{indexKey, name}, Args: []any{expiry}})
		}
	})
	if len(calls) > 0 {
		if err := p.checkLatestBatch(ctx, p.state); err != nil { // a successor's keys are not in this writer's state
			return err
		}
		replies, err := deleteOrphanScript.RunEach(ctx, p.client, cache.Fence{}, calls)
		redisErr = cmp.Or(redisErr, err)
		for i, reply := range replies {
			if reply.Val() == int64(1) {
				p.recordLoss(1)
				p.addChangeReport(fmt.Sprintf("%s is deleted with any change, because it has no row and no record in the log", calls[i].Keys[1]))
			}
		}
	}
	p.hasCheckedOrphans, p.keys.firstErr = redisErr == nil, cmp.Or(p.keys.firstErr, p.client.WrapError(redisErr))
	return nil
}

// scanIndexes visits each entry of every slot's key index, and returns the first error after the other slots.
func (k *keyspace) scanIndexes(ctx context.Context, visit func(indexKey, name, expiry string)) (err error) {
	cursors := map[string]uint64{k.buildIndexKey(0): 0}
	for slotIndex := 1; k.client.IsCluster() && slotIndex < format.SlotCount; slotIndex++ {
		cursors[k.buildIndexKey(slotIndex)] = 0
	}
	for len(cursors) > 0 {
		pipe, replies := k.client.Pipeline(), make(map[string]*redis.ScanCmd, len(cursors))
		for indexKey, cursor := range cursors {
			replies[indexKey] = pipe.HScan(ctx, indexKey, cursor, "", chunkKeyCount)
		}
		_, execErr := pipe.Exec(ctx)
		err = cmp.Or(err, execErr)
		for indexKey, reply := range replies {
			fields, cursor := reply.Val()
			for i := 0; i < len(fields); i += 2 {
				visit(indexKey, fields[i], fields[i+1])
			}
			if cursors[indexKey] = cursor; cursor == 0 {
				delete(cursors, indexKey)
			}
		}
	}
	return err
}
