package jobs

import "time"

// Result is what a run did. It is stored in the job's history, so fields are only ever added.
type Result struct {
	RowCount int64 `json:"rows"`
	// KeyCount counts the keys that hold the job's rows when the run ends.
	KeyCount int64 `json:"keys"`
	// WrittenCount counts the keys that the run changed in Redis.
	WrittenCount int64 `json:"written"`
	// DroppedCount counts the keys that settling deleted because their rows were changed or deleted.
	DroppedCount int64 `json:"dropped"`
	// RewrittenCount counts the keys that settling wrote again.
	RewrittenCount int64 `json:"rewritten,omitempty"`
	// PrunedCount counts the keys that a refresh deleted because their rows no longer exist.
	PrunedCount int64 `json:"pruned,omitempty"`
	// DeletionSamples are some of the keys that a dry run would have deleted. PrunedCount and DroppedCount count all of them.
	DeletionSamples []string `json:"deletion_samples,omitempty"`
	// RetiredKeys counts, by key template, the listed keys that the job wrote under a template other than its current one.
	RetiredKeys map[string]int64 `json:"retired_keys,omitempty"`
	// NullRowCount counts the rows that wrote nothing because their value is NULL.
	NullRowCount int64 `json:"null_rows,omitempty"`
	// RequestCount counts the rows that a request job requested, and FailedRequestCount those of them that failed.
	RequestCount       int64 `json:"requests,omitempty"`
	FailedRequestCount int64 `json:"failed_requests,omitempty"`
	// HasTimedOutBatch is true if a batch to a Cluster got no reply in time, so that it may still be applied.
	HasTimedOutBatch bool `json:"unanswered,omitempty"`
	// LoadSeconds is the time until the keys or the filter were live, before settling or catching up.
	LoadSeconds float64 `json:"load_seconds,omitempty"`
	// ExpiresFrom and ExpiresTo bound the expiry of the main keys; zero if they have none.
	ExpiresFrom time.Time    `json:"expires_from,omitzero"`
	ExpiresTo   time.Time    `json:"expires_to,omitzero"`
	Filter      *FilterStats `json:"filter,omitempty"`
	Check       *Check       `json:"check,omitempty"`
	// Samples are what a dry run would have written.
	Samples []Sample `json:"samples,omitempty"`
	// UncheckedReason, if not empty, says why the keys may be wrong although the run succeeded. It contains no row data.
	UncheckedReason string `json:"unchecked_reason,omitempty"`
	// KeyListLostAt is the effective time of the run that found the key list of a job that switches lost.
	// It is zero if there was no loss, or if a later switch has left no stale key outside the new list.
	KeyListLostAt time.Time `json:"key_list_lost_at,omitzero"`
	// Warnings are for the operator; the run still counts as successful.
	Warnings []string `json:"warnings,omitempty"`
}

// maxDeletionSamples bounds Result.DeletionSamples.
const maxDeletionSamples = 10

// AddDeletionSample adds key to DeletionSamples, unless that is full.
func (r *Result) AddDeletionSample(key string) {
	if len(r.DeletionSamples) < maxDeletionSamples {
		r.DeletionSamples = append(r.DeletionSamples, key)
	}
}

// Sample is one key or item of a dry run. Value is truncated for display.
type Sample struct {
	Key       string    `json:"key"`
	Value     string    `json:"value"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

// FilterStats describes a live bloom filter.
type FilterStats struct {
	Items    int64 `json:"items"`
	Capacity int64 `json:"capacity"`
	Bytes    int64 `json:"bytes"`
	// Fill is Items over Capacity.
	Fill      float64 `json:"fill"`
	ErrorRate float64 `json:"estimated_error_rate"`
}
