package jobs

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/preheat/preheat/internal/human"
)

var (
	kindFields  = []string{"warmup", "refresh", "bloom", "spread", "request", "counter"}
	shapeFields = []string{"key", "type", "value", "member", "field", "score", "columns", "backup", "null_marker", "null_ttl", "encoding"}
)

// fieldsBySection lists the settings of each kind of section. schema.json and docs/jobs.md are tested against it.
var fieldsBySection = map[string][]string{
	"file":     {"postgres", "databases", "redis", "state", "prefix", "timezone", "lease", "max_concurrent", "rate", "notify", "jobs"},
	"notify":   {"url", "url_file"},
	"postgres": {"url", "url_file", "primary_url", "primary_url_file", "replication_url", "replication_url_file", "publication", "password", "password_file", "tls"},
	"redis":    {"url", "url_file", "mode", "master", "username", "password", "password_file", "tls"},
	"tls":      {"ca_file", "cert_file", "key_file", "server_name"},
	"job": append([]string{"name", "database", "query", "params", "row_security", "schedule", "peak", "event", "timezone",
		"rate", "timeout", "priority", "backoff", "verify", "follow"}, kindFields...),
	"peak":    {"start", "duration", "lead"},
	"event":   {"start", "duration", "lead"},
	"param":   {"from", "limit"},
	"verify":  {"before"},
	"follow":  {"action", "tables", "ignore_keys"},
	"warmup":  append([]string{"ttl", "jitter", "settle", "overwrite", "shared_keys"}, shapeFields...),
	"refresh": append([]string{"max_shrink", "logical_ttl", "jitter", "data_field", "expire_field"}, shapeFields...),
	"backup":  {"key", "ttl", "jitter"},
	"bloom":   {"key", "format", "item", "error_rate", "capacity", "since", "overlap", "top_up", "max_shrink"},
	"request": {"url", "headers", "key", "concurrency", "timeout"},
	"spread":  {"match", "over", "extend", "limit"},
	"counter": {"key", "value", "table", "every", "after_loss", "shards"},
}

// fieldSynonyms maps other tools' names for a setting to preheat's.
var fieldSynonyms = map[string]string{
	"cron": "schedule", "interval": "schedule", "every": "schedule", "sql": "query", "tz": "timezone",
	"dsn": "url", "uri": "url", "addr": "url", "host": "url", "user": "username", "expire": "ttl", "expiry": "ttl",
	"postgresql": "postgres", "db": "database", "pattern": "match", "master_name": "master",
}

// suggestField returns a hint for a field that is unknown in a section kind, and the intended field if it can be inferred.
func suggestField(kind, field string) (hint, intendedField string) {
	if kind == "refresh" && field == "ttl" {
		return "the keys of a refresh job never expire: use warmup, or logical_ttl", ""
	}
	var validSections []string
	for _, other := range slices.Sorted(maps.Keys(fieldsBySection)) {
		if slices.Contains(fieldsBySection[other], field) {
			validSections = append(validSections, describeSection(other))
		}
	}
	if intendedField = fieldSynonyms[field]; slices.Contains(fieldsBySection[kind], intendedField) {
		return fmt.Sprintf("did you mean %q?", intendedField), intendedField
	}
	if len(validSections) > 0 {
		return "it belongs in " + strings.Join(validSections, " or "), ""
	}
	return human.SuggestName(field, fieldsBySection[kind]), human.FindClosest(field, fieldsBySection[kind])
}

func describeSection(kind string) string {
	switch kind {
	case "file":
		return "the top level"
	case "job":
		return "a job"
	}
	return kind
}
