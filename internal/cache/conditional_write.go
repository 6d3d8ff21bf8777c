package cache

import (
	"context"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

// Fingerprint identifies one version of a key, as "<expiry> <content hash>". The expiry is what
// tells a key from a later one with equal content, which the application wrote after deleting it.
// Unlike WATCH, a fingerprint needs no connection of its own, and works across the slots of a Cluster.
type Fingerprint string

const (
	// AbsentKey is the fingerprint of a key that does not exist.
	AbsentKey Fingerprint = ""
	// anyContent matches every fingerprint.
	anyContent Fingerprint = "*"
)

// IsReplacedBy reports whether current is of a key that was deleted or written anew since f was read.
// A change of only the expiry or only the content may be an update in place.
func (f Fingerprint) IsReplacedBy(current Fingerprint) bool {
	oldExpiry, oldHash, _ := strings.Cut(string(f), " ")
	newExpiry, newHash, _ := strings.Cut(string(current), " ")
	return current == AbsentKey || oldExpiry != newExpiry && oldHash != newHash
}

// IsUnique is false for a key with no expiry, which could be replaced by one with equal content.
func (f Fingerprint) IsUnique() bool { return !strings.HasPrefix(string(f), "-1 ") }

// fingerprintFunction hashes only values that are small enough not to block Redis. It omits the expiry
// inside a keyv value, which moves with that of its key.
const fingerprintFunction = `
local function fingerprint(key)
  local expiry = redis.call('PEXPIRETIME', key)
  if expiry == -2 then return '' end
  local keyType, parts = redis.call('TYPE', key).ok, {}
  local commands = ({hash = {'HLEN', 'HSCAN'}, set = {'SCARD', 'SSCAN'}, zset = {'ZCARD', 'ZSCAN'}})[keyType]
  if keyType == 'string' and redis.call('STRLEN', key) <= 262144 then
    parts = {redis.call('GET', key)}
    if string.find(string.sub(parts[1], -25), '^,"expires":%d+}$') then parts[1] = string.sub(parts[1], 1, -26) end
  elseif keyType == 'list' and redis.call('LLEN', key) <= 1000 then
    parts = redis.call('LRANGE', key, 0, -1)
  elseif commands and redis.call(commands[1], key) <= 1000 then
    parts = redis.call(commands[2], key, 0, 'COUNT', 10000)[2]
  end
  return string.format('%.0f %s', expiry, redis.sha1hex(table.concat(parts, '\0')))
end`

const (
	readFingerprintScript    = fingerprintFunction + "\nreturn fingerprint(KEYS[1])"
	replaceIfUnchangedScript = "#!lua" + fingerprintFunction + "\nif fingerprint(KEYS[1]) ~= ARGV[1] then return 0 end" + replaceStatements
)

// minTokenExpiry is the earliest expiry that SetExpiryTokens assigns, in Unix milliseconds.
var minTokenExpiry = time.Date(2200, time.January, 1, 0, 0, 0, 0, time.UTC).UnixMilli()

// IsExpiryToken reports whether expireAt was assigned by SetExpiryTokens.
func IsExpiryToken(expireAt int64) bool { return expireAt >= minTokenExpiry }

// SetExpiryTokens gives a random expiry in the far future to the entries' keys that have
// none, so that their fingerprints are unique. The next write of a key removes it.
func (w *BatchWriter) SetExpiryTokens(ctx context.Context, entries []Entry) error {
	token := minTokenExpiry + rand.Int64N(1<<40)
	for _, entry := range entries {
		w.commands.addArgs("pexpireat", entry.Key).addInt(token).addArgs("nx").endCommand(0)
	}
	_, err := w.sendBatch(ctx, nil)
	return err
}

// ReadFingerprints returns the fingerprint of each entry's key.
func (w *BatchWriter) ReadFingerprints(ctx context.Context, entries []Entry) ([]Fingerprint, error) {
	replies := make([]*redis.Cmd, len(entries))
	err := w.target.execPipeline(ctx, func(pipe redis.Pipeliner) {
		for i, key := range listKeys(entries) {
			replies[i] = pipe.Eval(ctx, readFingerprintScript, []string{key})
		}
	})
	if err != nil {
		return nil, err
	}
	fingerprints := make([]Fingerprint, len(entries))
	for i, reply := range replies {
		text, _ := reply.Text() // execPipeline has checked the replies
		fingerprints[i] = Fingerprint(text)
	}
	return fingerprints, nil
}

// WriteIfUnchanged writes each entry whose key still has the fingerprint that getExpected
// returns for its ID, and returns the IDs of those that it wrote.
func (w *BatchWriter) WriteIfUnchanged(ctx context.Context, entries []Entry, getExpected func(id int) Fingerprint) (writtenIDs []int, err error) {
	if err := w.logChangedKeys(ctx, entries, false); err != nil {
		return nil, err
	}
	var sentIDs []int
	for i := range entries {
		if entry := &entries[i]; !entry.Value.IsLarge() {
			w.commands.addArgs("eval", replaceIfUnchangedScript, 1, entry.Key, string(getExpected(entry.ID))).addReplacement(entry)
			sentIDs = append(sentIDs, entry.ID)
		} else if isWritten, err := w.target.writeLargeValue(ctx, entry, getExpected(entry.ID)); err != nil {
			w.commands.reset()
			return writtenIDs, err
		} else if isWritten {
			writtenIDs = append(writtenIDs, entry.ID)
		}
	}
	applied, err := w.sendBatch(ctx, nil)
	for i, isWritten := range applied {
		if isWritten {
			writtenIDs = append(writtenIDs, sentIDs[i])
		}
	}
	return writtenIDs, err
}
