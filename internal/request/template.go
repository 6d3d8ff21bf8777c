package request

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/httpclient"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// row holds the text of requestBuilder.columns.
type row struct {
	values []string
	// nullColumn names a column that is NULL; empty if none is.
	nullColumn string
}

// boundTemplate is a template whose columns are indexes into row.values.
type boundTemplate struct {
	literals []string
	slots    []slot
}

type slot struct {
	valueIndex int
	escape     func(string) string
}

func (t boundTemplate) renderRow(r row) string {
	if len(t.slots) == 0 {
		return t.literals[0]
	}
	text := append(make([]byte, 0, 256), t.literals[0]...)
	for i, s := range t.slots {
		text = append(append(text, s.escape(r.values[s.valueIndex])...), t.literals[i+1]...)
	}
	return string(text)
}

// requestBuilder turns rows into requests and keys.
type requestBuilder struct {
	// columns are those that any template uses.
	columns            source.Columns
	url, redactedURL   boundTemplate
	key                boundTemplate
	host               string
	fixedHeader        http.Header
	headerValuesByName map[string]boundTemplate
}

func newRequestBuilder(settings *jobs.Request, queryColumns source.Columns) (b *requestBuilder, err error) {
	// The body is discarded, so an explicit Accept-Encoding also saves decompressing it.
	b = &requestBuilder{
		fixedHeader:        http.Header{"User-Agent": {httpclient.UserAgent}, "Accept": {"*/*"}, "Accept-Encoding": {"gzip"}},
		headerValuesByName: map[string]boundTemplate{},
	}
	if b.url, err = b.bindURL(settings.URL.Expanded, queryColumns); err != nil {
		return nil, fmt.Errorf("url: %w", err)
	}
	b.url.literals = encodeURLLiterals(b.url.literals)
	if b.redactedURL, err = b.bindURL(settings.URL.Redacted, queryColumns); err != nil {
		return nil, fmt.Errorf("url: %w", err)
	}
	if settings.Key != nil {
		if b.key, err = b.bindTemplate(*settings.Key, queryColumns, func(value string) string { return value }); err != nil {
			return nil, fmt.Errorf("key: %w", err)
		}
	}
	for _, header := range settings.Headers {
		escape := escapeHeaderValue
		if header.Name == "Cookie" {
			escape = escapeComponent
		}
		value, err := b.bindTemplate(header.Value.Expanded, queryColumns, escape)
		switch {
		case err != nil:
			return nil, fmt.Errorf("header %s: %w", header.Name, err)
		case header.Name == "Host":
			b.host = value.renderRow(row{})
		case len(value.slots) == 0:
			b.fixedHeader.Set(header.Name, value.renderRow(row{}))
		default:
			b.headerValuesByName[header.Name] = value
		}
	}
	return b, nil
}

func (b *requestBuilder) bindTemplate(template format.Template, queryColumns source.Columns, escape func(string) string) (boundTemplate, error) {
	bound := boundTemplate{literals: template.Literals}
	for _, name := range template.Columns {
		column, err := queryColumns.Find(name)
		if err != nil {
			return bound, err
		}
		if !slices.Contains(b.columns, column) {
			b.columns = append(b.columns, column)
		}
		bound.slots = append(bound.slots, slot{slices.Index(b.columns, column), escape})
	}
	return bound, nil
}

// bindURL is bindTemplate in which {+column} keeps the slashes of a path.
func (b *requestBuilder) bindURL(template format.Template, queryColumns source.Columns) (boundTemplate, error) {
	placeholders := template.Columns
	template.Columns = nil
	for _, placeholder := range placeholders {
		template.Columns = append(template.Columns, strings.TrimPrefix(placeholder, "+"))
	}
	bound, err := b.bindTemplate(template, queryColumns, escapeComponent)
	for i := range bound.slots {
		switch {
		case !strings.HasPrefix(placeholders[i], "+"):
		case strings.HasSuffix(template.Literals[i], "/"):
			bound.slots[i].escape = func(value string) string { return escapePath(strings.TrimLeft(value, "/")) }
		default:
			bound.slots[i].escape = escapePath
		}
	}
	return bound, err
}

func (b *requestBuilder) hasRowSpecificRequests() bool {
	return len(b.url.slots) > 0 || len(b.headerValuesByName) > 0
}

// buildRequest returns an error that names no value if r cannot be requested.
func (b *requestBuilder) buildRequest(ctx context.Context, r row) (*http.Request, error) {
	if r.nullColumn != "" {
		return nil, fmt.Errorf("column %q is NULL in a row", r.nullColumn)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, b.url.renderRow(r), nil)
	if err != nil {
		return nil, errors.New("the URL is not valid")
	}
	// Servers resolve these segments even if they are percent-encoded.
	for segment := range strings.SplitSeq(request.URL.Path, "/") {
		if segment == "." || segment == ".." {
			return nil, errors.New("the path has a . or .. segment, which would select another page")
		}
	}
	if request.Header = b.fixedHeader; len(b.headerValuesByName) > 0 {
		request.Header = b.fixedHeader.Clone()
		for name, value := range b.headerValuesByName {
			request.Header[name] = []string{value.renderRow(r)}
		}
	}
	if b.host != "" {
		request.Host = b.host
	}
	return request, nil
}

var userInfoPattern = regexp.MustCompile(`://[^/?]*@`)

// formatRedactedURL returns the row's URL with no variable's value and no password.
func (b *requestBuilder) formatRedactedURL(r row) string {
	return userInfoPattern.ReplaceAllString(b.redactedURL.renderRow(r), "://")
}

// maxShownValueLength bounds a value in describeRow.
const maxShownValueLength = 80

// describeRow identifies a row in a message.
func (b *requestBuilder) describeRow(r row) string {
	// Only the URL's columns are shown, since those of headers may be secrets.
	var pairs []string
	for _, s := range b.url.slots {
		pairs = append(pairs, fmt.Sprintf("%s=%.*q", b.columns[s.valueIndex].Name, maxShownValueLength, r.values[s.valueIndex]))
	}
	if len(pairs) == 0 {
		return "a row"
	}
	return "the row with " + strings.Join(pairs, " ")
}
