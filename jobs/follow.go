package jobs

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/source/pgconfig"
	"github.com/preheat/preheat/internal/sqltext"
)

const (
	defaultPublication = "preheat"
	// maxIdentifierBytes is the length at which PostgreSQL truncates a name.
	maxIdentifierBytes = 63
)

// Follow updates a job's keys after each commit that affects them.
type Follow struct {
	Action FollowAction
	// Tables override how changes of some tables map to keys.
	Tables []FollowedTable
	// IgnoredKeys match keys that fit the job's template and are another application's.
	IgnoredKeys []format.Template
}

// IgnoresKey reports whether key matches one of IgnoredKeys.
func (f *Follow) IgnoresKey(key string) bool {
	return slices.ContainsFunc(f.IgnoredKeys, func(ignored format.Template) bool { return ignored.Matches(key) })
}

// FollowAction is what happens to a key whose rows changed.
type FollowAction string

// The actions of Follow.
const (
	FollowWrite  FollowAction = "write"
	FollowDelete FollowAction = "delete"
)

// FollowedTable is one entry of `follow.tables`.
type FollowedTable struct {
	// Name is the table as SQL names it.
	Name string
	// Lookup selects the key columns, with the changed row's columns as placeholders. nil means that a change reloads the job.
	Lookup *format.Template
}

// readFollow must follow readKind.
func (j *parsedJob) readFollow() {
	e, isSet := j.section.settings["follow"]
	if !isSet || e.value.Kind != yaml.MappingNode && !readField(j.section, "follow", false, parseBoolean) {
		return
	}
	switch {
	case j.kindSection == nil:
		return
	case j.Warmup == nil && j.Refresh == nil && j.Bloom == nil:
		j.section.addFieldError("follow", "applies to warmup, refresh and bloom jobs; remove it")
	case j.IsSeeded():
		j.section.addFieldError("follow", "would replace the keys that overwrite: false keeps; remove one")
	}
	j.Follow, j.Triggers.IsFollowed = &Follow{Action: FollowWrite}, true
	if e.value.Kind != yaml.MappingNode {
		return
	}
	s := j.section.openChild("follow")
	if j.Follow.Action = readField(s, "action", FollowWrite, newEnumParser(FollowWrite, FollowDelete)); j.Follow.Action == FollowDelete && j.Warmup == nil {
		s.addFieldError("action", "delete applies only to a warmup, since other jobs' keys must never be missing; remove it")
	}
	if ignoredKeys, isSet := s.settings["ignore_keys"]; isSet {
		for _, item := range listItems(ignoredKeys.value) {
			itemSection := &section{parser: s.parser, kind: "follow", line: item.Line, settings: map[string]entry{"ignore_keys": {name: "ignore_keys", line: item.Line, value: item}}}
			j.Follow.IgnoredKeys = append(j.Follow.IgnoredKeys, readField(itemSection, "ignore_keys", format.MustParseTemplate(""), j.parseIgnoredKey))
		}
	}
	tables, hasTables := s.settings["tables"]
	if hasTables && tables.value.Kind != yaml.MappingNode {
		s.addFieldError("tables", `must map each table to a query; write it like tables: {artist: "SELECT id FROM album WHERE artist_id = {id}"}`)
	} else if hasTables {
		for _, table := range s.listEntries(tables.value, strings.TrimSpace) {
			lookupSection := &section{parser: s.parser, kind: "follow", line: table.line, settings: map[string]entry{table.name: table}}
			j.Follow.Tables = append(j.Follow.Tables, FollowedTable{table.name, readField(lookupSection, table.name, nil, parseLookup)})
		}
	}
}

func parseLookup(text string) (*format.Template, error) {
	if strings.EqualFold(strings.TrimSpace(text), "reload") {
		return nil, nil
	}
	statement, err := sqltext.ExtractStatement(text)
	if err != nil {
		return nil, err
	}
	if params := sqltext.ListParams(statement); len(params) > 0 {
		return nil, fmt.Errorf("has the parameter $%d; name a column of the changed row instead, like {id}", params[0])
	}
	template, err := format.ParseTemplate(statement)
	if err == nil && len(template.Columns) == 0 {
		err = fmt.Errorf("names no column of the changed row; add one like {id}, or write reload")
	}
	return &template, err
}

func parsePublication(text string) (string, error) {
	if text == "" || len(text) > maxIdentifierBytes || strings.ContainsRune(text, 0) {
		return "", fmt.Errorf("%q must have 1 to %d bytes; write it like %s", text, maxIdentifierBytes, defaultPublication)
	}
	return text, nil
}

// GetPublication returns the publication that followed jobs read.
func (p Postgres) GetPublication() string { return cmp.Or(p.Publication, defaultPublication) }

// GetPrimary returns the settings that reach the primary directly.
func (p Postgres) GetPrimary() Postgres {
	if p.PrimaryURL != "" {
		p.URL, p.URLFile, p.PrimaryURL, p.PrimaryURLFile = p.PrimaryURL, p.PrimaryURLFile, "", ""
	}
	return p
}

// LoadReplicationConfig is LoadConfig for the stream of followed jobs.
func (p Postgres) LoadReplicationConfig() (*pgconfig.Config, error) {
	if p.ReplicationURL == "" {
		return p.GetPrimary().LoadConfig()
	}
	return p.loadConfig("replication_url", p.ReplicationURL, p.ReplicationURLFile)
}

// parseIgnoredKey refuses an entry of ignore_keys that would silently match none of the intended keys.
func (j *parsedJob) parseIgnoredKey(text string) (format.Template, error) {
	ignored, err := format.ParseTemplate(text)
	if err != nil {
		return ignored, err
	}
	if strings.Contains(strings.ReplaceAll(text, "{'*'}", ""), "*") {
		return ignored, fmt.Errorf("%q is a glob, not a key template; write %q, or {'*'} for a literal *", text, strings.ReplaceAll(text, "*", "{any}"))
	}
	templates := j.Templates()
	mayOverlap := func(template format.Template) bool {
		if template.String() == "" { // the key has its own error
			return true
		}
		if len(ignored.Columns) == 0 {
			return template.Matches(ignored.Literals[0])
		}
		return strings.HasPrefix(template.Literals[0], ignored.Literals[0]) || strings.HasPrefix(ignored.Literals[0], template.Literals[0])
	}
	if len(templates) > 0 && !slices.ContainsFunc(templates, mayOverlap) {
		return ignored, fmt.Errorf("%q matches no key of the template %q; write the whole key, with its prefix", text, templates[0].String())
	}
	return ignored, ignored.CheckPlaceholders(nil)
}
