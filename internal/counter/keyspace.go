package counter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/redisconn"
)

// chunkKeyCount bounds the keys of one command, script or transaction, and so how long each blocks others.
const chunkKeyCount = 2000

// observation is what a key held at one time.
type observation struct {
	value     int64
	isInteger bool
	// isString is false for a key that is missing or has another type.
	isString bool
	// expiryMillis is the reply of PEXPIRETIME.
	expiryMillis int64
}

func parseObservation(text string, isString bool, expiryMillis int64) observation {
	number, err := strconv.ParseInt(text, 10, 64)
	return observation{value: number, isInteger: err == nil, isString: isString, expiryMillis: expiryMillis}
}

func (o observation) exists() bool { return o.expiryMillis != -2 }

func (o observation) getVersion() format.CounterVersion {
	return format.ParseCounterVersion(o.expiryMillis)
}

// marker is the value of a slot's marker key: the recorded token, a space, and the new token.
type marker string

// newToken starts with the log's sequence number, which tells a marker that is ahead of PostgreSQL from one that is behind.
func newToken(sequence int64) string {
	return strconv.FormatInt(sequence, 10) + "-" + strconv.FormatUint(rand.Uint64(), 36)
}

func parseTokenSequence(token string) int64 {
	digits, _, _ := strings.Cut(token, "-")
	sequence, _ := strconv.ParseInt(digits, 10, 64) // the empty token precedes all others
	return sequence
}

func (m marker) getNewToken() string {
	_, token, _ := strings.Cut(string(m), " ")
	return token
}

// isBefore reports whether the marker is from before the script that wrote recordedToken.
func (m marker) isBefore(recordedToken string) bool {
	earlierToken, token, _ := strings.Cut(string(m), " ")
	return earlierToken != recordedToken && token != recordedToken && parseTokenSequence(earlierToken) <= parseTokenSequence(recordedToken)
}

// slot is one pass's view of the keys that a script can use together.
type slot struct {
	index     int
	markerKey string
	// marker is the latest that the pass knows. Empty means missing.
	marker marker
	// isWriteExcluded is true if, at the start of the pass, no script had run since the slot's last batch.
	isWriteExcluded bool
	// err excludes the slot from the rest of the pass.
	err error
}

// keyspace makes a writer's calls to Redis. An error affects only the slots that it occurred in.
type keyspace struct {
	client *redisconn.Client
	logID  string
	slots  map[int]*slot
	// replicationIDs lists the masters at the start of this pass. It is empty for servers that have no master_replid.
	replicationIDs string
	// firstErr is the first error of any slot in this pass.
	firstErr error
	// expiryReads are reused, since each garbage collection marks all counters.
	expiryReads []redisconn.ExpiryRead
}

func (k *keyspace) getSlot(key string) *slot {
	index := 0
	if k.client.IsCluster() {
		index = format.ComputeSlot(key)
	}
	if k.slots[index] == nil {
		k.slots[index] = &slot{index: index, markerKey: k.buildMarkerKey(index)}
	}
	return k.slots[index]
}

func (k *keyspace) buildMarkerKey(slotIndex int) string {
	return k.client.Names.BuildKeyInSlot(slotIndex, "counter:1:"+k.logID)
}

// newKey copies recorded, which may be nil.
func (k *keyspace) newKey(name string, c *counter, recorded *keyState) counterKey {
	key := counterKey{name: name, counter: c, slot: k.getSlot(name)}
	if recorded != nil {
		key.state = *recorded
	}
	return key
}

func (k *keyspace) excludeSlot(s *slot, err error) {
	switch {
	case redis.HasErrorPrefix(err, "MARKER"):
		err = fmt.Errorf("key %q changed during the pass: a reply was lost, another process took over, or Redis lost data", s.markerKey)
	case redis.HasErrorPrefix(err, "UNLISTED"):
		err = fmt.Errorf("the master_replid of the server of key %q changed during the pass", s.markerKey)
	default:
		err = k.client.WrapError(err)
	}
	s.err, k.firstErr = err, cmp.Or(k.firstErr, err)
}

// readMarkers begins a pass, and so clears the errors of the last one.
func (k *keyspace) readMarkers(ctx context.Context) {
	k.firstErr = nil
	pipe, replies := k.client.Pipeline(), make(map[*slot]*redis.StringCmd, len(k.slots))
	for _, s := range k.slots {
		s.err, replies[s] = nil, pipe.Get(ctx, s.markerKey)
	}
	_, _ = pipe.Exec(ctx) // each reply holds its own error
	for s, reply := range replies {
		if err := reply.Err(); err != nil && !errors.Is(err, redis.Nil) {
			k.excludeSlot(s, err)
		}
		s.marker = marker(reply.Val())
	}
}

// groupBySlot returns the keys of each slot.
func groupBySlot(keys []*counterKey) (groups [][]*counterKey) {
	if len(keys) > 0 && !slices.ContainsFunc(keys, func(key *counterKey) bool { return key.slot != keys[0].slot }) {
		return [][]*counterKey{keys}
	}
	indexBySlot := map[*slot]int{}
	for _, key := range keys {
		index, isKnown := indexBySlot[key.slot]
		if !isKnown {
			index, indexBySlot[key.slot], groups = len(groups), len(groups), append(groups, nil)
		}
		groups[index] = append(groups[index], key)
	}
	return groups
}

// Both scripts take the marker key, the key index and then the counters' keys; and the expected marker, the next marker and the replicationIDs.
const luaCheckMarker = `
if ARGV[3] ~= '' and not ARGV[3]:find(redis.call('INFO', 'replication'):match('master_replid:(%x+)'), 1, true) then
  return redis.error_reply('UNLISTED server')
end
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return redis.error_reply('MARKER changed') end
`

