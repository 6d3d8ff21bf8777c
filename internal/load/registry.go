package load

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/jobs"
)

// KeyRegistry is one run's view of a key list. Batches append to the list in the
// transaction that writes their keys, so it outlives a killed process.
type KeyRegistry struct {
	target *cache.Target
	job    *jobs.Job
	key    string
	list   listID
	// label is what this run lists its keys under.
	label  keylist.Label
	labels []keylist.Label
	// seals holds the latest seal of each template.
	seals map[string]keylist.Label
	// length is the number of elements when the list was opened or read.
	length int
	// entryCount counts the keys in the chunks that were read or appended, obsolete ones included.
	entryCount atomic.Int64
	// hasUntemplatedKeys is true if the list is of version 1, and has keys of the job's template.
	hasUntemplatedKeys bool
	// hasRemovals is true if the list was read, and had a chunk that removes keys.
	hasRemovals bool
	// listedKeys is nil unless the list was read for a run.
	listedKeys *listedKeys
	// backup is nil except on a Cluster.
	backup *KeyRegistry
}

// NewKeyRegistry returns the job's list of the given name, to which a run adds keys with operation.
func NewKeyRegistry(target *cache.Target, job *jobs.Job, listName string, operation keylist.Operation) *KeyRegistry {
	r := &KeyRegistry{target: target, job: job, key: target.Names.BuildJobKey(job.Name, listName), seals: map[string]keylist.Label{}}
	if r.label.Operation = operation; job.Shape() != nil {
		r.label.Template = job.Shape().Key.String()
	}
	if listName != keylist.ListName {
		r.list = unsettledList
	}
	r.backup = r.newBackup(listName + "-spare:" + job.Name)
	return r
}

// getLabel returns the label under which the list or its backup held a key when they were read.
func (r *KeyRegistry) getLabel(facts *keyFacts) (label keylist.Label, isListed bool) {
	if label, isListed = r.getOwnLabel(facts); isListed || r.backup == nil {
		return label, isListed
	}
	return r.backup.getOwnLabel(facts)
}

func (r *KeyRegistry) getOwnLabel(facts *keyFacts) (keylist.Label, bool) {
	if labelIndex := facts.labelIndexes[r.list]; labelIndex != 0 {
		return r.labels[labelIndex-1], true
	}
	return keylist.Label{}, false
}

// GetSeal returns the size of the last whole run under the job's template, if the list has recorded one.
func (r *KeyRegistry) GetSeal() (seal keylist.Label, isSealed bool) {
	seal, isSealed = r.seals[r.label.Template]
	return seal, isSealed
}

// openScript never gives a TTL to a list that has none, since that list may hold keys that never expire.
var openScript = cache.NewFencedScript(`
local header = redis.call('LINDEX', KEYS[1], 0)
if header == ARGV[2] then redis.call('LTRIM', KEYS[1], 1, -1) end
if not header or header == ARGV[2] then redis.call('LPUSH', KEYS[1], ARGV[1]) end
if ARGV[3] == '0' then
  redis.call('PERSIST', KEYS[1])
elseif not header then
  redis.call('PEXPIREAT', KEYS[1], ARGV[3])
else
  redis.call('PEXPIREAT', KEYS[1], ARGV[3], 'GT')
end
return redis.call('LLEN', KEYS[1])`)

// Open creates the list, or upgrades its header, and keeps it at least until expireAt; the zero time means no expiry.
func (r *KeyRegistry) Open(ctx context.Context, expireAt time.Time) error {
	length, err := r.target.Eval(ctx, openScript, []string{r.key}, keylist.Header, keylist.HeaderV1, max(expireAt.UnixMilli(), 0))
	if r.length = int(length); err != nil || r.backup == nil {
		return err
	}
	return r.backup.Open(ctx, expireAt)
}

// readKeys adds the list's keys to log, or only those that only has, if that is not nil.
func (r *KeyRegistry) readKeys(ctx context.Context, log *keyLog, only *Selection) (err error) {
	if r.length == 1 {
		return nil // Open has found only the header
	}
	isSealedWithoutTemplate, entryCount := false, int64(0)
	r.length, err = keylist.Replay(ctx, r.target.Client, r.key, func(label keylist.Label) func([]byte) error {
		switch label.Operation {
		case keylist.Seal:
			r.seals[label.Template] = label
		case keylist.SealUntemplated:
			isSealedWithoutTemplate = true
		case keylist.Remove:
			r.hasRemovals = true
		}
		chunkLabelIndex := r.internLabel(label)
		return func(key []byte) error {
			if entryCount++; only != nil && !only.containsKey(key) {
				return nil
			}
			labelIndex := chunkLabelIndex
			// Version 1 recorded no template. A key that the current one can give is taken to be of it.
			if label.Operation == keylist.AddUntemplated && r.label.Operation != keylist.AddUntemplated && r.job.MatchesKey(string(key)) {
				labelIndex, r.hasUntemplatedKeys = r.internLabel(keylist.Label{Operation: keylist.AddPersistent, Template: r.label.Template}), true
			}
			if r.listedKeys != nil {
				r.listedKeys.setListing(key, r.classifyLabel(labelIndex))
			}
			return log.addLabel(key, r.list, labelIndex)
		}
	})
	r.entryCount.Add(entryCount)
	if _, isSealed := r.GetSeal(); !isSealed && isSealedWithoutTemplate && (r.hasUntemplatedKeys || r.job.Shape() == nil) {
		r.seals[r.label.Template] = keylist.Label{Operation: keylist.SealUntemplated}
	}
	return err
}

