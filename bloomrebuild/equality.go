package bloomrebuild

import (
	"context"
	"database/sql/driver"
	"fmt"
	"strings"

	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/source"
)

// checkByteEquality refuses an item column whose equality is not byte equality. A filter compares bytes: if PostgreSQL
// finds a row by another text than the one that it prints, the filter answers "absent" for an ID that exists.
func (s *session) checkByteEquality(ctx context.Context, column source.Column) error {
	normalization, err := s.db.FindNormalization(ctx, s.query, column)
	if normalization == nil {
		return err
	}
	return newEqualityError(column, *normalization)
}

// checkNumericScale refuses a numeric with decimal places. Whole numbers are common IDs, and pass.
func (it itemTemplate) checkNumericScale(row []driver.Value) error {
	for _, index := range it.numericIndexes {
		if text, _ := row[index].(string); strings.Contains(text, ".") {
			return newEqualityError(it.columns[index], source.DecimalNormalization)
		}
	}
	return nil
}

func newEqualityError(column source.Column, normalization source.Normalization) error {
	name := strings.TrimPrefix(column.Ref(), "q.")
	return fmt.Errorf("%w: item column %s has %s, whose equality is not byte equality, so the filter would report real IDs as absent; "+
		"select %s AS %s, and have applications pass IDs in that form",
		runner.ErrRefused, name, normalization.Cause, fmt.Sprintf(normalization.CastFormat, name), name)
}
