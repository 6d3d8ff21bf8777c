package state

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/schedule"
)

// proof is written after the keys of a successful load, to a table on each shard of the cache. Redis replicates
// and persists writes in order, so a shard that has the proof has received the keys too.
type proof struct {
	Started time.Time `json:"started"`
	// ServerDigest identifies the masters at the end of the load. After a restart or a promotion the
	// proof may still exist, while later writes, such as the application's deletes, are lost.
	ServerDigest string `json:"server_digest"`
}

// UnmarshalJSON also reads an untargeted proof: only the start, in a field that is the job's name.
func (p *proof) UnmarshalJSON(data []byte) error {
	if bytes.HasPrefix(data, []byte(`"`)) {
		return p.Started.UnmarshalJSON(data)
	}
	type members proof
	return json.Unmarshal(data, (*members)(p))
}

const (
	// proofFieldSeparator is between the job's name and the key template. No name contains it.
	proofFieldSeparator = "\t"
	// untargetedServerField holds the ServerDigest of all untargeted proofs: that of the first read after the upgrade.
	untargetedServerField = proofFieldSeparator + "untargeted"
)

func formatProofField(job string, target Target) string {
	return job + proofFieldSeparator + target.KeyTemplate
}

type proofTable = table[proof]

// listShardTables returns the table with this name on each shard of client.
func listShardTables[T any](ctx context.Context, client *redisconn.Client, name string) (tables []table[T], err error) {
	if !client.IsCluster() {
		return []table[T]{{client, client.Names.BuildGlobalKey(name)}}, nil
	}
	slots, err := client.ListShardSlots(ctx)
	for _, slot := range slots {
		tables = append(tables, table[T]{client, client.Names.BuildKeyInSlot(slot, name)})
	}
	return tables, err
}

func (s *Store) listProofTables(ctx context.Context) ([]proofTable, error) {
	return listShardTables[proof](ctx, s.cache, "proofs")
}

// forEachShard calls visit for all tables at the same time.
func forEachShard[T any](tables []T, visit func(int, T) error) error {
	if len(tables) == 1 {
		return visit(0, tables[0])
	}
	var group errgroup.Group
	for i, t := range tables {
		group.Go(func() error { return visit(i, t) })
	}
	return group.Wait()
}

// DataLossDetector detects whether the cache lost data between the start of a load and its end.
type DataLossDetector struct {
	store     *Store
	job, term string
	target    Target
	tables    []proofTable
	// servers identifies the masters. A promoted replica or a restarted
	// server may have the marker of the load's start, but not all that followed.
	servers serverIDs
}

// getMarkerField starts with a brace so that mirrors skip it.
func (d *DataLossDetector) getMarkerField() string { return "{begun}" + d.job }

var setMarkerScript = redis.NewScript(`
redis.call('HDEL', KEYS[1], ARGV[1]) -- a delete first, to work at maxmemory
return redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])`)

// StartDataLossDetector writes a start marker to every shard.
func (s *Store) StartDataLossDetector(ctx context.Context, job string, target Target, term string) (d *DataLossDetector, err error) {
	d = &DataLossDetector{store: s, job: job, term: term, target: target}
	if d.tables, err = s.listProofTables(ctx); err != nil {
		return nil, err
	}
	// The load begins after both, so their order does not matter.
	var group errgroup.Group
	group.Go(func() (err error) {
		d.servers, err = s.readServerIDs(ctx)
		return err
	})
	err = forEachShard(d.tables, func(_ int, t proofTable) error {
		return s.cache.WrapError(setMarkerScript.Run(ctx, s.cache, []string{t.key}, d.getMarkerField(), term).Err())
	})
	if err := cmp.Or(group.Wait(), err); err != nil {
		return nil, err
	}
	return d, nil
}

