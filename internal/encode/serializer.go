package encode

import (
	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// serializer is an encoding other than JSON. It is stateless.
type serializer interface {
	// appendValue appends the complete value of a key.
	appendValue(dst []byte, value *node) []byte
	// appendNode appends a part of a value.
	appendNode(dst []byte, value *node) []byte
	// decodeValue parses a value from any writer. It never executes anything.
	decodeValue(stored string) (*node, error)
}

var serializers = map[jobs.Encoding]serializer{
	jobs.MessagePack: msgpackSerializer{},
	jobs.Django:      djangoSerializer{},
	jobs.Laravel:     laravelSerializer{},
	jobs.Keyv:        keyvSerializer{},
}

// renderForSerializer selects the form of a column that buildFieldNode reads.
func (e *Encoder) renderForSerializer(column source.Column) rendering {
	switch {
	case column.Type == "BYTEA":
		return renderAsBytes(column)
	case column.Type == "INTERVAL" && e.shape.Encoding == jobs.Django:
		return rendering{column.Ref(), newQuotingAppender(appendTimedelta)}
	}
	return renderAsJSON(column)
}

// buildRowNode returns the `value:` column of the current row, or else a map of its columns.
func (e *Encoder) buildRowNode() *node {
	if e.value != nil {
		return e.buildFieldNode(*e.value)
	}
	row := &node{kind: mapNode, names: e.columnNames, items: make([]*node, len(e.columns))}
	for i, f := range e.columns {
		row.items[i] = e.buildFieldNode(f)
	}
	return row
}

func (e *Encoder) buildFieldNode(f field) *node {
	if e.record.isNull(f) {
		return &node{}
	}
	if e.extra = e.record.renderField(e.extra[:0], f); f.columnType == "BYTEA" {
		return &node{kind: bytesNode, text: string(e.extra)}
	}
	value, err := parseJSON(e.extra, f.columnType)
	if err != nil { // a document that is nested deeper than any framework reads
		return newStringNode(string(e.extra))
	}
	return value
}

// serializeGroup returns the value of a group whose elements are serialized rows.
func serializeGroup(g *Group) []byte {
	list := &node{kind: listNode, items: make([]*node, 0, g.rowCount)}
	for element := range (cache.Value{Data: g.data}).IterateElements() {
		list.items = append(list.items, &node{kind: serializedNode, text: string(element.Name)})
	}
	return g.serializer.appendValue(nil, list)
}
