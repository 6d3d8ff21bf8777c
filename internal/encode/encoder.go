// Package encode turns the rows of a query into keys and values.
package encode

import (
	"fmt"
	"slices"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// Encoder renders one row at a time, the one last passed to SetRow.
type Encoder struct {
	shape       *jobs.Shape
	record      record
	key, backup template
	// Either value is set, or the value is made of columns, each with a label.
	value   *field
	columns []field
	labels  [][]byte
	name    *field
	score   *field
	// nullMarker is nil unless a stored value could equal the job's null_marker.
	nullMarker *jobs.NullMarker
	// serializer is nil for JSON. It labels columns with columnNames.
	serializer  serializer
	columnNames []string

	scratch, extra []byte
}

type template struct {
	literals []string
	fields   []field
}

// New checks a shape against the query's columns. With isJSONOnly, a `value:` is rendered as JSON too.
func New(shape *jobs.Shape, columns source.Columns, isJSONOnly bool) (*Encoder, error) {
	e := &Encoder{shape: shape, serializer: serializers[shape.Encoding]}
	var err error
	if e.key, err = e.resolveTemplate("key", shape.Key, columns); err != nil {
		return nil, err
	}
	if shape.Backup != nil {
		if e.backup, err = e.resolveTemplate("backup key", shape.Backup.Key, columns); err != nil {
			return nil, err
		}
	}
	if e.name, err = e.resolveField("field", shape.Field, columns, trimPadding(renderAsBytes)); err != nil {
		return nil, err
	}
	if e.score, err = e.resolveField("score", shape.Score, columns, renderAsScore); err != nil {
		return nil, err
	}
	if err := checkScoreType(e.score); err != nil {
		return nil, err
	}
	getRendering := renderAsBytes
	switch {
	case e.serializer != nil:
		getRendering = e.renderForSerializer
	case isJSONOnly || shape.Type == jobs.Array:
		getRendering = renderAsJSON
	case shape.Type == jobs.Set || shape.Type == jobs.ZSet || shape.Type == jobs.List:
		getRendering = trimPadding(renderAsBytes)
	}
	if !isJSONOnly { // a value inside an envelope is never mistaken for the marker
		e.nullMarker = shape.Null
	}
	if e.value, err = e.resolveField("value", shape.Value, columns, getRendering); err != nil {
		return nil, err
	}
	if e.value == nil || e.isRowHash() {
		err = e.chooseColumns(columns)
	}
	return e, err
}

// resolveField returns nil for a setting that names no column.
func (e *Encoder) resolveField(setting, name string, columns source.Columns, getRendering func(source.Column) rendering) (*field, error) {
	if name == "" {
		return nil, nil
	}
	column, err := columns.Find(name)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", setting, err)
	}
	return new(e.record.addField(column, getRendering)), nil
}

func (e *Encoder) resolveTemplate(setting string, from format.Template, columns source.Columns) (template, error) {
	t := template{literals: from.Literals}
	if err := from.CheckPlaceholders(columns.ListNames()); err != nil {
		return t, fmt.Errorf("%s: %w", setting, err)
	}
	for _, name := range from.Columns {
		f, err := e.resolveField(fmt.Sprintf("%s %q", setting, from), name, columns, trimPadding(renderAsText))
		if err != nil {
			return t, err
		}
		t.fields = append(t.fields, *f)
	}
	return t, nil
}

func (e *Encoder) chooseColumns(columns source.Columns) error {
	names := e.shape.Columns
	if len(names) == 0 {
		names = columns.ListNames()
	}
	getRendering := renderAsJSON
	if e.isRowHash() {
		getRendering = renderAsBytes
	} else if e.serializer != nil {
		getRendering = e.renderForSerializer
	}
	for i, name := range names {
		f, err := e.resolveField("columns", name, columns, getRendering)
		if err != nil {
			return err
		}
		label := []byte(f.column)
		if !e.isRowHash() {
			label = append(format.AppendJSONString(slices.Repeat([]byte{','}, min(i, 1)), label), ':')
		}
		e.columns, e.labels, e.columnNames = append(e.columns, *f), append(e.labels, label), append(e.columnNames, f.column)
	}
	return nil
}

