package format_test

import (
	"math/rand/v2"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/format"
)

// interleaveColumns puts column(i) between the literals.
func interleaveColumns(literals []string, column func(i int) string) string {
	text := literals[0]
	for i, literal := range literals[1:] {
		text += column(i) + literal
	}
	return text
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"product:{id}", "cart:{{{user_id}}}:items", "{a}{b}", "a*[b]\\?{ c }", "{", "}}", ""} {
		f.Add(seed, "4:2")
	}
	f.Fuzz(func(t *testing.T, source, value string) {
		template, err := format.ParseTemplate(source)
		if err != nil {
			return
		}
		require.Len(t, template.Literals, len(template.Columns)+1)
		require.True(t, template.Matches(interleaveColumns(template.Literals, func(int) string { return value })))
	})
}

func TestRandomTemplatesKeepTheirPartsAndMatchAsTheirGlob(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	text := func(maxLength int) (s string) {
		const letters = `ab:{}*?[\`
		for range random.IntN(maxLength + 1) {
			s += string(letters[random.IntN(len(letters))])
		}
		return s
	}
	escaper := strings.NewReplacer("{", "{{", "}", "}}")
	for range 2000 {
		var literals, escaped []string
		for range 1 + random.IntN(4) {
			literal := text(2)
			literals, escaped = append(literals, literal), append(escaped, escaper.Replace(literal))
		}
		template, err := format.ParseTemplate(interleaveColumns(escaped, func(int) string { return "{id}" }))
		require.NoError(t, err)
		require.Equal(t, literals, template.Literals)

		for _, key := range []string{text(5), interleaveColumns(literals, func(int) string { return text(2) })} {
			globMatches, err := path.Match(template.Glob(), key)
			require.NoError(t, err)
			require.Equal(t, globMatches, template.Matches(key), "%q and %q", template, key)
		}
	}
}
