package format

import (
	"bytes"
	"strconv"
	"strings"
	"time"
)

// NullMarker is what the reader stores for an ID that does not exist, unless it is given a job's marker.
const NullMarker = "preheat:null:v1"

// BuildMutexKey names the key that a reader holds while it loads key. It may store what
// it loaded only while it still holds it, so deleting the mutex discards the load's result.
func (n Names) BuildMutexKey(key string) string { return n.BuildColocatedKey(key, "load") }

// BuildWriteKey names the hash of key's running write-throughs. Deleting it revokes them.
func (n Names) BuildWriteKey(key string) string { return n.BuildColocatedKey(key, "write:1") }

// BuildVersionKey names the string with the highest version that was cached under key. It exists only around a write-through.
func (n Names) BuildVersionKey(key string) string { return n.BuildColocatedKey(key, "version:1") }

// BuildDeleteQueueKey names the sorted set of delayed deletes. ParseQueuedDelete reads
// a member; its score is when it is due, in Unix milliseconds.
func (n Names) BuildDeleteQueueKey() string { return n.BuildGlobalKey("deletes") }

// A member of the delete queue starts with its version.
const (
	// QueuedDeleteV1 is followed by the key.
	QueuedDeleteV1 = "1:"
	// QueuedDeleteV2 is followed by a tag, a colon and the key. The tag lets a key have several pending deletes.
	QueuedDeleteV2 = "2:"
)

// ParseQueuedDelete returns the key in a member of the delete queue, or false if its format is unknown.
func ParseQueuedDelete(member string) (key string, ok bool) {
	if tagAndKey, isV2 := strings.CutPrefix(member, QueuedDeleteV2); isV2 {
		_, key, ok = strings.Cut(tagAndKey, ":")
		return key, ok
	}
	return strings.CutPrefix(member, QueuedDeleteV1)
}

// BuildInvalidationChannel names the channel on which each invalidated key is published.
func (n Names) BuildInvalidationChannel() string { return n.BuildGlobalKey("invalidated:v1") }

// Cut splits the output of Append without parsing it, so data may be invalid JSON. Parse also reads envelopes with
// other spacing, order or fields.
func (e Envelope) Cut(stored []byte) (data []byte, expireAt time.Time, ok bool) {
	rest, hasPrefix := bytes.CutPrefix(stored, []byte(e.prefix))
	rest, hasSuffix := bytes.CutSuffix(rest, []byte("}"))
	if !hasPrefix || !hasSuffix {
		return nil, time.Time{}, false
	}
	digitsIndex := bytes.LastIndexByte(rest, ':') + 1
	data, ok = bytes.CutSuffix(rest[:digitsIndex], []byte(e.separator))
	seconds, err := strconv.ParseInt(string(rest[digitsIndex:]), 10, 64)
	return data, time.Unix(seconds, 0), ok && err == nil
}
