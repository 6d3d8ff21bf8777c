package encode

import (
	"encoding/binary"
	"slices"

	"github.com/preheat/preheat/internal/source"
)

// record holds the values that a job needs from each row. They are selected as one bytea, which the driver returns
// unconverted; separate columns would each be allocated and parsed.
type record struct {
	expressions []string
	// values are those of the current row; nil is NULL.
	values [][]byte
}

// field is one rendering of one column.
type field struct {
	column string
	index  int
	append appender
	// columnType is source.Column.Type.
	columnType string
}

// addField adds a value to the record, unless it is there already.
func (r *record) addField(column source.Column, getRendering func(source.Column) rendering) field {
	rendering := getRendering(column)
	index := slices.Index(r.expressions, rendering.sql)
	if index < 0 {
		index = len(r.expressions)
		r.expressions, r.values = append(r.expressions, rendering.sql), append(r.values, nil)
	}
	return field{column.Name, index, rendering.append, column.Type}
}

// decodeRow parses the binary record format: a count, then each value's type OID, length and bytes.
func (r *record) decodeRow(row []byte) {
	row = row[4:]
	for i := range r.values {
		size := int32(binary.BigEndian.Uint32(row[4:]))
		if row = row[8:]; size < 0 {
			r.values[i] = nil
		} else {
			r.values[i], row = row[:size], row[size:]
		}
	}
}

func (r *record) isNull(f field) bool { return r.values[f.index] == nil }

func (r *record) renderField(dst []byte, f field) []byte { return f.append(dst, r.values[f.index]) }

func (r *record) renderJSON(dst []byte, f field) []byte {
	if r.isNull(f) {
		return append(dst, "null"...)
	}
	return r.renderField(dst, f)
}