func (r *KeyRegistry) classifyLabel(labelIndex uint16) listing {
	switch {
	case labelIndex == 0:
		return listingRemoved
	// A run with overridden params does not take a key from the whole query.
	case r.list == mainList && (r.labels[labelIndex-1] == r.label || r.label.Operation == keylist.AddPartial):
		return listingCurrent
	}
	return listingOther
}

func (r *KeyRegistry) internLabel(label keylist.Label) uint16 {
	if !label.AddsKeys() {
		return 0
	}
	if !slices.Contains(r.labels, label) {
		r.labels = append(r.labels, label)
	}
	return uint16(slices.Index(r.labels, label) + 1)
}

// BuildAddCommands returns the commands that list the entries which are not known to be listed under this run's label.
// They do not recreate an evicted list, so that a fragment is never taken for the whole.
func (r *KeyRegistry) BuildAddCommands(entries []cache.Entry) cache.RegistryCommands {
	var commands cache.RegistryCommands
	chunk := keylist.NewChunk(r.label)
	for i := range entries {
		if !r.listedKeys.isCurrent(entries[i].Key) {
			chunk.AddKey(entries[i].Key)
		}
	}
	if r.entryCount.Add(int64(chunk.KeyCount)); chunk.KeyCount > 0 {
		commands = cache.RegistryCommands{{"rpushx", r.key, chunk.Data}}
		if r.backup != nil {
			commands = append(commands, []any{"rpushx", r.backup.key, chunk.Data})
		}
	}
	return commands
}

// appendScript returns the list's length. With an empty chunk it appends nothing.
var appendScript = cache.NewFencedScript(`
if ARGV[1] == '' then return redis.call('LLEN', KEYS[1]) end
return redis.call('RPUSHX', KEYS[1], ARGV[1])`)

// Remove takes the entries' keys off the list. Batch writers may call it.
func (r *KeyRegistry) Remove(ctx context.Context, entries []cache.Entry) error {
	chunk := keylist.NewChunk(keylist.Label{Operation: keylist.Remove})
	for _, entry := range entries {
		chunk.AddKey(entry.Key)
	}
	r.entryCount.Add(int64(len(entries)))
	_, err := r.appendChunk(ctx, chunk.Data)
	return err
}

// appendChunk returns the list's length, which is 0 if it was evicted.
func (r *KeyRegistry) appendChunk(ctx context.Context, chunk []byte) (int64, error) {
	return r.target.Eval(ctx, appendScript, []string{r.key}, chunk)
}

// Seal records a whole run and its size, and reports whether the list still exists.
func (r *KeyRegistry) Seal(ctx context.Context, rowCount, keyCount int64) (exists bool, err error) {
	seal := keylist.Label{Operation: keylist.Seal, Template: r.label.Template, RowCount: rowCount, KeyCount: keyCount}
	chunk := []byte{}
	if r.seals[seal.Template] != seal {
		chunk, r.seals[seal.Template] = keylist.NewChunk(seal).Data, seal
	}
	length, err := r.appendChunk(ctx, chunk)
	return length > 0, err
}

var truncateScript = cache.NewFencedScript(`
if tonumber(ARGV[1]) <= 1 then return redis.call('UNLINK', KEYS[1]) end
redis.call('LTRIM', KEYS[1], 0, ARGV[1] - 1)
return 0`)

// truncateList keeps the first length elements, and deletes a list that has no chunk left.
func (r *KeyRegistry) truncateList(ctx context.Context, length int) error {
	_, err := r.target.Eval(ctx, truncateScript, []string{r.key}, length)
	return err
}

// rollBack removes from the list and its backup what was added since they were opened.
func (r *KeyRegistry) rollBack(ctx context.Context) error {
	if err := r.truncateList(ctx, r.length); err != nil || r.backup == nil {
		return err
	}
	return r.backup.rollBack(ctx)
}
