package load

import (
	"iter"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/preheat/preheat/internal/load/keyset"
	"github.com/preheat/preheat/internal/source"
)

// maxLookups is the number of keys above which a full scan is faster than a filtered query.
const maxLookups = 50_000

// Selection is a subset of a job's keys. The zero value is empty.
type Selection struct {
	// namedKeys are the keys as an operator gave them, or nil. Such a key is deleted if it has no row, even if the job did not write it.
	namedKeys []string

	keys *keyset.Set
	// predicate, if not nil, accepts keyCount of the keys by their ID.
	predicate func(id int) bool
	keyCount  int
}

// selectKeys returns a view of the indexed keys that predicate accepts.
func (x *KeyIndex) selectKeys(predicate func(id int) bool) *Selection {
	s := &Selection{keys: &x.keys, predicate: predicate}
	for range s.iterateKeys() {
		s.keyCount++
	}
	return s
}

// Add adds a key.
func (s *Selection) Add(key []byte) {
	if s.keys == nil {
		s.keys = &keyset.Set{}
	}
	_, _, _ = s.keys.Add(key) // callers add far less than fills the set
	s.keyCount = s.keys.Len()
}

// Len returns the number of keys.
func (s *Selection) Len() int { return s.keyCount }

func (s *Selection) containsKey(key []byte) bool {
	if s.keys == nil {
		return false
	}
	id, found := s.keys.Find(key)
	return found && (s.predicate == nil || s.predicate(id))
}

func (s *Selection) iterateKeys() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for id := 0; s.keys != nil && id < s.keys.Len(); id++ {
			if (s.predicate == nil || s.predicate(id)) && !yield(s.keys.GetMember(id)) {
				return
			}
		}
	}
}

// lookupTypes print in a way that reads back as an equal value.
var lookupTypes = []string{"INT2", "INT4", "INT8", "TEXT", "VARCHAR", "UUID"}

// findFirstColumn returns the first column of the job's keys, if its value can be read back from a key.
func (l *Loader) findFirstColumn() (source.Column, bool) {
	names := l.shape.Key.Columns
	if len(names) == 0 || (l.shape.Backup != nil && !slices.Equal(l.shape.Backup.Key.Columns, names)) {
		return source.Column{}, false
	}
	column, _ := l.columns.Find(names[0])
	return column, slices.Contains(lookupTypes, column.Type)
}

// findLookupColumn is findFirstColumn, except where row order matters: another plan could break ties in another way.
func (l *Loader) findLookupColumn() (source.Column, bool) {
	column, isFound := l.findFirstColumn()
	return column, isFound && !l.encoder.IsOrdered()
}

// listLookupValues returns the values of the lookup column that select at least the rows of scan.Only.
// It reports false if the scan needs all rows.
func (l *Loader) listLookupValues(scan Scan) (values []string, canLookUp bool) {
	column, canLookUp := l.findLookupColumn()
	if !canLookUp || scan.Only == nil || scan.Only.Len() > maxLookups || scan.Guard != nil && l.encoder.IsGrouped() {
		return nil, false
	}
	for key := range scan.Only.iterateKeys() {
		values = append(values, l.extractColumnValues(string(key), column)...)
	}
	return values, true
}

var uuidPattern = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// extractColumnValues returns the values of the first key column for which the job's templates may give key.
// A listed key may stem from an earlier type of the column, and then has none.
func (l *Loader) extractColumnValues(key string, column source.Column) (values []string) {
	for _, template := range l.Job.Templates() {
		rest, hasPrefix := strings.CutPrefix(key, template.Literals[0])
		for end := 0; hasPrefix && end <= len(rest); end++ {
			isEnd := rest[end:] == template.Literals[1] || len(template.Columns) > 1 && strings.HasPrefix(rest[end:], template.Literals[1])
			if isEnd && isValidValue(rest[:end], column.Type) {
				values = append(values, rest[:end])
			}
		}
	}
	return values
}

func isValidValue(text, columnType string) bool {
	switch columnType {
	case "INT2", "INT4", "INT8":
		_, err := strconv.ParseInt(text, 10, 8*int(columnType[3]-'0'))
		return err == nil
	case "UUID":
		return uuidPattern.MatchString(text)
	}
	return utf8.ValidString(text) && !strings.ContainsRune(text, 0)
}
