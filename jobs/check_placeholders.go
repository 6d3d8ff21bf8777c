package jobs

import (
	"regexp"
	"strings"

	"github.com/preheat/preheat/internal/format"
)

var (
	identifier = regexp.MustCompile(`[A-Za-z_[:^ascii:]][\w[:^ascii:]]*`)
	// Comments, dollar quotes and escapes could hide a FROM or a comma, so they end a select list unread.
	selectList      = regexp.MustCompile(`(?is)^select\s+(?:distinct\s+)?([^"$\\/-]*?)\s+from\s`)
	nestedSQL       = regexp.MustCompile(`'[^']*'|\([^()']*\)|\[[^\[\]']*\]`)
	namedSelectItem = regexp.MustCompile(`(?is)^(?:\w+\.|.*\sas\s+)?([a-z_]\w*)$`)
)

// maxSelectListBytes bounds the work of listSelectedColumns.
const maxSelectListBytes = 2000

// listSelectedColumns returns the column names that a plain select list spells out. A run checks the others.
func listSelectedColumns(query string) (columnNames []string) {
	query = strings.TrimSpace(query[:min(len(query), maxSelectListBytes)])
	for nestedSQL.MatchString(query) {
		query = nestedSQL.ReplaceAllString(query, "?")
	}
	match := selectList.FindStringSubmatch(query)
	if match == nil || strings.ContainsAny(match[1], "'([") {
		return nil
	}
	for item := range strings.SplitSeq(match[1], ",") {
		if name := namedSelectItem.FindStringSubmatch(strings.TrimSpace(item)); name != nil {
			columnNames = append(columnNames, strings.ToLower(name[1]))
		}
	}
	return columnNames
}

// checkPlaceholders lets `validate` refuse "s:{{category}}" without a database.
func (j *parsedJob) checkPlaceholders() {
	check := func(field string, template format.Template) {
		if err := template.CheckPlaceholders(listSelectedColumns(j.Query)); err != nil {
			j.kindSection.addFieldError(field, "%v", err)
		}
	}
	if shape := j.Shape(); shape != nil {
		if check("key", shape.Key); shape.Backup != nil {
			check("backup", shape.Backup.Key)
		}
	}
	if j.Bloom != nil && j.Bloom.Item != nil {
		check("item", *j.Bloom.Item)
	}
}
