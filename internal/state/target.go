package state

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/schedule"
)

// maxTargets bounds the records under one job name. The least recently written is dropped.
const maxTargets = 64

// Target is the set of keys that a record describes. Jobs files that share a
// Redis may each have a job of one name, with other keys or on another cache.
type Target struct {
	// KeyTemplate is the job's main key template. Empty matches any template: it
	// stands for a record from before targets, or for a job that is not in the file.
	KeyTemplate string `json:"key_template,omitempty"`
	// CacheIndex tells apart the caches that share a state Redis.
	CacheIndex int `json:"cache_index,omitempty"`
}

func (t Target) matches(other Target) bool {
	return t.CacheIndex == other.CacheIndex && (t.KeyTemplate == other.KeyTemplate || t.KeyTemplate == "" || other.KeyTemplate == "")
}

// selectTarget returns the record of target, with all others in OtherTargets.
func (r Record) selectTarget(target Target) Record {
	if r.Target == (Target{}) && len(r.OtherTargets) == 0 { // no record, or one from before targets
		r.Target = target
		return r
	}
	records := append([]Record{r}, r.OtherTargets...)
	records[0].OtherTargets = nil
	index := slices.IndexFunc(records, func(record Record) bool { return record.Target.matches(target) })
	if index < 0 {
		return Record{Target: target, Checkpoint: inheritCheckpoint(r.Checkpoint), OtherTargets: records[:min(len(records), maxTargets-1)]}
	}
	selected := records[index]
	selected.OtherTargets = slices.Delete(records, index, index+1)
	if target.KeyTemplate != "" {
		selected.Target = target
	}
	return selected
}

// inheritCheckpoint returns the first checkpoint of a new target. Past slots and windows
// are not counted as missed, and windows that have not ended are still due.
func inheritCheckpoint(checkpoint schedule.Checkpoint) schedule.Checkpoint {
	now := time.Now()
	checkpoint.Preloaded = slices.DeleteFunc(slices.Clone(checkpoint.Preloaded), func(w schedule.Window) bool { return w.End.After(now) })
	checkpoint.Verified, checkpoint.ToppedUp = nil, time.Time{}
	return checkpoint
}

// IsKeyTemplateNew reports whether the job was loaded into this cache only under other key templates.
func (r *Record) IsKeyTemplateNew() bool {
	return r.LastSuccess == nil && slices.ContainsFunc(r.OtherTargets, func(other Record) bool {
		return other.LastSuccess != nil && other.Target.CacheIndex == r.Target.CacheIndex
	})
}

// SetKeyTemplates sets, by job name, the key template whose record ReadJobRecord and RecordMirror return.
func (s *Store) SetKeyTemplates(keyTemplates map[string]string) { s.keyTemplates.Store(&keyTemplates) }

func (s *Store) getKeyTemplates() map[string]string { return *s.keyTemplates.Load() }

// ResolveTarget returns the target of keyTemplate on this store's cache.
func (s *Store) ResolveTarget(ctx context.Context, keyTemplate string) (Target, error) {
	cacheIndex, err := s.resolveCacheIndex(ctx)
	return Target{KeyTemplate: keyTemplate, CacheIndex: cacheIndex}, err
}

// ReadRecord returns the record of one target of a job.
func (s *Store) ReadRecord(ctx context.Context, job string, target Target) (Record, error) {
	record, _, err := s.records.readField(ctx, job)
	return record.selectTarget(target), err
}

// UpdateRecord changes the record of one target of a job atomically. It may
// call change more than once, and writes nothing if change fails.
func (s *Store) UpdateRecord(ctx context.Context, job string, target Target, change func(*Record) error) (Record, error) {
	return s.NewRecordUpdater(job).Update(ctx, target, change)
}

// RecordUpdater remembers a job's records as it last read or wrote them, so that an update
// takes one round trip unless another process has written since. It is not safe for concurrent use.
type RecordUpdater struct {
	records table[Record]
	job     string
	// lastText is nil if it is unknown.
	lastText *string
}

// NewRecordUpdater returns an updater that has read nothing yet.
func (s *Store) NewRecordUpdater(job string) *RecordUpdater {
	return &RecordUpdater{records: s.records, job: job}
}

// Prefetch reads the job's records for the next Update, which reports any error.
func (u *RecordUpdater) Prefetch(ctx context.Context) {
	if _, text, err := u.records.readField(ctx, u.job); err == nil {
		u.lastText = &text
	}
}

// Update is Store.UpdateRecord. The first call of change may get an outdated record, whose result is then discarded.
func (u *RecordUpdater) Update(ctx context.Context, target Target, change func(*Record) error) (record Record, err error) {
	record, u.lastText, err = u.records.updateFieldFrom(ctx, u.job, u.lastText, func(record *Record) error {
		*record = record.selectTarget(target)
		return change(record)
	})
	return record, err
}

// RecordMirror is a local copy of what ReadJobRecord returns for each job. It is not safe for concurrent use.
type RecordMirror struct {
	store      *Store
	mirror     *Mirror[Record]
	cacheIndex int
}

// NewRecordMirror returns an empty mirror.
func (s *Store) NewRecordMirror() *RecordMirror {
	return &RecordMirror{store: s, mirror: s.records.newMirror()}
}

// Sync updates the copy. It returns the jobs whose record changed, even with an error.
func (m *RecordMirror) Sync(ctx context.Context) (changedJobs []string, err error) {
	if changedJobs, err = m.mirror.Sync(ctx); err != nil {
		return changedJobs, err
	}
	cacheIndex, err := m.store.resolveCacheIndex(ctx)
	if err == nil && cacheIndex != m.cacheIndex {
		m.cacheIndex, changedJobs = cacheIndex, slices.AppendSeq(changedJobs, maps.Keys(m.mirror.rows))
	}
	return changedJobs, err
}

// Get returns the job's record as of the last Sync: an empty one if there was none.
func (m *RecordMirror) Get(job string) (Record, error) {
	stored := m.mirror.rows[job]
	return stored.value.selectTarget(Target{KeyTemplate: m.store.getKeyTemplates()[job], CacheIndex: m.cacheIndex}), stored.err
}
