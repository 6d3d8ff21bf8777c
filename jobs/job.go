package jobs

import (
	"time"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/schedule"
)

// Job is one entry of `jobs`. Exactly one of the kinds, from Warmup on, is set.
type Job struct {
	Name string
	// Line is where the job starts in the file.
	Line int
	// Database is a key of Config.Databases.
	Database string
	// Query is one statement, without its closing semicolon.
	Query string
	// Params are bound as $1, $2 and so on.
	Params []Param
	// declaredParams are those of the file, in a copy whose Params are bound for a run; otherwise nil.
	declaredParams []Param
	// RowSecurity accepts that row-level security policies hide rows from the query.
	RowSecurity bool
	Triggers    schedule.Triggers
	// Location is the zone of the job's times: its own, or else the file's.
	Location *time.Location
	// Rate bounds the rows a second; 0 means no bound.
	Rate     int
	Timeout  time.Duration
	Priority int
	// Backoff throttles the job while Redis latency is high.
	Backoff bool
	// VerifyBefore is how long before each window the daemon verifies; 0 means never.
	VerifyBefore time.Duration
	// Follow is nil unless the keys are updated after each commit.
	Follow *Follow

	Warmup  *Warmup
	Refresh *Refresh
	Bloom   *Bloom
	Spread  *Spread
	Request *Request
	Counter *Counter
}

// Lifetime is how long a key lives: TTL plus an offset in [0, Jitter).
type Lifetime struct {
	TTL    time.Duration
	Jitter time.Duration
}

// Warmup writes keys that expire.
type Warmup struct {
	Shape
	Lifetime
	Settle    bool
	Overwrite bool
	// SharedKeys permits a warm-up on another database to write the same keys.
	SharedKeys bool
}

// Refresh writes keys that never expire.
type Refresh struct {
	Shape
	// MaxShrink is the ratio by which the result may shrink since the last good run, from 0 to 1.
	MaxShrink float64
	// Logical wraps each value with its own expiry time; nil means no wrapping.
	Logical *Logical
}

// Logical describes the envelope of `logical_ttl`.
type Logical struct {
	Lifetime
	DataField   string
	ExpireField string
}

// Type is the shape of a value in Redis.
type Type string

// The types of value. Array is a string that holds a JSON array of a key's rows.
const (
	String Type = "string"
	Hash   Type = "hash"
	Set    Type = "set"
	List   Type = "list"
	ZSet   Type = "zset"
	Array  Type = "array"
)

// Shape defines how rows become keys and values.
type Shape struct {
	Key  format.Template
	Type Type
	// Encoding is empty for JSON.
	Encoding Encoding
	// Value is the column of `value:` or `member:`; empty means the row, restricted to Columns.
	Value string
	// Field is the column that names a hash's fields; empty means one field a column.
	Field string
	// Score is the column that orders a zset.
	Score string
	// Columns are what a row's value holds; empty means all.
	Columns []string
	Backup  *Backup
	// Null is what a string key holds when its Value column is NULL; nil means no key.
	Null *NullMarker
}

// Backup is a second, longer-lived copy of each key.
type Backup struct {
	Key format.Template
	Lifetime
}

// NullMarker caches "known not to exist".
type NullMarker struct {
	Text string
	Lifetime
	// LastsUntilNextRun makes Lifetime a minimum. It is true for a refresh job that does not set null_ttl.
	LastsUntilNextRun bool
}

// Format is how a bloom filter is stored.
type Format string

// The formats of a bloom filter.
const (
	RedisBloom Format = "redisbloom"
	Bitmap     Format = "bitmap"
)

// Bloom rebuilds a filter from a full scan.
type Bloom struct {
	Key    string
	Format Format
	// Item renders an ID; nil means the query's one column.
	Item      *format.Template
	ErrorRate float64
	// Capacity is the number of IDs to size for; 0 means size from the scan.
	Capacity  int64
	MaxShrink float64
	// Since is a column that increases with new rows; empty means none.
	Since string
	// Overlap and OverlapCount say how far back from the highest Since value a
	// catch-up starts, for a column of times and of numbers.
	Overlap      time.Duration
	OverlapCount int64
	// TopUp is how often new IDs are added between rebuilds; 0 means never.
	TopUp time.Duration
}

// Spread flattens expiry cliffs in keys that applications wrote.
type Spread struct {
	Match string
	Over  time.Duration
	// Extend is how much later a key may expire; 0 means only earlier.
	Extend time.Duration
	// Limit is the expiries a second above which an interval can be a cliff.
	Limit int
}

// Shape returns how the job's rows become keys, or nil for a bloom or spread job.
func (j *Job) Shape() *Shape {
	switch {
	case j.Warmup != nil:
		return &j.Warmup.Shape
	case j.Refresh != nil:
		return &j.Refresh.Shape
	}
	return nil
}

// Templates returns the templates of the job's keys: the main one, then the backup's.
func (j *Job) Templates() []format.Template {
	shape := j.Shape()
	switch {
	case j.Counter != nil:
		return []format.Template{j.Counter.Key}
	case shape == nil:
		return nil
	case shape.Backup == nil:
		return []format.Template{shape.Key}
	}
	return []format.Template{shape.Key, shape.Backup.Key}
}

// MatchesKey reports whether key matches one of the job's key templates, or is its filter's key.
func (j *Job) MatchesKey(key string) bool {
	for _, template := range j.Templates() {
		if template.Matches(key) {
			return true
		}
	}
	return j.Bloom != nil && j.Bloom.Key == key
}

// GetKeyTemplate returns the text that distinguishes the job's keys from those of another job with its name. It
// is empty for a job that has only a name, such as one that was removed from the file.
func (j *Job) GetKeyTemplate() string {
	switch {
	case j.Shape() != nil:
		return j.Shape().Key.String()
	case j.Bloom != nil:
		return j.Bloom.Key
	case j.Spread != nil:
		return j.Spread.Match
	case j.Request != nil && j.Request.Key != nil:
		return j.Request.Key.String()
	case j.Request != nil:
		return "(requests)" // the URL may hold a secret
	case j.Counter != nil:
		return j.Counter.Key.String()
	}
	return ""
}

// HasOwnKeys is false for a job that has no query and changes only the keys of applications.
func (j *Job) HasOwnKeys() bool { return j.Spread == nil }

// HasCheckableKeys is false for a job that warms a cache that preheat cannot read.
func (j *Job) HasCheckableKeys() bool { return j.Request == nil || j.Request.Key != nil }

// IsSettlingEnabled reports whether a run reads the query again, to detect rows that changed meanwhile.
func (j *Job) IsSettlingEnabled() bool {
	return j.Refresh != nil || j.Warmup != nil && j.Warmup.Settle && j.Warmup.Overwrite
}

// IsSeeded is true for an `overwrite: false` job, whose keys the application changes and deletes.
func (j *Job) IsSeeded() bool { return j.Warmup != nil && !j.Warmup.Overwrite }
