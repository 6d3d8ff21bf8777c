// Package scaffold generates a first jobs file from a table: a warm-up of its rows, and a bloom filter of its keys.
package scaffold

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/source"
)

const (
	// sampleRowLimit and sampleTimeout bound the check that the rows have different keys.
	sampleRowLimit = 100_000
	sampleTimeout  = 10 * time.Second
	// largeRowCount is the table size from which the notes advise a memory estimate.
	largeRowCount = 1_000_000
)

// keySeparators are tried in order, since ":" gives the rows (a:b, c) and (a, b:c) one key.
var keySeparators = []string{":", "|"}

// ErrNoKey means that no usable columns identify a row.
var ErrNoKey = errors.New("has no usable key")

// File is a generated jobs file.
type File struct {
	// Table is the SQL name of the table.
	Table string `json:"table"`
	// Key is the key template of the warm-up.
	Key  string   `json:"key"`
	Jobs []string `json:"jobs"`
	// SecretColumns and UnreadableColumns are left out of the query.
	SecretColumns     []string `json:"secret_columns,omitempty"`
	UnreadableColumns []string `json:"unreadable_columns,omitempty"`
	Notes             []string `json:"notes,omitempty"`
	// JobsYAML is the file's `jobs` section.
	JobsYAML string `json:"-"`
}

// generator holds the decisions about one table.
type generator struct {
	File
	db       *source.DB
	relation *source.Relation
	// keyColumns and valueColumns are selected, in this order.
	keyColumns, valueColumns []selectedColumn
	// isKeyIndexed is true if a unique index guarantees the key.
	isKeyIndexed bool
	separator    string
	isEmpty      bool
	// filterColumns is nil if the file has no filter.
	filterColumns []selectedColumn
}

// Generate inspects a table or a view. With no keyNames, the key comes from its unique indexes.
func Generate(ctx context.Context, db *source.DB, tableName string, keyNames []string) (*File, error) {
	relation, err := db.FindRelation(ctx, tableName)
	if err != nil {
		return nil, err
	}
	g := &generator{File: File{Table: relation.SQLName}, db: db, relation: relation}
	if err := g.checkPrivileges(); err != nil {
		return nil, err
	}
	if err := g.selectKeyColumns(keyNames); err != nil {
		return nil, err
	}
	g.selectValueColumns()
	query := source.Query{SQL: g.buildQuery(slices.Concat(g.keyColumns, g.valueColumns))}
	columns, err := db.Describe(ctx, query)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", g.Table, err)
	}
	keyColumns := columns[:len(g.keyColumns)]
	if err := g.checkKeysAreUnique(ctx, query, keyColumns); err != nil {
		return nil, err
	}
	if err := g.selectFilterColumns(ctx, query, keyColumns); err != nil {
		return nil, err
	}
	if relation.EstimatedRowCount >= largeRowCount {
		g.addNote("%s has about %s, and each becomes a key; `preheat plan --connect` estimates the memory, and WHERE or LIMIT reduces it",
			g.Table, human.FormatCount(relation.EstimatedRowCount, "row"))
	}
	g.renderJobs()
	return &g.File, nil
}

func (g *generator) addNote(format string, args ...any) {
	g.Notes = append(g.Notes, fmt.Sprintf(format, args...))
}

func (g *generator) checkPrivileges() error {
	r := g.relation
	var missingGrant string
	if !r.HasSchemaUsage {
		missingGrant = "USAGE ON SCHEMA " + r.SQLSchema
	} else if len(r.Columns) > 0 && !slices.ContainsFunc(r.Columns, func(column source.RelationColumn) bool { return column.IsReadable }) {
		missingGrant = "SELECT ON " + r.SQLName
	} else {
		return nil
	}
	return g.newPermissionError(missingGrant)
}

func (g *generator) newPermissionError(missingGrant string) error {
	return fmt.Errorf("read %s: %w; have its owner run: GRANT %s TO %s", g.Table, source.ErrPermissionDenied, missingGrant, g.relation.SQLRole)
}

func (g *generator) selectValueColumns() {
	for _, column := range g.relation.Columns {
		switch {
		case slices.ContainsFunc(g.keyColumns, func(key selectedColumn) bool { return key.Name == column.Name }):
		case !column.IsReadable:
			g.UnreadableColumns = append(g.UnreadableColumns, column.SQLName)
		case looksLikeSecret(column):
			g.SecretColumns = append(g.SecretColumns, column.SQLName)
		default:
			g.valueColumns = append(g.valueColumns, selectedColumn{RelationColumn: column})
		}
	}
	if len(g.SecretColumns) > 0 {
		g.addNote("left out columns whose names look like secrets: %s", strings.Join(g.SecretColumns, ", "))
	}
	if len(g.UnreadableColumns) > 0 {
		g.addNote("left out columns that role %s cannot read: %s", g.relation.SQLRole, strings.Join(g.UnreadableColumns, ", "))
	}
}

// checkKeysAreUnique reads a sample of the rows, and sets separator and isEmpty.
func (g *generator) checkKeysAreUnique(ctx context.Context, query source.Query, keyColumns source.Columns) error {
	sampleCtx, cancel := context.WithTimeout(ctx, sampleTimeout)
	defer cancel()
	for _, g.separator = range keySeparators {
		rowCount, keyCount, err := g.db.CountDistinctKeys(sampleCtx, query, keyColumns, g.separator, sampleRowLimit)
		isTimedOut := errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil
		if err != nil && !isTimedOut {
			return fmt.Errorf("read %s: %w", g.Table, err)
		}
		if keyCount == rowCount {
			g.isEmpty = rowCount == 0 && !isTimedOut
			if !g.isKeyIndexed {
				g.addNote("no unique index guarantees the key (%s); a run fails if two different rows share it", g.formatKeyNames())
			}
			return nil
		}
	}
	return fmt.Errorf("%s %w: several rows have the same (%s); %s", g.Table, ErrNoKey, g.formatKeyNames(), keyAdvice)
}

// selectFilterColumns leaves the filter out if it could not be built, or could report a real ID as absent.
func (g *generator) selectFilterColumns(ctx context.Context, query source.Query, keyColumns source.Columns) error {
	if g.isEmpty {
		g.addNote("%s has no rows, so verify says UNCHECKED until it has some; the file has no filter, since a run refuses an empty one", g.Table)
		return nil
	}
	filterColumns := slices.Clone(g.keyColumns)
	for i, column := range filterColumns {
		normalization, err := g.db.FindNormalization(ctx, query, keyColumns[i])
		if err != nil {
			return fmt.Errorf("read %s: %w", g.Table, err)
		}
		if column.AllowsDecimals {
			normalization = &source.DecimalNormalization
		}
		if normalization == nil {
			continue
		}
		if !normalization.IsExact {
			g.addNote("key column %s has %s, whose equal values can differ as text, so the file has no filter", column.SQLName, normalization.Cause)
			return nil
		}
		filterColumns[i].expression = fmt.Sprintf(normalization.CastFormat, column.SQLName)
	}
	g.filterColumns = filterColumns
	for _, column := range filterColumns {
		if column.expression != "" {
			g.addNote("the filter holds %s; applications must convert IDs in the same way", column.expression)
		}
	}
	return nil
}