// Redis lets a script that begins with a delete continue at maxmemory, where changes must still be written back.
var readScript = cache.NewFencedScript(luaCheckMarker + `
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], ARGV[2])
local call, keys, expiries = redis.call, KEYS, {}
for i = 3, #keys do expiries[i - 2] = call('PEXPIRETIME', keys[i]) end
return {#keys > 2 and call('MGET', unpack(keys, 3)) or {}, expiries}`)

// luaHasExpiry defines a comparison that tolerates the drift of a migrated key's expiry.
var luaHasExpiry = fmt.Sprintf(`
local function hasExpiry(key, expiry) return math.abs(redis.call('PEXPIRETIME', key) - expiry) < %d end`, format.CounterVersionStep.Milliseconds()/2)

// writeScript takes an operation, its operand, and the expected and the next expiry of each key, and returns 1 for each write that it made.
var writeScript = cache.NewFencedScript(luaCheckMarker + luaHasExpiry + `
redis.call('SET', KEYS[1], ARGV[2])
local results = {}
for i = 3, #KEYS do
  local key, operation, operand, expectedExpiry, nextExpiry = KEYS[i], unpack(ARGV, 4 * i - 8, 4 * i - 5)
  local value, isMade = redis.pcall('GET', key), false
  if operation == 'set' then
    isMade = type(value) ~= 'table' and redis.call('SET', key, operand, 'PXAT', nextExpiry)
  elseif (type(value) == 'string' or expectedExpiry == '-2') and hasExpiry(key, expectedExpiry) then
    if operation == 'add' then
      isMade = type(redis.pcall('INCRBY', key, operand)) == 'number' and redis.call('PEXPIREAT', key, nextExpiry)
    else
      isMade = (operand == '' or operand == value) and redis.call('DEL', key)
    end
  end
  if isMade and operation == 'delete' then redis.call('HDEL', KEYS[2], key)
  elseif isMade then redis.call('HSET', KEYS[2], key, nextExpiry) end
  results[i - 2] = isMade and 1 or 0
end
return results`)

// runScript advances the marker of each of the keys' slots, and returns the new tokens. The script gets the keys that are
// not isScanned, and so does visit, for each known outcome.
func (k *keyspace) runScript(ctx context.Context, script cache.FencedScript, state *logState, keys []*counterKey,
	listArgs func(*counterKey) []any, visit func([]*counterKey, []any)) map[int]string {
	groups := slices.DeleteFunc(groupBySlot(keys), func(group []*counterKey) bool { return group[0].slot.err != nil })
	scriptKeys := make([][]*counterKey, len(groups))
	calls, nextMarkers := make([]cache.ScriptCall, len(groups)), make([]marker, len(groups))
	for i, group := range groups {
		s := group[0].slot
		nextMarkers[i] = marker(state.tokens[s.index] + " " + newToken(state.sequence))
		calls[i] = cache.ScriptCall{Keys: []string{s.markerKey, k.buildIndexKey(s.index)}, Args: []any{string(s.marker), string(nextMarkers[i]), k.replicationIDs}}
		for _, key := range group {
			if key.isScanned {
				continue
			}
			scriptKeys[i], calls[i].Keys = append(scriptKeys[i], key), append(calls[i].Keys, key.name)
			calls[i].Args = append(calls[i].Args, listArgs(key)...)
		}
	}
	// The marker is the fence, and unlike the job's term it is in the keys' slot.
	replies, _ := script.RunEach(ctx, k.client, cache.Fence{}, calls) // each reply holds its own error
	tokens := make(map[int]string, len(groups))
	for i, group := range scriptKeys {
		s := groups[i][0].slot
		reply, err := replies[i].Slice()
		switch wrappedErr := k.client.WrapError(err); {
		case script == writeScript && errors.Is(wrappedErr, redisconn.ErrOutOfMemory):
			// Redis has refused the script's first write, so the marker is unchanged and later chunks can be written back.
			k.firstErr = cmp.Or(k.firstErr, wrappedErr)
			visit(group, make([]any, len(group)))
		case err != nil:
			k.excludeSlot(s, err)
		default:
			s.marker, tokens[s.index] = nextMarkers[i], nextMarkers[i].getNewToken()
			visit(group, reply)
		}
	}
	return tokens
}

// readKeys is step 5 of the protocol.
func (k *keyspace) readKeys(ctx context.Context, state *logState, keys []*counterKey) (tokens map[int]string) {
	defer func() {
		for _, key := range keys {
			key.isScanned = false
		}
	}()
	return k.runScript(ctx, readScript, state, keys, func(*counterKey) []any { return nil }, func(group []*counterKey, reply []any) {
		values, expiries := reply[0].([]any), reply[1].([]any)
		for i, key := range group {
			text, isString := values[i].(string)
			key.observed = parseObservation(text, isString, expiries[i].(int64))
		}
	})
}

// writeKeys is step 7 of the protocol. It does not call visit for a key whose outcome is unknown.
func (k *keyspace) writeKeys(ctx context.Context, state *logState, keys []*counterKey, visit func(key *counterKey, isMade bool)) (tokens map[int]string) {
	listArgs := func(key *counterKey) []any {
		return []any{string(key.operation), key.formatOperand(), key.observed.expiryMillis, key.state.Pending.Version.GetExpiryMillis()}
	}
	return k.runScript(ctx, writeScript, state, keys, listArgs, func(group []*counterKey, reply []any) {
		for i, key := range group {
			visit(key, reply[i] == int64(1))
		}
	})
}
