package source

import (
	"bytes"
	"context"
	"database/sql"
	"database/sql/driver"
	"encoding/binary"
	"fmt"
	"math"
	"strconv"
)

// maxPackedBytes bounds the memory of one PackedIDs.
const maxPackedBytes = 8 << 20

// PackedIDs holds one column of many rows. The server aggregates them into one value, which costs both sides far less than
// a message for each row.
type PackedIDs struct {
	Count int
	// Data has the IDs of width bytes each, or of any length and separated by line breaks if width is 0.
	Data  []byte
	width int
}

const (
	packedIntegerWidth = 8
	packedUUIDWidth    = 16
)

// ReadPackedIDs returns the lowest IDs of a range of query, at most maxRowCount, and the part of r that they cover. So one
// scan of the index gives both the IDs and the next range's bound. isPacked is false, and the caller must read row by row,
// for more than maxPackedBytes, for NULLs or a line break, if one ID has more than maxRowCount rows, and for types other
// than integers, uuid, text and varchar. Equal IDs must have equal bytes.
func (db *DB) ReadPackedIDs(ctx context.Context, query Query, r Range, maxRowCount int) (ids PackedIDs, covered Range, isPacked bool, err error) {
	column := r.Column
	var list string
	switch {
	case r.IsNull:
		return ids, r, false, nil
	case column.IsInteger():
		list, ids.width = "0, string_agg(int8send(%s), NULL)", packedIntegerWidth
	case column.Type == "UUID":
		list, ids.width = "0, string_agg(uuid_send(%s), NULL)", packedUUIDWidth
	case column.Type == "TEXT", column.Type == "VARCHAR":
		list = `count(*), convert_to(string_agg(%s, E'\n'), 'UTF8')`
	default:
		return ids, r, false, nil
	}
	// The aggregate keeps its input's order. The extra row shows whether the range continues.
	query = query.Narrow(r).Select(column.Ref(), fmt.Sprint("ORDER BY 1 LIMIT ", maxRowCount+1)).
		Select(fmt.Sprintf(list, column.Ref()), "").
		Select(fmt.Sprintf("text_count, CASE WHEN coalesce(length(data), 0) <= %d THEN coalesce(data, '') END", maxPackedBytes), "(text_count, data)")
	err = db.Read(ctx, query, func(row []driver.Value) error {
		var data []byte
		data, isPacked = row[1].([]byte)
		if ids.Count, ids.Data = int(row[0].(int64)), bytes.Clone(data); ids.width > 0 {
			ids.Count = len(data) / ids.width
		} else if ids.Count > 0 && bytes.Count(data, []byte{'\n'}) != ids.Count-1 {
			isPacked = false
		}
		return nil
	})
	if err != nil || !isPacked || ids.Count <= maxRowCount {
		return ids, r, isPacked && err == nil, err
	}
	// Further rows may have the highest ID, so all of its rows are left to the next range.
	_, highest := ids.cutLast()
	for ids.Count > 0 {
		rest, last := ids.cutLast()
		if !bytes.Equal(last, highest) {
			upper, _ := (&PackedIDs{Count: 1, Data: last, width: ids.width}).AppendNext(nil)
			r.Upper = sql.Null[string]{V: string(upper), Valid: true}
			return ids, r, true, nil
		}
		ids = rest
	}
	return ids, r, false, nil
}

// cutLast splits off the last ID. Count must be positive.
func (ids PackedIDs) cutLast() (rest PackedIDs, last []byte) {
	start := len(ids.Data) - ids.width
	end := start
	if ids.width == 0 {
		start = bytes.LastIndexByte(ids.Data, '\n') + 1
		end = max(start-1, 0)
	}
	return PackedIDs{Count: ids.Count - 1, Data: ids.Data[:end], width: ids.width}, ids.Data[start:]
}

// AppendNext removes the first ID, and appends its Column.Text to text. Count must be positive. integer is the ID's value,
// or math.MinInt64 if it is of another type.
func (ids *PackedIDs) AppendNext(text []byte) (_ []byte, integer int64) {
	ids.Count--
	id := ids.Data[:ids.width]
	ids.Data = ids.Data[ids.width:]
	switch ids.width {
	case packedIntegerWidth:
		integer = int64(binary.BigEndian.Uint64(id))
		return strconv.AppendInt(text, integer, 10), integer
	case packedUUIDWidth:
		return AppendUUID(text, id), math.MinInt64
	}
	id, ids.Data, _ = bytes.Cut(ids.Data, []byte{'\n'})
	return append(text, id...), math.MinInt64
}
