package scaffold

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/source"
)

// Header precedes File.JobsYAML. It names variables, so that no password is written.
const Header = `# Written by preheat init. docs/jobs.md describes every setting.
postgres: {url: "${DATABASE_URL}"}
redis: {url: "${REDIS_URL}"}

`

const (
	maxQueryLineBytes = 100
	// maxBaseNameBytes leaves room for a suffix within the limit of a job's name.
	maxBaseNameBytes = 100
)

// unsafeNameCharacters would need quoting in a shell, a glob or a key template.
var unsafeNameCharacters = regexp.MustCompile(`[^\pL\pN_]+`)

// selectedColumn is an item of a select list.
type selectedColumn struct {
	source.RelationColumn
	// expression and alias are empty for a plain column.
	expression, alias string
}

func (c selectedColumn) buildSQL() string {
	if c.expression == "" && c.alias == "" {
		return c.SQLName
	}
	return cmp.Or(c.expression, c.SQLName) + " AS " + cmp.Or(c.alias, c.SQLName)
}

// buildQueryLines skips the rows with a NULL in the key, which would fail a run.
func (g *generator) buildQueryLines(columns []selectedColumn) []string {
	lines := []string{"SELECT"}
	appendText := func(text string) {
		if last := &lines[len(lines)-1]; len(*last)+len(text) < maxQueryLineBytes {
			*last += " " + text
		} else {
			lines = append(lines, "  "+text)
		}
	}
	for _, column := range columns[:len(columns)-1] {
		appendText(column.buildSQL() + ",")
	}
	appendText(columns[len(columns)-1].buildSQL())
	lines = append(lines, "FROM "+g.Table)
	var conditions []string
	for _, column := range g.keyColumns {
		if column.IsNullable {
			conditions = append(conditions, column.SQLName+" IS NOT NULL")
		}
	}
	if len(conditions) > 0 {
		lines = append(lines, "WHERE "+strings.Join(conditions, " AND "))
	}
	return lines
}

func (g *generator) buildQuery(columns []selectedColumn) string {
	return strings.Join(g.buildQueryLines(columns), "\n")
}

// formatQuery returns a YAML block, or a quoted string if an identifier has a character that a block cannot hold.
func (g *generator) formatQuery(columns []selectedColumn) string {
	lines := g.buildQueryLines(columns)
	if line := strings.Join(lines, " "); line != human.EscapeUnprintable(line) {
		return strconv.Quote(line)
	}
	return "|\n      " + strings.Join(lines, "\n      ")
}

// buildBaseName returns the name of the warm-up, which is also the prefix of its keys.
func (g *generator) buildBaseName() string {
	name := unsafeNameCharacters.ReplaceAllString(g.relation.Name, "_")
	if !g.relation.IsInSearchPath {
		name = unsafeNameCharacters.ReplaceAllString(g.relation.Schema, "_") + "." + name
	}
	if name+":" == format.DefaultPrefix {
		name += "_rows"
	}
	return strings.ToValidUTF8(name[:min(len(name), maxBaseNameBytes)], "")
}

// renderJobs sets Key, Jobs and JobsYAML.
func (g *generator) renderJobs() {
	name := g.buildBaseName()
	placeholders := make([]string, len(g.keyColumns))
	for i, column := range g.keyColumns {
		placeholders[i] = "{" + cmp.Or(column.alias, column.Name) + "}"
	}
	item := strings.Join(placeholders, g.separator)
	g.Key, g.Jobs = name+":"+item, []string{name}

	var text strings.Builder
	text.WriteString("jobs:\n  # Each row as JSON, under a key of its own.\n")
	for _, note := range g.Notes {
		fmt.Fprintf(&text, "  # Note: %s.\n", human.EscapeUnprintable(note))
	}
	fmt.Fprintf(&text, `  - name: %q
    query: %s
    schedule: "*/30 * * * *"   # under preheat serve
    # peak: {start: "0 18 * * *", duration: 4h, lead: 15m}   # preload at 17:45 UTC; no key expires until 22:00
    warmup:
      key: %q   # change it to the key that your application reads
      ttl: 1h   # expiry is spread over a further 20%%
`, name, g.formatQuery(slices.Concat(g.keyColumns, g.valueColumns)), g.Key)

	if g.filterColumns != nil {
		// A run replaces any filter under its key, so the key avoids a conventional name such as bf:products.
		filterName := name + "-ids"
		g.Jobs = append(g.Jobs, filterName)
		fmt.Fprintf(&text, `
  # A bloom filter of the IDs that exist. An application that checks it must also add each new ID: see docs/bloom.md.
  - name: %q
    query: %s
    schedule: "30 3 * * *"
    bloom: {key: %q, item: %q, format: bitmap}
`, filterName, g.formatQuery(g.filterColumns), filterName, item)
	}
	g.JobsYAML = text.String()
}