// WriteProof writes the proof of the load that began at started, or fails with cache.ErrDataLost. It does not wait for the
// masters' IDs first: a proof that names a master which was replaced proves nothing.
func (d *DataLossDetector) WriteProof(ctx context.Context, started time.Time) error {
	var group errgroup.Group
	group.Go(func() error { return d.writeProofFor(ctx, started, d.servers) })
	servers, err := d.store.readServerIDs(ctx)
	writeErr := group.Wait()
	if err != nil || slices.Equal(servers, d.servers) {
		return cmp.Or(err, writeErr)
	}
	for _, id := range d.servers {
		if !slices.Contains(servers, id) {
			return cache.ErrDataLost
		}
	}
	return d.writeProofFor(ctx, started, servers) // a shard was added
}

func (d *DataLossDetector) writeProofFor(ctx context.Context, started time.Time, servers serverIDs) error {
	text, err := encodeValue(proof{started, computeDigest(servers...)})
	if err != nil {
		return err
	}
	return forEachShard(d.tables, func(_ int, t proofTable) error {
		hasMarker, err := t.writeField(ctx, precondition{d.getMarkerField(), d.term}, formatProofField(d.job, d.target), text)
		if err == nil && !hasMarker {
			return cache.ErrDataLost
		}
		return t.client.WrapError(err)
	})
}

// checkProof reports whether one shard, whose fields getProof returns, has the keys of the
// record's last successful load. The proof may be newer, since it is written before the record.
func checkProof(getProof func(field string) proof, job string, record Record, serverDigest string) bool {
	found := getProof(formatProofField(job, record.Target))
	if found.Started.IsZero() {
		found = proof{getProof(job).Started, cmp.Or(getProof(untargetedServerField).ServerDigest, serverDigest)}
	}
	return !found.Started.Before(record.LastSuccess.Started) && found.ServerDigest == serverDigest
}

// IsProven reports whether every shard has the keys of the record's last successful
// load, and no master has restarted or been promoted since.
func (s *Store) IsProven(ctx context.Context, job string, record Record) (bool, error) {
	if record.LastSuccess == nil {
		return false, nil
	}
	tables, err := s.listProofTables(ctx)
	if err != nil {
		return false, err
	}
	servers, err := s.readServerIDs(ctx)
	if err != nil {
		return false, err
	}
	proven := make([]bool, len(tables))
	err = forEachShard(tables, func(i int, t proofTable) (err error) {
		proven[i] = checkProof(func(field string) (found proof) {
			if err == nil {
				found, _, err = t.readField(ctx, field)
			}
			return found
		}, job, record, computeDigest(servers...))
		return err
	})
	return err == nil && !slices.Contains(proven, false), err
}

// ReadLoadTime returns the start of the load in the job's oldest proof on any shard, whether or not it is valid; zero if there is none.
func (s *Store) ReadLoadTime(ctx context.Context, job string, target Target) (loadTime time.Time, err error) {
	tables, err := s.listProofTables(ctx)
	for i := 0; i < len(tables) && err == nil; i++ {
		var found proof
		found, _, err = tables[i].readField(ctx, formatProofField(job, target))
		loadTime = schedule.MinTime(loadTime, found.Started)
	}
	return loadTime, err
}

// DeleteProof makes the job's last load unproven, so that a daemon heals the job.
func (s *Store) DeleteProof(ctx context.Context, job string, target Target) error {
	tables, err := s.listProofTables(ctx)
	if err != nil {
		return err
	}
	return forEachShard(tables, func(_ int, t proofTable) error {
		_, err := t.writeField(ctx, precondition{}, formatProofField(job, target), "")
		return t.client.WrapError(err)
	})
}

// topologyTTL is how long ProofMirror caches the list of a Cluster's shards.
const topologyTTL = 2 * time.Second

// ProofMirror mirrors the proofs of all jobs on all shards.
type ProofMirror struct {
	store          *Store
	shards         []*Mirror[proof]
	topologyReadAt time.Time

	servers       serverIDs
	serversReadAt time.Time
	// firstServerDigest is serverDigest as of the first Sync.
	serverDigest, firstServerDigest string
}

// NewProofMirror returns an empty mirror. Sync it after the records that are passed to IsProven.
func (s *Store) NewProofMirror() *ProofMirror { return &ProofMirror{store: s} }

