package source

import (
	"context"
	"encoding/binary"
)

// A row's version is a digest, computed by PostgreSQL, that changes when the row does. SelectRows
// appends it to each row, and after it a hash of the column by which the range is defined.
const (
	VersionBytes   = 8
	rangeHashBytes = 4
)

// CutVersion splits a row of SelectRows into its record and its version.
func CutVersion(row []byte) (record []byte, version uint64) {
	recordLength := len(row) - VersionBytes - rangeHashBytes
	return row[:recordLength], binary.BigEndian.Uint64(row[recordLength:])
}

// GetRangeHash returns the share of a row of SelectRows in its range's checksum.
func GetRangeHash(row []byte) int64 {
	return int64(int32(binary.BigEndian.Uint32(row[len(row)-rangeHashBytes:])))
}

// ReadChecksum returns a sum that changes when a row enters or leaves a range.
func (db *DB) ReadChecksum(ctx context.Context, query Query, r Range) (int64, error) {
	return ReadValue[int64](ctx, db, query.Narrow(r).Select("coalesce(sum("+r.buildHash()+"), 0)", ""))
}

func (r Range) buildHash() string {
	switch {
	case r.Column.Name == "" || r.IsNull:
		return "0"
	case r.Column.IsInteger():
		return "hashint8(" + r.Column.Ref() + ")"
	case r.Column.Type == "UUID":
		return "uuid_hash(" + r.Column.Ref() + ")"
	}
	return "hashtext(" + r.Column.CastToText() + ` COLLATE "C")`
}

// VersionedQuery selects a query's rows with their versions, or the versions alone.
type VersionedQuery struct {
	query Query
	// HasTupleVersion is true if each row is computed from one row of each table. Other queries hash each encoded row.
	HasTupleVersion bool
}

// AddVersions returns plan's query with the cheapest version that is right for it.
func (db *DB) AddVersions(ctx context.Context, plan Plan) (VersionedQuery, error) {
	query, hasTupleVersion, err := db.addTupleVersion(ctx, plan)
	if !hasTupleVersion {
		query = plan.query
	}
	return VersionedQuery{query, hasTupleVersion}, err
}

// SelectRows selects one bytea for each row of a range, which starts with that of recordList.
func (v VersionedQuery) SelectRows(r Range, recordList string) Query {
	if v.HasTupleVersion {
		return v.query.Narrow(r).Select(recordList+" || (int8send(q.preheat_version) || int4send("+r.buildHash()+"))", "")
	}
	// OFFSET 0 has the record computed once.
	return v.query.Narrow(r).Select(recordList+" AS record, "+r.buildHash()+" AS hash", "OFFSET 0").
		Select("q.record || ("+buildRecordVersion("q.record")+" || int4send(q.hash))", "")
}

// SelectVersions selects one bytea of the versions of all rows of a range.
func (v VersionedQuery) SelectVersions(r Range, recordList string) Query {
	version := "int8send(q.preheat_version)"
	if !v.HasTupleVersion {
		version = buildRecordVersion(recordList)
	}
	return v.query.Narrow(r).Select("coalesce(string_agg("+version+", ''), '')", "")
}

// buildRecordVersion wraps the record in an array, since before PostgreSQL 18 no hash function takes a bytea.
func buildRecordVersion(record string) string {
	return "int8send(hash_array_extended(ARRAY[" + record + "], 0))"
}
