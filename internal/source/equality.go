package source

import (
	"context"
	"slices"
)

var (
	// canonicalTypes print equal values identically, and have no collation. That holds for NUMERIC only without decimal places.
	canonicalTypes = []string{
		"INT2", "INT4", "INT8", "OID", "NUMERIC", "MONEY", "UUID", "BOOL", "BYTEA", "CHAR", "BIT", "VARBIT",
		"DATE", "TIME", "TIMETZ", "TIMESTAMP", "TIMESTAMPTZ", "INET", "CIDR", "MACADDR", "MACADDR8",
	}
	// collatableTypes are canonical under a deterministic collation.
	collatableTypes = []string{"TEXT", "VARCHAR", "BPCHAR", "NAME"}
)

// Normalization converts a column whose equal values can have different texts.
type Normalization struct {
	// Cause is the column's type or collation, for messages.
	Cause string
	// CastFormat is the SQL of the conversion, with %s for the column.
	CastFormat string
	// IsExact is true if the conversion gives one text for all values that are equal.
	IsExact bool
}

// DecimalNormalization applies to a numeric with decimal places, since 1.0 equals 1.00.
var DecimalNormalization = Normalization{"type numeric with decimal places", "trim_scale(%s)::text", true}

// FindNormalization returns nil if the equality of a column of query is byte equality of its text.
// The caller checks the values of a NUMERIC column for decimal places.
func (db *DB) FindNormalization(ctx context.Context, query Query, column Column) (*Normalization, error) {
	if slices.Contains(canonicalTypes, column.Type) {
		return nil, nil
	}
	switch info, err := db.ReadTypeInfo(ctx, query, column); {
	case err != nil:
		return nil, err
	case info.NondeterministicCollation != "":
		return &Normalization{"the nondeterministic collation " + info.NondeterministicCollation, `lower(%s::text) COLLATE "C"`, false}, nil
	case info.Name == "citext":
		return &Normalization{"type citext", "lower(%s::text)", true}, nil
	case !info.IsEnum && !slices.Contains(collatableTypes, column.Type):
		return &Normalization{"type " + info.Name, "%s::text", false}, nil
	}
	return nil, nil
}
