package human

import "strings"

// QuoteForShell returns text as one word of a POSIX shell.
func QuoteForShell(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
