package cache

import (
	"context"
	"sync"

	"github.com/redis/go-redis/v9"
)

// shardScript checks the deadline once for all of a batch's strings and deletes on one shard, since a script call for each key
// takes four times as long as a SET. ARGV has a key, a value and an expiry for each command.
// It declares no key: after an ASK redirect for one, the importing shard would accept the keys that have not migrated yet.
const shardScript = "#!lua flags=allow-cross-slot-keys" + luaCheckDeadline + `
local call, args = redis.call, ARGV
for i = 1, #args, 3 do
  local expiry = args[i + 2]
  if expiry == 'unlink' then call('UNLINK', args[i])
  elseif expiry == 'none' then call('SET', args[i], args[i + 1])
  else call('SET', args[i], args[i + 1], 'PXAT', expiry) end
end
return 1`

// getShardScriptArgs returns shardScript's arguments for an unconditional SET or an UNLINK.
func (c command) getShardScriptArgs() (args [3]any, isSupported bool) {
	switch name, argCount := c.args[0], len(c.args); {
	case name == "set" && argCount == 5:
		return [3]any{c.args[1], c.args[2], c.args[4]}, true
	case name == "set" && argCount == 3:
		return [3]any{c.args[1], c.args[2], "none"}, true
	case name == "unlink":
		return [3]any{c.args[1], "", "unlink"}, true
	}
	return args, false
}

// shardCall is one call of shardScript.
type shardCall struct {
	args           []any
	commandIndexes []int
	err            error
}

// shardCallPool saves the garbage collections that each batch's arguments would cause during a switch.
var shardCallPool = sync.Pool{New: func() any { return &shardCall{} }}

func (c *shardCall) release() {
	clear(c.args)
	*c = shardCall{args: c.args[:0], commandIndexes: c.commandIndexes[:0]}
	shardCallPool.Put(c)
}

// sendShardScripts reports for each command whether shardScript has applied it. The caller sends the others one by one: those
// that the script does not support, and those of a call that failed, for example because a key's slot has moved.
func sendShardScripts(ctx context.Context, cluster *redis.ClusterClient, commands []command, deadlineMillis int64) (applied []bool, err error) {
	applied = make([]bool, len(commands))
	callsByShard := map[*redis.Client]*shardCall{}
	for i, command := range commands {
		args, isSupported := command.getShardScriptArgs()
		if !isSupported {
			continue
		}
		shard, err := cluster.MasterForKey(ctx, string(args[0].([]byte)))
		if err != nil {
			return applied, err
		}
		call := callsByShard[shard]
		if call == nil {
			call = shardCallPool.Get().(*shardCall)
			call.args, callsByShard[shard] = append(call.args, "eval", shardScript, 0), call
		}
		call.args, call.commandIndexes = append(call.args, args[:]...), append(call.commandIndexes, i)
	}
	var calls sync.WaitGroup
	for shard, call := range callsByShard {
		calls.Go(func() { call.err = shard.Do(ctx, append(call.args, deadlineMillis)...).Err() })
	}
	calls.Wait()
	for _, call := range callsByShard {
		if isDeadlineError(call.err) {
			err = call.err
		}
		for _, commandIndex := range call.commandIndexes {
			applied[commandIndex] = call.err == nil
		}
		call.release()
	}
	return applied, err
}
