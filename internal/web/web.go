// Package web is the daemon's status page. It is read-only and self-contained:
// the server renders all HTML and SVG, and a short script refreshes it.
package web

import (
	"bytes"
	"context"
	"embed"
	"html/template"
	"net/http"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/state"
)

const (
	// contentSecurityPolicy allows the page's own three files, and nothing inline or from elsewhere.
	contentSecurityPolicy = "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; " +
		"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
	readTimeout = 5 * time.Second
)

//go:embed assets
var assets embed.FS

var assetNames = []string{"page.css", "page.js", "icon.svg"}

var pageTemplate = template.Must(template.New("page.html").Funcs(template.FuncMap{
	"text": sanitizeText, "prose": splitCodeSpans, "percent": formatSVGPercent, "jobLink": buildJobLink,
	"count": func(count int, noun string) string { return human.FormatCount(int64(count), noun) },
}).ParseFS(assets, "assets/*.html"))

// Source provides the page's data. Handler never calls ReadReport concurrently.
type Source interface {
	// ReadReport returns the state of all jobs, without their history.
	ReadReport(ctx context.Context) (readiness.Report, error)
	ReadHistory(ctx context.Context, limit int, jobNames ...string) (map[string][]state.Run, error)
	// ListRedisSamples returns the samples oldest first.
	ListRedisSamples() []RedisSample
}

// Handler serves the page at "/". The query string selects a job or a file, so a
// reverse proxy may put the page under any path, with or without a trailing slash.
func Handler(source Source) http.Handler {
	reports := &reportCache{readReport: source.ReadReport}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		switch assetName := query.Get("asset"); {
		case assetName == "":
			ctx, cancel := context.WithTimeout(r.Context(), readTimeout)
			defer cancel()
			writePage(w, buildPage(ctx, source, reports, parseSelection(query)))
		case slices.Contains(assetNames, assetName):
			http.ServeFileFS(w, r, assets, "assets/"+assetName)
		default:
			http.NotFound(w, r)
		}
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", contentSecurityPolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Referrer-Policy", "no-referrer")
		w.Header().Set("Cache-Control", "no-store")
		mux.ServeHTTP(w, r)
	})
}

func writePage(w http.ResponseWriter, p page) {
	var body bytes.Buffer
	if err := pageTemplate.Execute(&body, p); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(p.httpStatus)
	_, _ = body.WriteTo(w) // the client may have disconnected
}
