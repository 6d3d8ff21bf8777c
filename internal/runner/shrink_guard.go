package runner

import (
	"errors"
	"fmt"
	"time"
)

// ErrShrunk means that the shrink guard stopped a run.
var ErrShrunk = errors.New("shrink guard")

// minGuardedRows is the previous row count below which only an empty result is refused.
const minGuardedRows = 100

// GuardShrink refuses a result that is empty, or smaller than lastRowCount by more than the
// ratio maxShrink. The usual cause is a failed import or a wrong database.
func (env *Env) GuardShrink(rowCount, lastRowCount int64, maxShrink float64) error {
	return env.GuardCount("rows", rowCount, lastRowCount, maxShrink)
}

func (env *Env) limitShrinkBaseline(count int64) {
	if env.maxShrinkBaseline == nil || count < *env.maxShrinkBaseline {
		env.maxShrinkBaseline = &count
	}
}

// WithShrinkBaseline returns a copy of env whose shrink guard compares a result with at most count.
func (env *Env) WithShrinkBaseline(count int64) *Env {
	changed := *env
	changed.limitShrinkBaseline(count)
	changed.UnswitchedTime = time.Time{}
	return &changed
}

// GuardCount is GuardShrink for any unit of a result's size, such as "keys".
func (env *Env) GuardCount(unit string, count, lastCount int64, maxShrink float64) error {
	if env.Force || env.IsPartial || maxShrink >= 1 {
		return nil
	}
	baseline := lastCount
	if env.maxShrinkBaseline != nil {
		baseline = min(baseline, *env.maxShrinkBaseline)
	}
	isEmptied := count == 0 && baseline > 0
	isShrunk := baseline >= minGuardedRows && float64(baseline-count) > maxShrink*float64(baseline)
	if !isEmptied && !isShrunk {
		return nil
	}
	baselineNote := ""
	if baseline < lastCount {
		baselineNote = fmt.Sprintf(" (%d are expected after the switch)", baseline)
	}
	return fmt.Errorf("%w: the query returned %d %s, and %d in the last good run%s, so nothing was removed; "+
		"if that is expected, run with --force or raise max_shrink", ErrShrunk, count, unit, lastCount, baselineNote)
}
