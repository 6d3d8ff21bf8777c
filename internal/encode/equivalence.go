package encode

import (
	"math"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/preheat/preheat/jobs"
)

var (
	integerPattern    = regexp.MustCompile(`^-?\d+$`)
	decimalPattern    = regexp.MustCompile(`^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,4})?$`)
	arrayTokenPattern = regexp.MustCompile(`(?s)"(?:[^"\\]|\\.)*"|[{}]|[^,{}]+`)
	escapePattern     = regexp.MustCompile(`(?s)\\(.)`)

	// time.Parse accepts a fraction after the seconds of each layout.
	timeLayouts = []string{
		time.RFC3339, "2006-01-02T15:04:05", time.DateOnly, "2006-01-02T15:04:05Z07", "2006-01-02T15:04:05 Z0700",
		time.TimeOnly, "15:04:05Z07", "15:04:05Z07:00",
	}
)

// IsEquivalent reports whether stored holds the same data as expected, a value from this encoder, in the job's encoding. An
// application that fills a key after a miss uses its own field order, and its driver's types. It is false for JSON
// jobs, and is safe for concurrent use.
func (e *Encoder) IsEquivalent(stored string, expected []byte) bool {
	if e.serializer == nil {
		return false
	}
	storedValue, storedErr := e.serializer.decodeValue(stored)
	expectedValue, expectedErr := e.serializer.decodeValue(string(expected))
	if storedErr != nil || expectedErr != nil {
		return false
	}
	if e.shape.Type == jobs.Array {
		return storedValue.kind == listNode && slices.EqualFunc(expectedValue.items, storedValue.items, e.isEqualRow)
	}
	return e.isEqualRow(expectedValue, storedValue)
}

func (e *Encoder) isEqualRow(expected, stored *node) bool {
	if e.value != nil {
		return e.isEqualColumn(expected, stored, e.value.columnType)
	}
	return isEqualCollection(expected, stored, func(i int, item *node) bool {
		return e.isEqualColumn(expected.items[i], item, e.columns[i].columnType)
	})
}

// isEqualColumn also accepts an array, a document or a bytea as PostgreSQL's text, which is what some drivers return.
func (e *Encoder) isEqualColumn(expected, stored *node, columnType string) bool {
	scalarType, isArray := strings.CutPrefix(columnType, "_")
	if e.isEqualNode(expected, stored, scalarType) {
		return true
	}
	if isArray && stored.kind == stringNode {
		stored = parseArrayLiteral(stored.text)
	}
	switch {
	case isArray:
		return e.isEqualArray(expected, stored, scalarType)
	case columnType == "INTERVAL" && stored.kind == mapNode:
		return expected.kind == stringNode && isEqualInterval(expected.text, stored)
	case stored.kind != stringNode:
	case columnType == "BYTEA":
		return e.isEqualNode(expected, convertJSONString(stored.text, columnType), columnType)
	case isJSONType(columnType):
		document, err := parseJSON([]byte(stored.text), columnType)
		if err != nil {
			return false
		}
		// The round trip gives the document the forms that expected has.
		document, err = e.serializer.decodeValue(string(e.serializer.appendValue(nil, document)))
		return err == nil && e.isEqualNode(expected, document, columnType)
	}
	return false
}

// isEqualArray compares each element of an array of any dimensions as a column of scalarType.
func (e *Encoder) isEqualArray(expected, stored *node, scalarType string) bool {
	return expected.kind == listNode && isEqualCollection(expected, stored, func(i int, item *node) bool {
		if expected.items[i].kind == listNode && item.kind == listNode {
			return e.isEqualArray(expected.items[i], item, scalarType)
		}
		return e.isEqualColumn(expected.items[i], item, scalarType)
	})
}

// isEqualNode recurses only as deep as expected, so it terminates if stored has a cycle.
func (e *Encoder) isEqualNode(expected, stored *node, scalarType string) bool {
	switch {
	case expected.isCollection() || stored.isCollection():
		return isEqualCollection(expected, stored, func(i int, item *node) bool { return e.isEqualNode(expected.items[i], item, scalarType) })
	case expected.kind == nullNode || stored.kind == nullNode:
		return expected.kind == stored.kind
	case expected.kind == boolNode && stored.kind == stringNode && scalarType == "BOOL":
		return stored.text == expected.text[:1]
	case expected.kind == boolNode || stored.kind == boolNode:
		return expected.kind == stored.kind && expected.text == stored.text
	}
	switch scalarType {
	case "INT2", "INT4", "INT8", "NUMERIC":
		return isEqualDecimal(expected.text, stored.text)
	case "FLOAT4", "FLOAT8":
		return isEqualFloat(expected.text, stored.text)
	case "DATE", "TIME", "TIMETZ", "TIMESTAMP", "TIMESTAMPTZ":
		return expected.text == stored.text || e.isEqualTime(expected.text, stored.text)
	}
	if expected.kind == floatNode && stored.isNumber() {
		return isEqualFloat(expected.text, stored.text)
	}
	if expected.isNumber() && stored.isNumber() {
		return isEqualDecimal(expected.text, stored.text)
	}
	return expected.isNumber() == stored.isNumber() && expected.text == stored.text
}

