package load

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/ratelimit"
	"github.com/preheat/preheat/jobs"
)

// The label indexes of scannedList.
const (
	// scannedExpiring is recognizably a cache entry of the job: it has a TTL, and its name has typed values.
	scannedExpiring uint16 = iota + 1
	// scannedProtected may be another application's key, or an application's only copy of a value.
	scannedProtected
)

// fillCandidates are the keys of a job's templates that its last reload has not written or pruned.
type fillCandidates struct {
	// ownKeys are on the job's list. There are some only under an event's params, which select a subset of the rows.
	ownKeys *keyQueue
	// preloadedKeys were written under other params: those of an event, or of `run --param`.
	preloadedKeys               *keyQueue
	expiringKeys, protectedKeys *keyQueue
}

func (p *fillPruner) findCandidates(ctx context.Context) (c fillCandidates, err error) {
	c = fillCandidates{p.log.newKeyQueue(), p.log.newKeyQueue(), p.log.newKeyQueue(), p.log.newKeyQueue()}
	p.Registry.listedKeys = &listedKeys{}
	p.Registry.listedKeys.listings.ReserveCapacity(int(min(p.LastRowCount, maxHashedKeys)))
	if err := p.Registry.readKeys(ctx, p.log, nil); err != nil {
		return c, err
	}
	p.RateLimiter.BeginPhase("looking for the application's keys", 0)
	for _, template := range p.Job.Templates() {
		if err := p.scanTemplate(ctx, template); err != nil {
			return c, err
		}
	}
	if !p.hasScannedKeys {
		return c, nil
	}
	return c, p.log.forEachKey(ctx, func(facts *keyFacts) error {
		listLabel, isListed := p.Registry.getLabel(facts)
		switch label := facts.labelIndexes[scannedList]; {
		case label == 0, p.isPrunable(facts) && !p.HasEventParams:
			return nil
		case p.isPrunable(facts):
			return c.ownKeys.addKey(facts.key, cache.Main)
		case isListed && listLabel.Template == p.Registry.label.Template:
			return c.preloadedKeys.addKey(facts.key, cache.Main)
		case label == scannedExpiring && !isListed:
			return c.expiringKeys.addKey(facts.key, cache.Main)
		}
		return c.protectedKeys.addKey(facts.key, cache.Main)
	})
}

// scanTemplate logs the keys of template that may be candidates.
func (p *fillPruner) scanTemplate(ctx context.Context, template format.Template) error {
	if len(template.Columns) == 0 {
		return nil
	}
	isPossibleKey, isTyped, err := p.newKeyPredicate(ctx, template)
	if err != nil {
		return err
	}
	var mu sync.Mutex
	visitPage := func(ctx context.Context, keys []string) error {
		mu.Lock()
		defer mu.Unlock()
		var candidates []cache.Entry
		for _, key := range keys {
			if (p.HasEventParams || !p.Registry.listedKeys.isCurrent([]byte(key))) && isPossibleKey(key) {
				candidates = append(candidates, cache.Entry{Key: []byte(key)})
			}
		}
		if err := p.logCandidates(ctx, candidates, isTyped); err != nil {
			return err
		}
		return p.RateLimiter.WaitIfSlow(ctx)
	}
	return p.Target.Retry(ctx, func() error { return p.Cache.ScanKeys(ctx, template.Glob(), ratelimit.New(), visitPage) })
}

func (p *fillPruner) logCandidates(ctx context.Context, candidates []cache.Entry, isTyped bool) error {
	if len(candidates) == 0 {
		return nil
	}
	stored, err := p.Target.ReadExpiries(ctx, candidates)
	for i := 0; i < len(stored) && err == nil; i++ {
		key, expireAt, listedKeys := candidates[i].Key, stored[i].ExpireAt, p.Registry.listedKeys
		if isPreloaded := listedKeys.mayContain(key) && !listedKeys.isCurrent(key); isPreloaded && expireAt > p.scan.MaxPreloadExpireAt {
			continue
		}
		label := scannedProtected
		if isTyped && expireAt != 0 {
			label = scannedExpiring
		}
		p.hasScannedKeys, p.unchecked.MaxExpireAt = true, max(p.unchecked.MaxExpireAt, expireAt)
		err = p.log.addLabel(key, scannedList, label)
	}
	return err
}

// newKeyPredicate returns a test for the keys that a row could give under template. isTyped is false if
// that test accepts another application's keys too, as it accepts user:lock under user:{name}.
func (p *fillPruner) newKeyPredicate(ctx context.Context, template format.Template) (isPossibleKey func(string) bool, isTyped bool, err error) {
	pattern, isTyped := p.compileKeyPattern(template)
	// A text value could contain the separator. Unless one of the job's does, user:ann:cart is not a key of user:{name}.
	maxSeparatorCount := strings.Count(template.String(), keySeparator)
	if !isTyped {
		err = p.log.forEachKey(ctx, func(facts *keyFacts) error {
			if p.isPrunable(facts) {
				maxSeparatorCount = max(maxSeparatorCount, strings.Count(string(facts.key), keySeparator))
			}
			return nil
		})
	}
	otherJobs := slices.DeleteFunc(slices.Clone(p.Config.Jobs), func(job *jobs.Job) bool { return job.Name == p.Job.Name || job.Follow != nil })
	return func(key string) bool {
		return pattern.MatchString(key) && strings.Count(key, keySeparator) <= maxSeparatorCount && !p.Cache.Names.IsInternalKey(key) &&
			(p.Job.Follow == nil || !p.Job.Follow.IgnoresKey(key)) &&
			!slices.ContainsFunc(otherJobs, func(job *jobs.Job) bool { return job.MatchesKey(key) })
	}, isTyped, err
}

const (
	keySeparator   = ":"
	integerPattern = `(?:0|-?[1-9]\d*)`
)

var valuePatternsByType = map[string]string{
	"INT2": integerPattern, "INT4": integerPattern, "INT8": integerPattern, "NUMERIC": `-?\d+(?:\.\d+)?`,
	"UUID": `[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}`, "DATE": `\d{4}-\d\d-\d\d`,
}

// compileKeyPattern matches the keys of template whose values have their columns' types. isTyped is false if a
// type has no pattern, or if the template has no literal and so names no namespace.
func (l *Loader) compileKeyPattern(template format.Template) (pattern *regexp.Regexp, isTyped bool) {
	expression, isTyped := "(?s)^"+regexp.QuoteMeta(template.Literals[0]), strings.Join(template.Literals, "") != ""
	for i, name := range template.Columns {
		column, _ := l.columns.Find(name) // the encoder has checked it
		valuePattern, hasPattern := valuePatternsByType[column.Type]
		if !hasPattern {
			valuePattern, isTyped = ".*", false
		}
		expression += valuePattern + regexp.QuoteMeta(template.Literals[i+1])
	}
	return regexp.MustCompile(strings.ToValidUTF8(expression, "\uFFFD") + "$"), isTyped
}
