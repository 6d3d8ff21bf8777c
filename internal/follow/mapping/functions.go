package mapping

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/source"
)

const (
	// A query with dynamic SQL runs for this many rows, or this long, to show the tables that it reads.
	probeRowCount, probeTimeout = 100, 2 * time.Second
	wordPattern                 = `"(?:[^"]|"")+"|[\pL_][\pL\pN_$]*`
	operatorPattern             = "[-+*/<>=~!@#%^&|`?]+"
)

var (
	wordExpression = regexp.MustCompile(wordPattern + `|` + operatorPattern)
	// bodyQuoteExpression matches the dollar quote of pg_get_functiondef.
	bodyQuoteExpression = regexp.MustCompile(`\$functionx*\$`)
	// clockExpression matches SQL whose result depends on the current time.
	clockExpression = regexp.MustCompile(`(?i)\b(now|timeofday|(clock|statement|transaction)_timestamp)\s*\(|\bage\s*\([^,()]*\)|` +
		`\b(current_date|current_time|current_timestamp|localtime|localtimestamp)\b|'(now|today|tomorrow|yesterday)'`)
	// callExpression matches the name of a function or an operator in a plan.
	callExpression = regexp.MustCompile(`(` + wordPattern + `)\(|(` + operatorPattern + `)`)
)

// functionReads is what the functions of a query may read. A plan does not show that.
type functionReads struct {
	functionNames []string
	relationOIDs  []uint32
	// opaqueFunction names a function whose source does not show which tables it reads.
	opaqueFunction string
	// readsClock is true if a definition matches clockExpression.
	readsClock bool
}

// readDefinitions starts from the given names, and takes every word in a definition as the name of a table, a view or a function.
func readDefinitions(ctx context.Context, db *source.DB, functionNames, relationNames []string) (reads functionReads, err error) {
	for wordCount := -1; len(relationNames) > wordCount; {
		wordCount, reads = len(relationNames), functionReads{}
		definitions, err := db.ReadDefinitions(ctx, slices.Concat(functionNames, relationNames), relationNames)
		if err != nil {
			return reads, err
		}
		for _, definition := range definitions {
			words := listWords(definition.Source)
			relationNames = append(relationNames, words...)
			reads.readsClock = reads.readsClock || clockExpression.MatchString(definition.Source)
			if definition.RelationOID != 0 {
				reads.relationOIDs = append(reads.relationOIDs, definition.RelationOID)
				continue
			}
			reads.functionNames = append(reads.functionNames, definition.Name)
			if definition.IsOpaque || slices.Contains(words, "execute") {
				reads.opaqueFunction = definition.Name
			}
		}
		relationNames = slices.Compact(slices.Sorted(slices.Values(relationNames)))
	}
	return reads, nil
}

// findSourceReads covers all functions that query and its views name. The planner inlines or evaluates some, so a plan omits them.
func findSourceReads(ctx context.Context, db *source.DB, query source.Query) (functionReads, error) {
	named, err := readDefinitions(ctx, db, nil, slices.Compact(slices.Sorted(slices.Values(listWords(query.SQL)))))
	var reads functionReads
	if err == nil && len(named.functionNames) > 0 {
		reads, err = readDefinitions(ctx, db, named.functionNames, nil)
	}
	reads.readsClock = named.readsClock || clockExpression.MatchString(query.SQL)
	return reads, err
}

// findFunctionReads covers the functions and operators that a plan calls.
func findFunctionReads(ctx context.Context, db *source.DB, query source.Query, planText string) (functionReads, error) {
	var functionNames []string
	for _, match := range callExpression.FindAllStringSubmatch(strings.ReplaceAll(planText, `\"`, `"`), -1) {
		functionNames = append(functionNames, unquoteIdentifier(match[1]+match[2]))
	}
	reads, err := readDefinitions(ctx, db, functionNames, nil)
	if err != nil || reads.opaqueFunction == "" {
		return reads, err
	}
	probeCtx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	lockedOIDs, err := db.ListLockedRelations(probeCtx, query, probeRowCount)
	if errors.Is(err, context.DeadlineExceeded) {
		err = ctx.Err()
	}
	reads.relationOIDs = append(reads.relationOIDs, lockedOIDs...)
	return reads, err
}

func listWords(text string) (words []string) {
	// A name may contain $, so the quote around a body would be part of its first and its last word.
	for _, word := range wordExpression.FindAllString(bodyQuoteExpression.ReplaceAllString(text, " "), -1) {
		if !strings.HasPrefix(word, `"`) {
			word = strings.ToLower(word)
		}
		words = append(words, unquoteIdentifier(word))
	}
	return words
}