// isEqualCollection calls isEqualItem with each index of expected and the stored item for it. The order of a map's
// entries is ignored.
func isEqualCollection(expected, stored *node, isEqualItem func(int, *node) bool) bool {
	if expected.kind != stored.kind || len(expected.items) != len(stored.items) {
		return false
	}
	storedItems := map[string]*node{}
	for i, name := range stored.names {
		storedItems[name] = stored.items[i]
	}
	for i, item := range stored.items {
		if expected.kind == mapNode {
			item = storedItems[expected.names[i]]
		}
		if item == nil || !isEqualItem(i, item) {
			return false
		}
	}
	return true
}

func isEqualDecimal(expected, stored string) bool {
	if expected == stored || !decimalPattern.MatchString(expected) || !decimalPattern.MatchString(stored) {
		return expected == stored
	}
	if len(stored) > maxArgumentLength {
		return false
	}
	expectedNumber, _ := new(big.Rat).SetString(expected)
	storedNumber, _ := new(big.Rat).SetString(stored)
	return expectedNumber.Cmp(storedNumber) == 0
}

func isEqualFloat(expected, stored string) bool {
	expectedNumber, _ := strconv.ParseFloat(expected, 64)
	storedNumber, err := strconv.ParseFloat(stored, 64)
	return err == nil && (expectedNumber == storedNumber || math.IsNaN(expectedNumber) && math.IsNaN(storedNumber))
}

func (e *Encoder) isEqualTime(expected, stored string) bool {
	expectedTime, isExpectedValid := parseTime(expected)
	storedTime, isStoredValid := parseTime(stored)
	// A JavaScript Date has no microseconds.
	return isExpectedValid && isStoredValid &&
		(storedTime.Equal(expectedTime) || e.shape.Encoding == jobs.Keyv && storedTime.Equal(expectedTime.Truncate(time.Millisecond)))
}

// parseTime reads a date, a time or both, in ISO 8601 or as PostgreSQL prints it. The default zone is UTC.
func parseTime(text string) (t time.Time, ok bool) {
	text = strings.Replace(text, " ", "T", 1)
	for _, layout := range timeLayouts {
		if t, err := time.Parse(layout, text); err == nil {
			return t, true
		}
	}
	return time.Time{}, false
}

// parseArrayLiteral converts text such as {a,"b c",NULL} to lists of strings. Other text gives a string.
func parseArrayLiteral(text string) *node {
	root := &node{}
	openLists := []*node{root}
	for _, token := range arrayTokenPattern.FindAllString(text, -1) {
		parent, item := openLists[len(openLists)-1], newStringNode(token)
		switch {
		case token == "}" && parent != root:
			openLists = openLists[:len(openLists)-1]
			continue
		case token == "{":
			item = &node{kind: listNode}
			openLists = append(openLists, item)
		case token == "NULL":
			item = &node{}
		case len(token) > 1 && token[0] == '"':
			item.text = escapePattern.ReplaceAllString(token[1:len(token)-1], "$1")
		}
		parent.items = append(parent.items, item)
	}
	if len(openLists) > 1 || len(root.items) != 1 || root.items[0].kind != listNode {
		return newStringNode(text)
	}
	return root.items[0]
}

// ResemblesValue reports false if stored, the text of a string key, cannot be a row of the job. Every encoding
// has the names of the columns. Half of them suffice, since an application may omit NULLs or predate a migration.
func (e *Encoder) ResemblesValue(stored string) bool {
	if e.shape.Type != jobs.String && e.shape.Type != jobs.Array {
		return true
	}
	matchCount := 0
	for _, name := range e.columnNames {
		if strings.Contains(stored, name) {
			matchCount++
		}
	}
	return 2*matchCount >= len(e.columnNames)
}
