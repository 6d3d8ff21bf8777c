package scaffold

import (
	"regexp"
	"slices"
	"strings"

	"github.com/preheat/preheat/internal/source"
)

var (
	camelCaseBoundary = regexp.MustCompile(`(\p{Ll})(\p{Lu})`)
	nonLetters        = regexp.MustCompile(`\PL+`)
	// secretName matches lower-case words, with one space before and after each.
	secretName = regexp.MustCompile(strings.Join([]string{
		`pass ?(word|wort|wd|phrase|code|key|hash)|credential|(en|de)?crypted|ciphertext|authorization `,
		`(secret|token)s?(key|hash)? `,
		` (pass|pwd?|pwd?hash|salt|otp|totp|mfa|jwt|bearer|cookies?|pin|ssn|cvv|cvc|iban|dsn|mnemonic|psk) `,
		` (api|access|auth|private|priv|secret|session|signing|encryption|master|licen[cs]e|ssh|activation|reset|recovery) ?keys? `,
		` (auth|access|recovery|backup|reset|verification|confirmation|activation|security) ?(code|answer|digest|hash|stamp)s? `,
		` (session ?(id|data)|(card|cc|account|passport) ?(number|num|no)|credit ?card|social ?security|connection ?string|database ?url|remember ?digest) `,
		`^ hash $`,
	}, "|"))

	nonSecretTypes = []string{"bool", "date", "timestamp", "timestamptz", "interval"}
	integerTypes   = []string{"int2", "int4", "int8"}
)

// looksLikeSecret judges by the column's name and type. It reads no value.
func looksLikeSecret(column source.RelationColumn) bool {
	words := strings.ToLower(nonLetters.ReplaceAllString(" "+camelCaseBoundary.ReplaceAllString(column.Name, "$1 $2")+" ", " "))
	// password_changed_at, token_id and token_count describe a secret, and hold none.
	isReferenceOrCount := slices.Contains(integerTypes, column.TypeName) && (strings.HasSuffix(words, " id ") || strings.HasSuffix(words, " count "))
	return !isReferenceOrCount && !slices.Contains(nonSecretTypes, column.TypeName) && secretName.MatchString(words)
}
