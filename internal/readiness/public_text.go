package readiness

import (
	"fmt"
	"regexp"
	"strings"
	"sync"

	"github.com/lib/pq/pqerror"

	"github.com/preheat/preheat/internal/state"
)

// Errors and warnings quote keys, members and values, and the HTTP listener has no login. The
// functions in this file use such a text only to select a constant, and never return a part of it.

// textCategory maps the texts that match pattern to a fixed description.
type textCategory struct {
	// getPattern compiles on its first call, since most commands need no category.
	getPattern  func() *regexp.Regexp
	description string
}

func newCategory(pattern, description string) textCategory {
	return textCategory{sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile("(?i)" + pattern) }), description}
}

func findCategory(categories []textCategory, text, fallback string) string {
	for _, category := range categories {
		if category.getPattern().MatchString(text) {
			return category.description
		}
	}
	return fallback
}

var errorCategories = []textCategory{
	newCategory(`did not fill the(ir)? key`, "HTTP responses did not fill the job's keys"),
	newCategory(`of [\d,]+ requests? failed`, "HTTP requests to the application failed"),
	newCategory(`that this job did not write`, "a row's key exists with another type, and the job did not write it"),
	newCategory(`--reseed`, "the seeded keys are lost or outdated; `preheat run JOB --reseed` seeds them"),
	newCategory(`shrink guard`, "the shrink guard refused a much smaller result"),
	newCategory(`row-level security|row_security`, "row-level security hides rows from the query"),
	newCategory(`maxmemory|out of memory|were evicted`, "Redis is at or too near maxmemory"),
	newCategory(`maxclients`, "Redis is at maxclients"),
	newCategory(`two rows|several rows|more than one row|different (values|rows|scores)`, "rows conflict on one key"),
	newCategory(`null_marker`, "a row's value equals null_marker"),
	newCategory(`is (NULL|NaN) in a row`, "a row has NULL or NaN in a column that needs a value"),
	newCategory(`than the limit|too big|proto-max-bulk-len`, "a key, value or filter exceeds a size limit"),
	newCategory(`settl(ed|ing)`, "the written keys could not be confirmed by a second read of the query"),
	newCategory(`columns changed`, "the query's columns changed during the run"),
	newCategory(`the query (has|takes) `, "the query's columns or parameters do not match the job"),
	newCategory(`flushed, restarted`, "Redis lost data during the run"),
	newCategory(`NOAUTH|WRONGPASS|user name or password`, "Redis rejected the credentials"),
	newCategory(`has no BF commands`, "Redis has no BF commands"),
	newCategory(`NOPERM`, "the Redis user is missing a permission"),
	newCategory(`(cannot reach|connect to) redis`, "cannot reach redis"),
	newCategory(`(cannot reach|connect to) postgres`, "cannot reach postgres"),
	newCategory(`redis at .*(does not answer|unresponsive|timed out)|deadline exceeded`, "redis is unresponsive"),
	newCategory(`postgres at .*(does not answer|unresponsive|timed out)`, "postgres is unresponsive"),
	newCategory(`standby|replica`, "a replica cannot be used"),
	newCategory(`format version|is damaged|is corrupt`, "stored state cannot be decoded"),
	newCategory(`\bpanic`, "an internal error (panic)"),
	newCategory(`\bfilter\b`, "the bloom filter could not be read or built"),
	newCategory(`\brefused\b`, "preheat refused the run"),
	newCategory(`postgres`, "a PostgreSQL error"),
	newCategory(`redis`, "a Redis error"),
}

var sqlStatePattern = regexp.MustCompile(`\(SQLSTATE ([0-9A-Z]{5})\)`)

// DescribeError returns the category of an error message. The result contains no row data.
func DescribeError(message string) string {
	// The last match, because the server's message precedes the code and may quote anything.
	if matches := sqlStatePattern.FindAllStringSubmatch(message, -1); matches != nil {
		if code := pqerror.Code(matches[len(matches)-1][1]); code.Name() != "" {
			return fmt.Sprintf("PostgreSQL error %s (%s)", code, code.Name())
		}
	}
	return findCategory(errorCategories, message, "an error")
}

