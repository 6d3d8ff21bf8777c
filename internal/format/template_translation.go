package format

import (
	"fmt"
	"slices"
	"strings"
)

// maxMatchSteps bounds the backtracking for a key that matches the template in many ways.
const maxMatchSteps = 10_000

// Translate returns the key that other gives for the row for which t gives key.
// other must use no further columns. If key can be read in several ways, as
// "a:b:c" by "{x}:{y}", it returns each result; if in none, nothing.
func (t Template) Translate(key string, other Template) ([]string, error) {
	rest, ok := strings.CutPrefix(key, t.Literals[0])
	if !ok {
		return nil, nil
	}
	var keys []string
	row, stepCount := map[string]string{}, 0
	var matchColumn func(column int, rest string)
	matchColumn = func(column int, rest string) {
		if column == len(t.Columns) {
			if rest == "" && t.renderRow(row) == key { // a column that appears twice must agree
				keys = append(keys, other.renderRow(row))
			}
			return
		}
		for end := 0; end <= len(rest) && stepCount <= maxMatchSteps; end++ {
			if after, ok := strings.CutPrefix(rest[end:], t.Literals[column+1]); ok {
				stepCount++
				row[t.Columns[column]] = rest[:end]
				matchColumn(column+1, after)
			}
		}
	}
	if matchColumn(0, rest); stepCount > maxMatchSteps {
		return nil, fmt.Errorf("%.80q can be read as %s in too many ways", key, t)
	}
	slices.Sort(keys)
	return slices.Compact(keys), nil
}

func (t Template) renderRow(row map[string]string) string {
	key := t.Literals[0]
	for i, column := range t.Columns {
		key += row[column] + t.Literals[i+1]
	}
	return key
}
