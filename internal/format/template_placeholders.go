package format

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

const (
	columnMask = '\x01'
	quoteMask  = '\x02'
	// namePattern follows PostgreSQL. Unicode classes would add milliseconds to each start of the program.
	namePattern = `([A-Za-z_[:^ascii:]][\w[:^ascii:]]*)`
)

// placeholderStyle is another tool's syntax for a variable.
type placeholderStyle struct {
	// pattern matches the masked source. Group 1 is the placeholder, and group 2 the name in it.
	pattern *regexp.Regexp
	// needsColumn means that the text is an ordinary literal unless a column has the name.
	needsColumn bool
	// needsConstantKey means that it is one in any template that has a {column}.
	needsConstantKey bool
}

func compileStyle(before, placeholder, after string) *regexp.Regexp {
	return regexp.MustCompile(before + "(" + strings.ReplaceAll(placeholder, "NAME", namePattern) + ")" + after)
}

// Of two styles that overlap, the earlier one applies.
var placeholderStyles = []placeholderStyle{
	// ${id} in shells and JavaScript, #{id} in Ruby and Spring, %{id} in Logstash and Puppet, @{id} in Less.
	{pattern: compileStyle("", `[$#%]+(\x01+)`, "")},
	{pattern: compileStyle(`(?:^|[:/])`, `@(\x01+)`, "")},
	// {{ id }} and {{ id | upper }} in Jinja and Mustache, {{.id}} in Go.
	{pattern: compileStyle("", `\$?\{\{(?:-?\s+\.?|\.)(?:\w+\.)*NAME[^{}\x01\x02]*\}\}`, "")},
	// {{tag}} is also how a Cluster hash tag is written.
	{pattern: compileStyle("", `[$#%]?\{\{(?:\w+\.)*NAME\s*(?:\|[^{}\x01\x02]*)?\}\}`, ""), needsColumn: true},
	// $APP and $(APP) are environment variables.
	{pattern: compileStyle("", `\$([A-Z][A-Z0-9_]+)\b\$?`, "")},
	{pattern: compileStyle("", `\$\(([A-Z][A-Z0-9_]+)\)`, "")},
	{pattern: compileStyle("", `%\(NAME\)[sd]`, "")},
	{pattern: compileStyle("", `<%=\s*NAME\s*%>`, "")},
	{pattern: compileStyle("", `\$\(NAME\)`, ""), needsColumn: true},
	{pattern: compileStyle("", `\$NAME\$?`, ""), needsColumn: true},
	{pattern: compileStyle("", `<<?(?:\w+:)?NAME>>?`, ""), needsColumn: true},
	{pattern: compileStyle("", `%NAME%`, ""), needsColumn: true},
	{pattern: compileStyle(`(?:^|[:/])`, `\[\[?NAME\]\]?`, ""), needsColumn: true},
	{pattern: compileStyle(`(?:^|[:/])`, `[@#]NAME`, ""), needsColumn: true},
	// "user:{id}:name" is an ordinary key, so :id counts only after another separator.
	{pattern: compileStyle(`/`, `:NAME`, ""), needsColumn: true},
	{pattern: compileStyle(`(?:^|[:._-])`, `:NAME`, ""), needsColumn: true, needsConstantKey: true},
	// printf verbs and SQL parameters have no name. %d0 may be percent-encoding.
	{pattern: compileStyle("", `%(?:\d\$)?(?:0\d+)?[sdv]()`, `(?:$|[^\pL\pN])`)},
	{pattern: compileStyle(`(?:^|:)`, `\$[1-9]()`, `(?:$|:)`)},
	{pattern: compileStyle(`(?:^|:)`, `\?()`, `(?:$|:)`), needsConstantKey: true},
}

var (
	// columnInExpression finds id in row.id, #id and id|upper.
	columnInExpression  = regexp.MustCompile(`(?:\w+\.)*` + namePattern)
	environmentVariable = regexp.MustCompile(`^\$[{(]?[A-Z][A-Z0-9_]+\b`)
	// hashSeparator matches the text up to the # of USER#{id}.
	hashSeparator = regexp.MustCompile(`[\pL\pN]#$`)
)