func (e *Encoder) isRowHash() bool { return e.shape.Type == jobs.Hash && e.name == nil }

// IsGrouped reports whether several rows form one key, so that they must be collected in a Group.
func (e *Encoder) IsGrouped() bool { return e.shape.Type != jobs.String && !e.isRowHash() }

// BuildSelectList returns the select list whose single value SetRow takes.
func (e *Encoder) BuildSelectList() string { return source.BuildRecordList(e.record.expressions) }

// SetRow makes row the current row.
func (e *Encoder) SetRow(row []byte) { e.record.decodeRow(row) }

// AppendKey appends the row's main or backup key.
func (e *Encoder) AppendKey(dst []byte, role cache.Role) ([]byte, error) {
	t := &e.key
	if role == cache.Backup {
		t = &e.backup
	}
	for i, f := range t.fields {
		if e.record.isNull(f) {
			return nil, fmt.Errorf("column %q is NULL in a row, and is part of the key; leave such rows out, or use COALESCE", f.column)
		}
		dst = e.record.renderField(append(dst, t.literals[i]...), f)
	}
	return append(dst, t.literals[len(t.fields)]...), nil
}

// IsNull reports whether the row has nothing to store.
func (e *Encoder) IsNull() bool {
	if e.isRowHash() {
		return !slices.ContainsFunc(e.columns, func(f field) bool { return !e.record.isNull(f) })
	}
	return e.value != nil && e.record.isNull(*e.value)
}

// CheckNullMarker fails if the row's value equals the job's null_marker, which readers take for a missing row.
func (e *Encoder) CheckNullMarker(key []byte) error {
	if e.nullMarker == nil || e.IsNull() {
		return nil
	}
	if e.scratch = e.appendContent(e.scratch[:0]); string(e.scratch) != e.nullMarker.Text {
		return nil
	}
	return fmt.Errorf("the value of key %.200q equals null_marker, so readers would treat its row as missing; "+
		"choose a null_marker that no row has, or turn that value into NULL with NULLIF", key)
}

// BuildValue renders the current row into dst, for a job that is not IsGrouped.
func (e *Encoder) BuildValue(dst []byte) cache.Value {
	if e.serializer != nil {
		return cache.Value{Type: jobs.String, Data: e.serializer.appendValue(dst, e.buildRowNode())}
	}
	if !e.isRowHash() {
		return cache.Value{Type: jobs.String, Data: e.appendContent(dst)}
	}
	value := cache.Value{Type: jobs.Hash, Data: dst}
	for i, f := range e.columns {
		if !e.record.isNull(f) {
			e.scratch = e.record.renderField(e.scratch[:0], f)
			value.Data, value.Count = cache.AppendElement(value.Data, e.labels[i], e.scratch), value.Count+1
		}
	}
	return value
}

// appendContent appends the `value:` column, or else the row as JSON.
func (e *Encoder) appendContent(dst []byte) []byte {
	if e.value != nil {
		return e.record.renderField(dst, *e.value)
	}
	dst = append(dst, '{')
	for i, f := range e.columns {
		dst = e.record.renderJSON(append(dst, e.labels[i]...), f)
	}
	return append(dst, '}')
}

// buildElement renders a row that is part of a collection. It is valid until the next call.
func (e *Encoder) buildElement(g *Group) (cache.Element, error) {
	e.scratch = e.appendContent(e.scratch[:0])
	for _, f := range [...]*field{e.name, e.score} {
		if f != nil && e.record.isNull(*f) {
			return cache.Element{}, fmt.Errorf("column %q is NULL in a row; leave such rows out, or use COALESCE", f.column)
		}
	}
	element := cache.Element{Name: e.scratch}
	if e.name != nil {
		e.extra = e.record.renderField(e.extra[:0], *e.name)
		return cache.Element{Name: e.extra, Extra: e.scratch}, nil
	}
	var err error
	if e.score != nil {
		element.Extra, err = e.renderScore(g)
	}
	return element, err
}