// Sync updates the mirror. It returns the jobs whose proof changed, even with an error.
func (p *ProofMirror) Sync(ctx context.Context) (changedJobs []string, err error) {
	changedFields, err := p.syncShards(ctx)
	lastDigest := p.serverDigest
	if err == nil && (len(changedFields) > 0 || time.Since(p.serversReadAt) >= serverIDsTTL) {
		err = p.syncServers(ctx)
	}
	if err != nil {
		p.serversReadAt = time.Time{}
	}
	if p.serverDigest != lastDigest || slices.Contains(changedFields, untargetedServerField) {
		changedFields = append(changedFields, p.listFields()...)
	}
	hasUntargetedProof := false
	for _, field := range changedFields {
		job, _, isTargeted := strings.Cut(field, proofFieldSeparator)
		changedJobs, hasUntargetedProof = append(changedJobs, job), hasUntargetedProof || !isTargeted
	}
	if err == nil && hasUntargetedProof {
		err = p.bindUntargetedProofs(ctx)
	}
	return changedJobs, err
}

func (p *ProofMirror) syncShards(ctx context.Context) (changedFields []string, err error) {
	if time.Since(p.topologyReadAt) > topologyTTL {
		tables, err := p.store.listProofTables(ctx)
		if err != nil {
			return nil, err
		}
		p.topologyReadAt = time.Now()
		if !slices.EqualFunc(tables, p.shards, func(t proofTable, m *Mirror[proof]) bool { return t == m.table }) {
			changedFields, p.shards = p.listFields(), nil
			for _, t := range tables {
				p.shards = append(p.shards, t.newMirror())
			}
		}
	}
	byShard := make([][]string, len(p.shards))
	err = forEachShard(p.shards, func(i int, shard *Mirror[proof]) (err error) {
		byShard[i], err = shard.Sync(ctx)
		return err
	})
	return append(changedFields, slices.Concat(byShard...)...), err
}

func (p *ProofMirror) syncServers(ctx context.Context) error {
	servers, err := p.store.readServerIDs(ctx)
	if err != nil {
		return err
	}
	p.servers, p.serversReadAt, p.serverDigest = servers, time.Now(), computeDigest(servers...)
	p.firstServerDigest = cmp.Or(p.firstServerDigest, p.serverDigest)
	return nil
}

func (p *ProofMirror) listFields() (fields []string) {
	for _, shard := range p.shards {
		fields = slices.AppendSeq(fields, maps.Keys(shard.rows))
	}
	return fields
}

// bindUntargetedProofs sets untargetedServerField where it is missing, so that an upgrade
// reruns no job and the next restart is detected. The next Sync reads the field.
func (p *ProofMirror) bindUntargetedProofs(ctx context.Context) error {
	text, err := encodeValue(proof{ServerDigest: p.firstServerDigest})
	if err != nil {
		return err
	}
	return forEachShard(p.shards, func(_ int, shard *Mirror[proof]) error {
		if _, isBound := shard.rows[untargetedServerField]; isBound || len(shard.rows) == 0 {
			return nil
		}
		_, err := shard.table.writeField(ctx, precondition{untargetedServerField, ""}, untargetedServerField, text)
		if errors.As(err, new(redis.Error)) {
			return nil // a read-only user can still read the proofs
		}
		return p.store.cache.WrapError(err)
	})
}

// IsRestartCheckOff reports whether, as of the last Sync, the cache has no run_id.
// A restart from a snapshot that contains the proofs is then not detected.
func (p *ProofMirror) IsRestartCheckOff() bool { return p.serverDigest != "" && len(p.servers) == 0 }

// GetLoadTime is Store.ReadLoadTime as of the last Sync.
func (p *ProofMirror) GetLoadTime(job string, target Target) (loadTime time.Time) {
	for _, shard := range p.shards {
		loadTime = schedule.MinTime(loadTime, shard.rows[formatProofField(job, target)].value.Started)
	}
	return loadTime
}

// IsProven is Store.IsProven as of the last Sync. A proof that cannot be decoded counts as missing.
func (p *ProofMirror) IsProven(job string, record Record) bool {
	return record.LastSuccess != nil && !slices.ContainsFunc(p.shards, func(shard *Mirror[proof]) bool {
		return !checkProof(func(field string) proof { return shard.rows[field].value }, job, record, p.serverDigest)
	})
}
