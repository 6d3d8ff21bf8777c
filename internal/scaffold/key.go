package scaffold

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/source"
)

const keyAdvice = "name the columns that identify a row with --key COLUMN"

// selectKeyColumns sets keyColumns to keyNames, or else to the first candidate that is readable and has no secret.
func (g *generator) selectKeyColumns(keyNames []string) error {
	isExplicit, candidates := len(keyNames) > 0, [][]string{keyNames}
	if !isExplicit {
		candidates = g.listKeyCandidates()
	}
	var firstErr error
	for _, names := range candidates {
		columns, err := g.resolveKeyColumns(names, isExplicit)
		if err == nil {
			g.setKeyColumns(columns)
			return nil
		}
		firstErr = cmp.Or(firstErr, err)
	}
	return cmp.Or(firstErr, fmt.Errorf("%s %w: it has no primary key, and no unique index on NOT NULL columns; %s", g.Table, ErrNoKey, keyAdvice))
}

// listKeyCandidates returns the unique indexes that cover every row. A view cannot declare NOT NULL or
// a primary key, so any unique index counts there, and then a column named id.
func (g *generator) listKeyCandidates() [][]string {
	candidates := slices.Clone(g.relation.UniqueKeys)
	if g.relation.IsTable {
		return slices.DeleteFunc(candidates, func(names []string) bool {
			return slices.ContainsFunc(g.relation.Columns, func(column source.RelationColumn) bool {
				return column.IsNullable && slices.Contains(names, column.Name)
			})
		})
	}
	if column, err := g.relation.FindColumn("id"); err == nil {
		candidates = append(candidates, []string{column.Name})
	}
	return candidates
}

func (g *generator) resolveKeyColumns(names []string, allowsSecrets bool) (columns []source.RelationColumn, err error) {
	for _, name := range names {
		column, err := g.relation.FindColumn(name)
		switch {
		case err != nil && strings.Contains(name, ","): // --key a,b
			listedColumns, err := g.resolveKeyColumns(strings.Split(name, ","), allowsSecrets)
			if err != nil {
				return nil, err
			}
			columns = append(columns, listedColumns...)
		case err != nil:
			return nil, fmt.Errorf("%s %w: %w", g.Table, ErrNoKey, err)
		case !column.IsReadable:
			return nil, g.newPermissionError(fmt.Sprintf("SELECT (%s) ON %s", column.SQLName, g.Table))
		case looksLikeSecret(column) && !allowsSecrets:
			return nil, fmt.Errorf("%s %w: key column %s looks like a secret, and key names appear in SCAN and in logs; %s, which also accepts this one",
				g.Table, ErrNoKey, column.SQLName, keyAdvice)
		default:
			columns = append(columns, column)
		}
	}
	return columns, nil
}

func (g *generator) setKeyColumns(columns []source.RelationColumn) {
	var names []string
	for _, column := range columns {
		if slices.Contains(names, column.Name) {
			continue
		}
		names = append(names, column.Name)
		g.keyColumns = append(g.keyColumns, selectedColumn{RelationColumn: column, alias: g.chooseAlias(column)})
		if looksLikeSecret(column) {
			g.addNote("key column %s looks like a secret, and will be part of each key's name", column.SQLName)
		}
	}
	g.isKeyIndexed = slices.ContainsFunc(g.relation.UniqueKeys, func(indexNames []string) bool {
		return !slices.ContainsFunc(indexNames, func(name string) bool { return !slices.Contains(names, name) })
	})
}

// chooseAlias returns an unused name for a column that a key template cannot refer to, and otherwise "".
func (g *generator) chooseAlias(column source.RelationColumn) string {
	name := column.Name
	if name == strings.TrimSpace(name) && name == human.EscapeUnprintable(name) && !strings.ContainsAny(name, "{}'") {
		return ""
	}
	for number := len(g.keyColumns) + 1; ; number++ {
		alias := fmt.Sprint("key_", number)
		_, err := g.relation.FindColumn(alias)
		if err != nil && !slices.ContainsFunc(g.keyColumns, func(key selectedColumn) bool { return key.alias == alias }) {
			g.addNote("a key template cannot name column %s, so the query renames it to %s", column.SQLName, alias)
			return alias
		}
	}
}

func (g *generator) formatKeyNames() string {
	names := make([]string, len(g.keyColumns))
	for i, column := range g.keyColumns {
		names[i] = column.SQLName
	}
	return strings.Join(names, ", ")
}
