package state

import (
	"context"
	"time"
)

// QueryCheck is the result of a daemon's check of one job's query. It contains no row data.
type QueryCheck struct {
	CheckedAt time.Time `json:"checked_at"`
	// Definition is the digest of the job that was checked.
	Definition string `json:"definition"`
	// Error is the category of the error; empty if the check passed.
	Error string `json:"error,omitempty"`
	// IsInconclusive is true if Error says nothing about the query, such as a timeout.
	IsInconclusive bool `json:"inconclusive,omitempty"`
	// IsForLaterWindow is true if Error is from the params of a later event, and those of the current window passed.
	IsForLaterWindow bool `json:"later_window,omitempty"`
	// ColumnsDigest is that of the query's columns at the last check that passed, and ColumnsChangedAt is when a check found other ones.
	ColumnsDigest    uint64    `json:"columns,omitempty,string"`
	ColumnsChangedAt time.Time `json:"columns_changed_at,omitzero"`
}

// HasFailed reports whether the check found the query invalid.
func (c QueryCheck) HasFailed() bool { return c.Error != "" && !c.IsInconclusive }

func (s *Store) getQueryCheckTable() table[QueryCheck] {
	return table[QueryCheck]{s.client, s.client.Names.BuildGlobalKey("query-checks")}
}

// WriteQueryCheck replaces the job's query check.
func (s *Store) WriteQueryCheck(ctx context.Context, jobName string, check QueryCheck) error {
	text, err := encodeValue(check)
	if err != nil {
		return err
	}
	_, err = s.getQueryCheckTable().writeField(ctx, precondition{}, jobName, text)
	return s.client.WrapError(err)
}

// QueryCheckMirror is a local copy of each job's latest query check. It is not safe for concurrent use.
type QueryCheckMirror struct{ *Mirror[QueryCheck] }

// NewQueryCheckMirror returns an empty mirror.
func (s *Store) NewQueryCheckMirror() QueryCheckMirror {
	return QueryCheckMirror{s.getQueryCheckTable().newMirror()}
}

// GetCheck returns the job's check as of the last Sync; nil if there is none, or it cannot be decoded.
func (m QueryCheckMirror) GetCheck(jobName string) *QueryCheck {
	if stored, found := m.rows[jobName]; found && stored.err == nil {
		return &stored.value
	}
	return nil
}
