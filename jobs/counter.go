package jobs

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/format"
)

// AfterLoss is what a counter job does about a key that Redis has lost.
type AfterLoss string

const (
	// ResumeAfterLoss seeds the key again from the database.
	ResumeAfterLoss AfterLoss = "resume"
	// StopAfterLoss waits for `run --reseed`.
	StopAfterLoss AfterLoss = "stop"
)

// Counter keeps an integer column equal to keys that the application increments.
type Counter struct {
	Key format.Template
	// Value is the column. It and the columns of Key belong to Table.
	Value string
	Table TableName
	// Interval is the time between write-backs.
	Interval   time.Duration
	AfterLoss  AfterLoss
	ShardCount int
}

// TableName is a table as the catalog spells it. An empty Schema means the search path.
type TableName struct{ Schema, Name string }

func (s *section) readCounter() *Counter {
	s.requireField("key", `"stock:{sku}"`)
	s.requireField("value", "stock")
	s.requireField("table", "deals")
	s.requireField("after_loss", "stop (for stock), or resume (for likes and views)")
	return &Counter{
		Key:        readField(s, "key", format.MustParseTemplate(""), s.parseCounterKey),
		Value:      readField(s, "value", "", parseNonEmpty),
		Table:      readField(s, "table", TableName{}, parseTableName),
		Interval:   readField(s, "every", time.Second, newDurationParser(10*time.Millisecond)),
		AfterLoss:  readField(s, "after_loss", "", newEnumParser(StopAfterLoss, ResumeAfterLoss)),
		ShardCount: readField(s, "shards", 1, newIntegerParser(1, format.MaxCounterShards)),
	}
}

// checkCounterJob rejects the job's settings that would have no effect on a counter.
func (j *parsedJob) checkCounterJob() {
	if j.Counter == nil {
		return
	}
	j.section.rejectFields("a counter job is always on, at the interval of counter.every; remove it", "schedule", "rate")
	if slices.ContainsFunc(j.Params, func(param Param) bool { return param.From != "" }) {
		j.section.addFieldError("params", "a counter job's params must be constants; remove from")
	}
}

// CanReseed reports whether `run --reseed` applies to the job.
func (j *Job) CanReseed() bool { return j.IsSeeded() || j.Counter != nil }

func (p *parser) parseCounterKey(text string) (format.Template, error) {
	template, err := p.parseKeyTemplate(text)
	if err == nil && len(template.Columns) == 0 {
		err = fmt.Errorf(`%q names no column, so it identifies no row; write it like "stock:{sku}"`, text)
	}
	return template, err
}

const sqlNamePattern = `("(?:[^"\x00]|"")+"|[A-Za-z_[:^ascii:]][\w$[:^ascii:]]*)`

var tableNamePattern = regexp.MustCompile(`^(?:` + sqlNamePattern + `\.)?` + sqlNamePattern + `$`)

// parseTableName follows SQL: a name is folded to lower case unless it is in double quotes.
func parseTableName(text string) (TableName, error) {
	match := tableNamePattern.FindStringSubmatch(strings.TrimSpace(text))
	if match == nil {
		return TableName{}, fmt.Errorf(`%q is not a table's name; write it like deals, shop.deals or '"Deals"'`, text)
	}
	normalizeName := func(name string) string {
		if strings.HasPrefix(name, `"`) {
			return strings.ReplaceAll(name[1:len(name)-1], `""`, `"`)
		}
		return strings.ToLower(name)
	}
	return TableName{Schema: normalizeName(match[1]), Name: normalizeName(match[2])}, nil
}

func encodeCounter(counter *Counter) string {
	return encodeObject(`"Key":`+encodeTemplate(&counter.Key), encodeMember("Value", counter.Value),
		encodeMember("Table", []string{counter.Table.Schema, counter.Table.Name}), encodeMember("ShardCount", counter.ShardCount))
}
