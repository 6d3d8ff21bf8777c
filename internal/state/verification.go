package state

import (
	"context"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/jobs"
)

// Verification is the result of one verify. It contains no keys or other row data.
type Verification struct {
	Started time.Time `json:"started"`
	Ended   time.Time `json:"ended"`
	// Definition is the digest of the job that was verified.
	Definition string `json:"definition"`
	// EventParamsDigest is as in Run.
	EventParamsDigest string     `json:"event_params_digest,omitempty"`
	Check             jobs.Check `json:"check"`
	// KeyCount is the number of main keys that the query gave; 0 if only a sample was compared.
	KeyCount int64 `json:"keys,omitempty"`
	// IsSample is true if some keys were not compared.
	IsSample bool `json:"sample,omitempty"`
	IsRepair bool `json:"repair,omitempty"`
	// MinCoverage is the ratio of keys that had to be present.
	MinCoverage float64 `json:"min_coverage"`
	// WindowEnd is the end of the window that expiry times were compared with; zero if there was none.
	WindowEnd time.Time `json:"window_end,omitzero"`
	// ServerIDs identify the cache's masters when the verify started.
	ServerIDs []string `json:"servers,omitempty"`
}

// Verifications stores each job's latest Verification on every shard of the cache,
// so that a flush of any shard discards it together with the keys that it describes.
type Verifications struct{ Cache *redisconn.Client }

func (v Verifications) listTables(ctx context.Context) ([]table[Verification], error) {
	return listShardTables[Verification](ctx, v.Cache, "verifications")
}

// ReadServerIDs returns the sorted IDs of the cache's masters.
func (v Verifications) ReadServerIDs(ctx context.Context) ([]string, error) {
	return (&Store{cache: v.Cache}).readServerIDs(ctx)
}

// Save replaces the job's verification.
func (v Verifications) Save(ctx context.Context, jobName string, verification Verification) error {
	verification.Check.Examples = nil
	text, err := encodeValue(verification)
	if err != nil {
		return err
	}
	tables, err := v.listTables(ctx)
	if err != nil {
		return err
	}
	return forEachShard(tables, func(_ int, shardTable table[Verification]) error {
		_, err := shardTable.writeField(ctx, precondition{}, jobName, text)
		return v.Cache.WrapError(err)
	})
}

// ReadAll is VerificationMirror.ReadAll for a caller that does not poll.
func (v Verifications) ReadAll(ctx context.Context) (map[string]*Verification, error) {
	return (&VerificationMirror{Verifications: v}).ReadAll(ctx)
}

// VerificationMirror transfers only the verifications that changed since its last read. It is not safe for concurrent use.
type VerificationMirror struct {
	Verifications
	shards []*Mirror[Verification]
}

// ReadAll returns, by job name, the verifications that every shard has and that no restart
// or failover has followed. It skips those that cannot be decoded: the next verify replaces them.
func (v *VerificationMirror) ReadAll(ctx context.Context) (map[string]*Verification, error) {
	tables, err := v.listTables(ctx)
	if err != nil || len(tables) == 0 {
		return nil, err
	}
	if !slices.EqualFunc(tables, v.shards, func(t table[Verification], shard *Mirror[Verification]) bool { return t == shard.table }) {
		v.shards = nil
		for _, shardTable := range tables {
			v.shards = append(v.shards, shardTable.newMirror())
		}
	}
	shards := v.shards
	err = forEachShard(shards, func(_ int, shard *Mirror[Verification]) error {
		_, err := shard.Sync(ctx)
		return err
	})
	if err != nil || len(shards[0].rows) == 0 {
		return nil, err
	}
	currentIDs, err := v.ReadServerIDs(ctx)
	if err != nil {
		return nil, err
	}
	verifications := map[string]*Verification{}
	for jobName, stored := range shards[0].rows {
		differs := func(shard *Mirror[Verification]) bool { return shard.rows[jobName].text != stored.text }
		if stored.err == nil && slices.Equal(stored.value.ServerIDs, currentIDs) && !slices.ContainsFunc(shards, differs) {
			verifications[jobName] = &stored.value
		}
	}
	return verifications, nil
}
