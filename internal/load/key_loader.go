package load

import (
	"cmp"
	"context"
	"database/sql/driver"
	"slices"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// listRenewalInterval is how often a KeyLoader extends the expiry of a warm-up's key list, beyond that of the keys until the next time.
const listRenewalInterval = time.Minute

// KeyLoader updates single keys for a follower. It does not settle them, since the follower receives any later commit.
type KeyLoader struct {
	run        *Run
	keyColumns source.Columns
	keyQuery   *source.KeyQuery
	listOpenAt time.Time
	listsByJob map[string]*keylist.CachedList
}

// OpenKeyLoader implements runner.FollowKind for warm-ups and refreshes. A tuple has the columns of the job's key, in their order.
func OpenKeyLoader(ctx context.Context, env *runner.Env) (runner.KeyLoader, error) {
	loader, err := Open(ctx, env)
	if err != nil {
		return nil, err
	}
	loader.Target.DeadlinePolicy = nil // ApplyKeys sets one for each effective time
	l := &KeyLoader{run: loader.newRun(&Selection{}), listsByJob: map[string]*keylist.CachedList{}}
	l.run.Registry.listedKeys = &listedKeys{}
	for _, name := range loader.shape.Key.Columns {
		column, _ := loader.columns.Find(name) // the encoder has checked it
		l.keyColumns = append(l.keyColumns, column)
	}
	if l.keyQuery, err = loader.DB.NewKeyQuery(ctx, source.NewJobQuery(env.Job), loader.encoder.BuildSelectList(), l.keyColumns); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// Close ends the connection to the database.
func (l *KeyLoader) Close() {
	l.run.log.close()
	l.run.Close()
}

// CountListEntries returns the number of keys that the loader has added to the job's key list, or removed from it.
func (l *KeyLoader) CountListEntries() int64 { return l.run.Registry.entryCount.Load() }

// ListKeys returns the main keys and backup copies of tuples.
func (l *KeyLoader) ListKeys(tuples [][]string) (keys []string) {
	for _, template := range l.run.Job.Templates() {
		indexes := make([]int, len(template.Columns))
		for i, name := range template.Columns {
			column, _ := l.run.columns.Find(name)
			indexes[i] = slices.Index(l.keyColumns, column)
		}
		for _, tuple := range tuples {
			key := template.Literals[0]
			for i, index := range indexes {
				value := tuple[index]
				if l.keyColumns[index].Type == "BPCHAR" {
					value = strings.TrimRight(value, " ")
				}
				key += value + template.Literals[i+1]
			}
			if !l.run.Cache.Names.IsInternalKey(key) {
				keys = append(keys, key)
			}
		}
	}
	return keys
}

// ApplyKeys writes the keys of tuples that have a row, and deletes the others. Under `action: delete` it deletes all.
func (l *KeyLoader) ApplyKeys(ctx context.Context, env *runner.Env, tuples [][]string) error {
	r, keys := l.run, l.ListKeys(tuples)
	if policy := env.NewDeadlinePolicy(); policy != nil {
		policy.IsFollower, r.Target.DeadlinePolicy = true, policy
		defer func() { r.Target.DeadlinePolicy = nil }()
	}
	if err := l.renewList(ctx); err != nil {
		return err
	}
	types, err := r.Target.ReadEachType(ctx, keys)
	if err != nil {
		return err
	}
	// storedTypes has the keys that exist. Those that remain after the write have no row.
	storedTypes := map[string]string{}
	for i, redisType := range types {
		if redisType != cache.NoType {
			storedTypes[keys[i]] = redisType
		} else {
			r.Registry.listedKeys.removeKey([]byte(keys[i])) // a run may have taken it off the list
		}
	}
	var writtenKeys map[string]uint64
	if r.Job.Follow.Action == jobs.FollowWrite {
		err = source.Retry(ctx, r.Log, func() (err error) {
			writtenKeys, err = l.writeRows(ctx, env.Job.Params, tuples, storedTypes)
			return err
		})
	}
	if err != nil {
		return err
	}
	for key := range writtenKeys {
		r.Registry.listedKeys.setListing([]byte(key), listingCurrent)
	}
	var obsolete []cache.Entry
	for key, redisType := range storedTypes {
		// A key of another type is another application's.
		if _, isWritten := writtenKeys[key]; !isWritten && !r.isOtherType(redisType) {
			obsolete = append(obsolete, cache.Entry{Key: []byte(key)})
			r.Registry.listedKeys.removeKey([]byte(key))
		}
	}
	if obsolete, err = l.excludeIgnoredKeys(ctx, obsolete); err == nil && len(obsolete) > 0 && r.Job.Follow.Action == jobs.FollowWrite {
		obsolete, err = l.excludeOtherJobsKeys(ctx, obsolete)
	}
	if err != nil || len(obsolete) == 0 {
		return err
	}
	if err := r.Target.DeleteEntries(ctx, obsolete); err != nil || r.Job.Follow.Action == jobs.FollowDelete {
		return err // an invalidated key stays listed, since the application loads it again
	}
	return r.Registry.Remove(ctx, obsolete)
}

func (l *KeyLoader) renewList(ctx context.Context) error {
	if time.Since(l.listOpenAt) < listRenewalInterval {
		return nil
	}
	expireAt, err := l.run.getListExpiry()
	if err != nil {
		return err
	}
	if !expireAt.IsZero() {
		expireAt = expireAt.Add(listRenewalInterval)
	}
	l.listOpenAt = time.Now()
	return l.run.Registry.Open(ctx, expireAt)
}

// writeRows returns the digest of each key that it has written.
func (l *KeyLoader) writeRows(ctx context.Context, params []jobs.Param, tuples [][]string, storedTypes map[string]string) (map[string]uint64, error) {
	r := l.run
	query, err := l.keyQuery.BuildQuery(ctx, r.DB, params, tuples)
	if err != nil {
		return nil, err
	}
	stream := r.Target.NewStream(ctx, func(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry) error {
		return l.writeBatch(ctx, writer, entries, storedTypes)
	})
	digests := map[string]uint64{}
	s := &scanner{Loader: r.Loader, Scan: Scan{IgnoresRateLimit: true}, encoder: r.encoder, item: Item{shape: r.shape, encoder: r.encoder}}
	s.visit = func(item *Item) error {
		if digest, isRepeat := digests[string(item.Key)]; isRepeat && digest != item.Digest {
			return &ConflictError{string(item.Key)}
		} else if isRepeat {
			return nil
		}
		digests[string(item.Key)] = item.Digest
		return item.SendTo(stream, 0)
	}
	err = r.DB.Read(stream.Context(), query, func(row []driver.Value) error { return s.processRow(row[0].([]byte)) })
	if err == nil && r.encoder.IsGrouped() {
		err = s.visitGroups(ctx, RowCounts{})
	}
	if err == nil || retry.IsTransient(err) {
		return digests, cmp.Or(stream.FlushAndClose(), err)
	}
	_ = stream.Close() // if a batch writer failed, that is what ended the read
	return nil, err
}

// writeBatch lists a key at its first write, since the application may have created it. So the list does not grow with each change.
func (l *KeyLoader) writeBatch(ctx context.Context, writer *cache.BatchWriter, entries []cache.Entry, storedTypes map[string]string) error {
	r := l.run
	var retyped []cache.Entry
	for _, entry := range entries {
		if redisType, exists := storedTypes[string(entry.Key)]; exists && r.isOtherType(redisType) {
			retyped = append(retyped, entry)
		}
	}
	if len(retyped) > 0 {
		if err := r.checkKeyTypes(ctx, retyped); err != nil {
			return err
		}
	}
	if err := r.Expiry.AssignExpiry(entries); err != nil {
		return err
	}
	return writer.Write(ctx, entries, cache.WriteOptions{RegistryCommands: r.Registry.BuildAddCommands(entries)})
}