// placeholder is a range of the source, and the column that it is meant to give.
type placeholder struct {
	start, end int
	column     string
	// isVariable is true for an upper-case name after $ that is no known column.
	isVariable bool
}

// CheckPlaceholders refuses another tool's placeholder, which would become literal text in every key.
// columnNames are the query's columns, as far as they are known. Some styles are refused only around one of them.
func (t Template) CheckPlaceholders(columnNames []string) error {
	placeholders := t.findPlaceholders(columnNames)
	if len(placeholders) == 0 {
		return nil
	}
	var corrected, literal strings.Builder
	copiedLength := 0
	for _, p := range placeholders {
		text := t.source[p.start:p.end]
		quoted := "{'" + strings.NewReplacer("{{", "{", "}}", "}").Replace(text) + "'}"
		if t.masked[p.end-1] == columnMask {
			sigil, column, _ := strings.Cut(text, "{")
			quoted = "{'" + sigil + "'}{" + column
		}
		corrected.WriteString(t.source[copiedLength:p.start] + "{" + p.column + "}")
		literal.WriteString(t.source[copiedLength:p.start] + quoted)
		copiedLength = p.end
	}
	corrected.WriteString(t.source[copiedLength:])
	literal.WriteString(t.source[copiedLength:])
	if index := slices.IndexFunc(placeholders, func(p placeholder) bool { return p.isVariable }); index >= 0 {
		p := placeholders[index]
		return fmt.Errorf("%s in %q looks like an environment variable, and templates expand none; "+
			"write its value instead, or {%s} if the query has that column, or %q to keep the literal text",
			t.source[p.start:p.end], t.source, strings.ToLower(p.column), literal.String())
	}
	first := placeholders[0]
	advice := []string{fmt.Sprintf("%q for the column's value", corrected.String()), fmt.Sprintf("%q to keep the literal text", literal.String())}
	if hashSeparator.MatchString(t.source[:first.start+1]) {
		advice = []string{fmt.Sprintf("%q if # is a separator", literal.String()), fmt.Sprintf("%q for a key without it", corrected.String())}
	}
	return fmt.Errorf("%s in %q is another tool's placeholder syntax; write %s", t.source[first.start:first.end], t.source, strings.Join(advice, ", or "))
}

// isSameName matches categoryId with category_id.
func isSameName(a, b string) bool {
	return strings.EqualFold(strings.ReplaceAll(a, "_", ""), strings.ReplaceAll(b, "_", ""))
}

func (t Template) findPlaceholders(columnNames []string) (found []placeholder) {
	for _, style := range placeholderStyles {
		if style.needsConstantKey && len(t.Columns) > 0 || style.needsColumn && len(columnNames) == 0 {
			continue
		}
		for _, match := range style.pattern.FindAllStringSubmatchIndex(t.masked, -1) {
			p := placeholder{start: match[2], end: match[3], column: t.source[match[4]:match[5]]}
			if t.masked[p.end-1] == columnMask { // adjacent columns share one run of masks
				p.end = p.start + strings.IndexByte(t.source[p.start:], '}') + 1
				if name := columnInExpression.FindStringSubmatch(t.source[p.start:p.end]); name != nil {
					p.column = name[1]
				} else {
					p.column = ""
				}
			}
			index := slices.IndexFunc(columnNames, func(name string) bool { return isSameName(name, p.column) })
			overlaps := func(other placeholder) bool { return other.start < p.end && p.start < other.end }
			if index < 0 && style.needsColumn || p.end <= p.start || slices.ContainsFunc(found, overlaps) {
				continue
			}
			if index >= 0 {
				p.column = columnNames[index]
			} else {
				p.column, p.isVariable = cmp.Or(p.column, "id"), environmentVariable.MatchString(t.source[p.start:p.end])
			}
			found = append(found, p)
		}
	}
	slices.SortFunc(found, func(a, b placeholder) int { return a.start - b.start })
	return found
}
