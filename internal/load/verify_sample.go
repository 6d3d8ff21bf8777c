package load

import (
	"context"
	"math/rand/v2"
	"slices"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/internal/source"
)

const (
	// minRowsPerSampledKey is the size of a job, relative to the sample, from which PostgreSQL preselects the keys.
	minRowsPerSampledKey = 20
	// preselectionFactor allows for chance, and for an expected row count that is too high.
	preselectionFactor = 1.5
)

// compareSample compares keys that are selected with equal probability.
func (v *Verifier) compareSample(ctx context.Context) error {
	isPreselected, err := v.logPreselectedKeys(ctx)
	if err == nil && !isPreselected {
		err = v.logAllKeys(ctx)
	}
	if err != nil {
		return err
	}
	sample, keyCount, err := v.drawSample(ctx)
	if err != nil {
		return err
	}
	if isPreselected {
		err = v.logSampledOrphans(ctx)
	} else {
		v.Result.KeyCount = keyCount
	}
	if err != nil {
		return err
	}
	c, err := v.buildKeyClasses(ctx)
	if err != nil {
		return err
	}
	if _, err := v.applyScope(ctx, Scope{Keys: sample}, v.verifyPart); err != nil {
		return err
	}
	return v.checkWholeJob(ctx, c)
}

func (v *Verifier) logAllKeys(ctx context.Context) error {
	if err := v.Registry.readKeys(ctx, v.log, nil); err != nil {
		return err
	}
	counts, err := v.logKeys(ctx, Scope{}, outcomeSeen)
	v.Result.RowCount, v.Result.NullRowCount = counts.Rows, counts.NullRows
	return err
}

// logPreselectedKeys has PostgreSQL count the rows and pick some, if the job is large and its keys can be looked up cheaply.
func (v *Verifier) logPreselectedKeys(ctx context.Context) (isPreselected bool, err error) {
	column, canLookUp := v.findLookupColumn()
	sampleSize := float64(v.options.Sample)
	if !canLookUp || len(v.shape.Key.Columns) > 1 || v.strategy.firstRange == nil || preselectionFactor*sampleSize > maxLookups/2 ||
		float64(v.strategy.expectedRowCount) < minRowsPerSampledKey*sampleSize {
		return false, nil
	}
	var values []string
	var rowCount int64
	err = v.queryWithRetry(ctx, func(db *source.DB) (err error) {
		values, rowCount, err = db.ReadRandomValues(ctx, source.NewJobQuery(v.Job), column, (preselectionFactor*sampleSize+30)/float64(v.strategy.expectedRowCount))
		return err
	})
	if err != nil || len(values) < v.options.Sample {
		return false, err
	}
	preselected := &Selection{}
	for _, value := range values {
		for _, template := range v.Job.Templates() {
			preselected.Add([]byte(template.Literals[0] + value + template.Literals[1]))
		}
	}
	counts, err := v.logKeys(ctx, Scope{Keys: preselected}, outcomeSeen)
	if err != nil || counts.Rows-counts.NullRows < int64(v.options.Sample) {
		return false, err
	}
	v.Result.RowCount, v.Result.NullRowCount = rowCount, rowCount*counts.NullRows/counts.Rows
	v.Result.KeyCount = rowCount - v.Result.NullRowCount
	return true, nil
}

// drawSample selects from the logged keys that have a row, and counts those.
func (v *Verifier) drawSample(ctx context.Context) (sample *Selection, keyCount int64, err error) {
	var keys [][]byte
	seenCount := 0
	err = v.log.forEachKey(ctx, func(facts *keyFacts) error {
		if !facts.hasRow() {
			return nil
		}
		if facts.role != cache.Backup {
			keyCount++
		}
		if seenCount++; seenCount <= v.options.Sample {
			keys = append(keys, slices.Clone(facts.key))
		} else if i := rand.IntN(seenCount); i < v.options.Sample {
			keys[i] = slices.Clone(facts.key)
		}
		return nil
	})
	sample = &Selection{}
	for _, key := range keys {
		sample.Add(key)
	}
	return sample, keyCount, err
}

// logSampledOrphans looks for rows of a sample of the listed keys. It reads the whole list only if some have none.
func (v *Verifier) logSampledOrphans(ctx context.Context) error {
	listed, err := keylist.ReadSample(ctx, v.Cache, v.Job.Name, v.options.Sample, v.Job.MatchesKey)
	if err != nil {
		return err
	}
	keys := &Selection{}
	for _, key := range listed.Keys {
		keys.Add([]byte(key))
	}
	counts, err := v.logKeys(ctx, Scope{Keys: keys}, outcomeSeen)
	if err != nil || counts.Rows-counts.NullRows == int64(keys.Len()) {
		return err
	}
	return v.Registry.readKeys(ctx, v.log, keys)
}