// DescribeFailure returns why a run did not succeed. The result contains no row data.
func DescribeFailure(run state.Run) string {
	switch run.Outcome {
	case state.TimedOut:
		return "the run exceeded the job's timeout"
	case state.LostLease:
		return "the run lost its lease"
	case state.Abandoned:
		return "the run's process exited or was unresponsive"
	case state.Cancelled:
		return "a signal, a stop, a pause or a reload cancelled the run"
	case state.Missed:
		return "a scheduled time or a window passed with no run"
	}
	return DescribeError(run.Error)
}

var warningCategories = []textCategory{
	newCategory(`of [\d,]+ requests? failed`, "some HTTP requests failed"),
	newCategory(`--reseed`, "seeded keys differ from the query; see `preheat run JOB --reseed`"),
	newCategory(`earlier (key )?template`, "keys of an earlier key template remain"),
	newCategory(`^a catch-up is owed`, "a catch-up waits for open transactions"),
	newCategory(`evicted`, "Redis evicted some of the job's keys"),
	newCategory(`orphaned`, "keys may be orphaned"),
	newCategory(`is NULL`, "rows with a NULL were skipped"),
	newCategory(`capacity`, "the filter is over its capacity"),
	newCategory(`preload has not run`, "the window's preload has not run yet"),
	newCategory(`over a day from now`, "expiry was not compared with the next window, which is over a day away"),
	newCategory(`params were overridden`, "params were overridden"),
	newCategory(`did not answer a batch`, "a batch timed out, and may still be applied"),
	newCategory(`cliff`, "an expiry cliff remains"),
}

// DescribeWarning returns the category of a run's warning. The result contains no row data.
func DescribeWarning(message string) string {
	return findCategory(warningCategories, message, "the run reported a warning")
}

// waitPattern matches the complete wait reasons that consist of constants, numbers, times and process names.
var waitPattern = regexp.MustCompile(`^(rate limit of \d+ a second|queued: max_concurrent is \d+|` +
	`lease held by [\w.-]*:\d+/\w+( \([a-z-]+\))?|paused by ([\w.-]*:\d+/\w+|[\w.-]+@[\w.-]*) at [\w :+-]+|stopped until \d[\w :+-]+|` +
	`due \([a-z -]+\), but no daemon is alive|back-?off until [\w :+-]+: [\d,]+ failures? in a row)$`)

var waitCategories = []textCategory{
	newCategory(`^the application`, "the application is slow or asked for a pause"),
	newCategory(`^paused`, "paused"),
	newCategory(`^stopped until`, "stopped by an operator"),
	newCategory(`^for a lock on`, "for a PostgreSQL lock"),
	newCategory(`^queued`, "queued behind other jobs"),
	newCategory(`^lease held`, "another process holds the lease"),
	newCategory(`^back-?off.*evicts`, "backoff, because Redis evicts the keys that the job loads"),
	newCategory(`^back-?off`, "backoff before the next attempt"),
	newCategory(`transaction|commits`, "for open PostgreSQL transactions"),
	newCategory(`slow|latency`, "backoff, because Redis is slow"),
}

// DescribeWait returns Job.Waiting if it has a known format, and otherwise its category. The result contains no row data.
func DescribeWait(reason string) string {
	if reason == "" || waitPattern.MatchString(reason) {
		return reason
	}
	return findCategory(waitCategories, reason, findCategory(errorCategories, reason, "see `preheat status`"))
}

var (
	pausePattern    = regexp.MustCompile(`^paused by ([\w.-]*):(\d+)/\w+`)
	throttlePattern = regexp.MustCompile(`^rate limit|^the application|Redis (latency is|is slow)`)
)

// FormatWait labels Job.Waiting, or the result of DescribeWait, for display. A throttled run still makes progress.
func FormatWait(reason string) string {
	switch {
	case reason == "" || strings.HasPrefix(reason, "paused"):
		return pausePattern.ReplaceAllString(reason, "paused from host $1 (pid $2)")
	case throttlePattern.MatchString(reason):
		return "throttled: " + reason
	}
	return "waiting: " + reason
}
