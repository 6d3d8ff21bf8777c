package sqltext

import (
	"slices"
	"strconv"
	"strings"
)

// listOuterTokens returns the tokens outside all parentheses, without comments.
func listOuterTokens(statement string) (outerTokens []token) {
	tokens, _ := scanTokens(statement) // ExtractStatement reports what cannot be scanned
	depth := 0
	for _, t := range tokens {
		if t.isAnyOf(")") {
			depth--
		}
		if depth == 0 && t.kind != comment {
			outerTokens = append(outerTokens, t)
		}
		if t.isAnyOf("(") {
			depth++
		}
	}
	return outerTokens
}

// findKeyword returns the index of the first of the reserved words, or -1. Such a word names a column only after AS or a dot.
func findKeyword(tokens []token, keywords ...string) int {
	for i := 1; i < len(tokens); i++ {
		if tokens[i].isAnyOf(keywords...) && !tokens[i-1].isAnyOf("as", ".") {
			return i
		}
	}
	return -1
}

// isName reports whether t is the identifier name.
func (t token) isName(name string) bool {
	return t.kind == word && strings.ToLower(t.text) == name || t.text == `"`+strings.ReplaceAll(name, `"`, `""`)+`"`
}

// cutQualifiedName returns the last part of the name that tokens start with, and the tokens after it.
func cutQualifiedName(tokens []token) (name token, rest []token) {
	for len(tokens) > 2 && tokens[1].isAnyOf(".") {
		tokens = tokens[2:]
	}
	if len(tokens) == 0 {
		return token{}, nil
	}
	return tokens[0], tokens[1:]
}

// RemoveLimit returns statement without its outermost LIMIT, OFFSET and FETCH clauses, and whether it had any.
func RemoveLimit(statement string) (string, bool) {
	tokens := listOuterTokens(statement)
	if i := findKeyword(tokens, "limit", "offset", "fetch"); i >= 0 {
		return statement[:tokens[i].start], true
	}
	return statement, false
}

// HasOffset reports whether statement has an outermost OFFSET.
func HasOffset(statement string) bool { return findKeyword(listOuterTokens(statement), "offset") >= 0 }

// RenumberParams numbers the placeholders of statement from $1 without a gap. oldNumbers[i] is the previous number of $(i+1).
func RenumberParams(statement string) (renumbered string, oldNumbers []int) {
	oldNumbers = ListParams(statement)
	tokens, _ := scanTokens(statement) // ExtractStatement reports what cannot be scanned
	for _, t := range slices.Backward(tokens) {
		if t.kind == param {
			oldNumber, _ := strconv.Atoi(t.text[1:]) // as in ListParams
			statement = statement[:t.start] + "$" + strconv.Itoa(slices.Index(oldNumbers, oldNumber)+1) + statement[t.getEnd():]
		}
	}
	return statement, oldNumbers
}

// HasOtherOrder reports whether statement has an outermost ORDER BY that does not start with columnName in ascending order.
func HasOtherOrder(statement, columnName string) bool {
	tokens := listOuterTokens(statement)
	i := findKeyword(tokens, "order")
	if i < 0 {
		return false
	}
	name, rest := cutQualifiedName(tokens[min(i+2, len(tokens)):])
	return !name.isName(columnName) || len(rest) > 0 && !rest[0].isAnyOf(",", "asc")
}

// AppendToSelectList adds an item to a SELECT whose outermost FROM clause mentions all of tableAliases. It reports
// false for any other statement.
func AppendToSelectList(statement string, tableAliases []string, item string) (string, bool) {
	tokens := listOuterTokens(statement)
	i := findKeyword(tokens, "from")
	if i < 0 || !tokens[0].isAnyOf("select") {
		return "", false
	}
	for _, alias := range tableAliases {
		if !slices.ContainsFunc(tokens[i:], func(t token) bool { return t.isName(alias) }) {
			return "", false
		}
	}
	return statement[:tokens[i].start] + ", " + item + " " + statement[tokens[i].start:], true
}
