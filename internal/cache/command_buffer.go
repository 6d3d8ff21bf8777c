package cache

import (
	"math"
	"slices"
	"strconv"

	"github.com/preheat/preheat/jobs"
)

// command is one command of a batch.
type command struct {
	args []any
	// keyCount is the number of keys that the command writes, unless it replies with nil or 0.
	keyCount int
}

// bulk is a bulk string argument. Unlike a []byte, a *bulk converts to an interface without an allocation. A Cluster client
// cannot compute a slot from it, so a routing key must not be a bulk.
type bulk []byte

func (b *bulk) MarshalBinary() ([]byte, error) { return *b, nil }
func (b *bulk) String() string                 { return string(*b) }

// commandBuffer encodes entries as commands. Its memory is reused for the next batch.
type commandBuffer struct {
	list   []command
	args   []any
	bulks  []bulk
	digits []byte
	// startIndex is where the command under construction begins in args.
	startIndex int
}

func (c *commandBuffer) reset() {
	*c = commandBuffer{list: c.list[:0], args: c.args[:0], bulks: c.bulks[:0], digits: c.digits[:0]}
}

func (c *commandBuffer) addArgs(args ...any) *commandBuffer {
	c.args = append(c.args, args...)
	return c
}

func (c *commandBuffer) addBytes(data []byte) *commandBuffer {
	c.bulks = append(c.bulks, data)
	return c.addArgs(&c.bulks[len(c.bulks)-1])
}

func (c *commandBuffer) addInt(value int64) *commandBuffer {
	start := len(c.digits)
	c.digits = strconv.AppendInt(c.digits, value, 10)
	return c.addBytes(c.digits[start:])
}

func (c *commandBuffer) addScore(score float64) *commandBuffer {
	if score == math.Trunc(score) && math.Abs(score) < 1<<53 {
		return c.addInt(int64(score))
	}
	start := len(c.digits)
	c.digits = strconv.AppendFloat(c.digits, score, 'g', -1, 64)
	return c.addBytes(c.digits[start:])
}

// addElements adds a collection in the order that its add command takes.
func (c *commandBuffer) addElements(value Value) *commandBuffer {
	for element := range value.IterateElements() {
		switch value.Type {
		case jobs.Hash:
			c.addBytes(element.Name).addBytes(element.Extra)
		case jobs.ZSet:
			c.addScore(element.Score()).addBytes(element.Name)
		default:
			c.addBytes(element.Name)
		}
	}
	return c
}

// endCommand completes a command that writes keyCount keys.
func (c *commandBuffer) endCommand(keyCount int) {
	c.list = append(c.list, command{c.args[c.startIndex:len(c.args):len(c.args)], keyCount})
	c.startIndex = len(c.args)
}

// addSingleKeyWrites writes each entry that is not large with a command of its own.
func (c *commandBuffer) addSingleKeyWrites(entries []Entry, keepExisting bool) {
	// These are the sizes for strings with an expiry. Growing the slices stepwise would double a new batch writer's encoding time.
	c.list, c.args, c.bulks = slices.Grow(c.list, len(entries)), slices.Grow(c.args, 5*len(entries)), slices.Grow(c.bulks, 2*len(entries))
	for i := range entries {
		if entry := &entries[i]; entry.Value.Type == jobs.String {
			c.addSet(entry, keepExisting)
		} else if !entry.Value.IsLarge() {
			c.addReplaceScript(entry, keepExisting)
		}
	}
}

// addSet writes one string.
func (c *commandBuffer) addSet(entry *Entry, keepExisting bool) {
	c.addArgs("set", entry.Key).addBytes(entry.Value.Data)
	if entry.ExpireAt != 0 {
		c.addArgs("pxat").addInt(entry.ExpireAt)
	}
	if keepExisting {
		c.addArgs("nx")
	}
	c.endCommand(1)
}

// addMultiSet writes strings that share their expiry.
func (c *commandBuffer) addMultiSet(entries []Entry) {
	expireAt := entries[0].ExpireAt
	if expireAt == 0 {
		c.addArgs("mset")
	} else {
		c.addArgs("msetex", len(entries))
	}
	for i := range entries {
		c.addBytes(entries[i].Key).addBytes(entries[i].Value.Data)
	}
	if expireAt != 0 {
		c.addArgs("pxat").addInt(expireAt)
	}
	c.endCommand(len(entries))
}

// addReplaceCommands writes a collection inside a transaction.
func (c *commandBuffer) addReplaceCommands(entry *Entry) {
	c.addArgs(commandsByType[entry.Value.Type].add).addBytes(entry.Key).addElements(entry.Value).endCommand(1)
	if entry.ExpireAt != 0 {
		c.addArgs("pexpireat").addBytes(entry.Key).addInt(entry.ExpireAt).endCommand(0)
	}
}

// replaceScript is a transaction for one key, as a Cluster needs. The shebang makes Redis
// check maxmemory before the script runs; without it, the UNLINK would exempt all later commands.
const replaceScript = `#!lua
if ARGV[1] == '1' and redis.call('EXISTS', KEYS[1]) == 1 then return 0 end` + replaceStatements

// replaceStatements take the expiry, the command that creates the key, and its arguments, from ARGV[2] on.
const replaceStatements = `
redis.call('UNLINK', KEYS[1])
redis.call(ARGV[3], KEYS[1], unpack(ARGV, 4))
if ARGV[2] ~= '0' then redis.call('PEXPIREAT', KEYS[1], ARGV[2]) end
return 1`

// addReplaceScript writes a collection in one idempotent command.
func (c *commandBuffer) addReplaceScript(entry *Entry, keepExisting bool) {
	c.addArgs("eval", replaceScript, 1, entry.Key).addArgs(keepExisting).addReplacement(entry)
}

// addReplacement completes a call of a script that ends in replaceStatements.
func (c *commandBuffer) addReplacement(entry *Entry) {
	if c.addInt(entry.ExpireAt); entry.Value.Type == jobs.String {
		c.addArgs("set").addBytes(entry.Value.Data).endCommand(1)
		return
	}
	c.addArgs(commandsByType[entry.Value.Type].add).addElements(entry.Value).endCommand(1)
}

// patchScript changes a few elements, unless the key has changed its type or
// size since it was read: patching an evicted key would leave a fragment.
const patchScript = `
if redis.pcall(ARGV[1], KEYS[1]) ~= tonumber(ARGV[2]) then return 0 end
local added = 7 + tonumber(ARGV[6])
if #ARGV >= added then redis.call(ARGV[4], KEYS[1], unpack(ARGV, added)) end
if added > 7 then redis.call(ARGV[5], KEYS[1], unpack(ARGV, 7, added - 1)) end
if ARGV[3] == '0' then redis.call('PERSIST', KEYS[1]) else redis.call('PEXPIREAT', KEYS[1], ARGV[3]) end
return 1`

func (c *commandBuffer) addPatch(entry *Entry, patch *Patch) {
	commandNames := commandsByType[entry.Value.Type]
	c.addArgs("eval", patchScript, 1, entry.Key).addArgs(commandNames.size, patch.storedSize).addInt(entry.ExpireAt).
		addArgs(commandNames.add, commandNames.remove, len(patch.removedNames))
	for _, name := range patch.removedNames {
		c.addArgs(name)
	}
	c.addElements(patch.addedElements).endCommand(1)
}
