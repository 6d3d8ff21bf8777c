// Package expiry spreads the expiry of a job's keys evenly, and keeps it out of windows.
package expiry

import (
	"errors"
	"math"
	"math/rand/v2"
	"time"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/schedule"
	"github.com/preheat/preheat/jobs"
)

// ErrNoGap means that keys could only expire inside a window.
var ErrNoGap = errors.New("the job's windows leave no gap in which its keys could expire; shorten them")

const (
	// Keys share an expiry time, and so one command, in groups of up to 1/groupSizeDivisor of the keys already assigned per
	// second. Small jobs thus stay exact, and the maximum imbalance of two groups is at most a tenth of a second's keys.
	groupSizeDivisor = 20
	maxGroupSize     = 256
	// toleranceMillis allows for envelopes, which round up to seconds, and for the error in reading Redis's clock.
	toleranceMillis = 2000
)

// Plan assigns expiry times for one run. The jitter is divided into cells of at
// most a second, and each round visits every cell once, in golden-ratio steps,
// so no second is more than one group ahead of another. The cells cover only the
// gaps between windows. They are fixed to the clock, which keeps expiry flat
// while a slow run moves its range forward.
// All times are Unix milliseconds.
type Plan struct {
	lifetime jobs.Lifetime
	windows  schedule.Calendars
	// Outlives, if set, is a plan whose range this one starts after.
	Outlives *Plan
	// GetMinExpiry, if set, returns a time before which no key that is written at now may expire.
	GetMinExpiry func(now int64) int64

	// The range is rangeLength of free time from rangeOffset in gaps. It was computed at computedAt.
	gaps                                 gapList
	rangeOffset, rangeLength, computedAt int64
	// phase is the free time before gaps, which keeps the cells in position when gaps is replaced.
	phase int64

	// cancelled is sorted by End.
	cancelled []schedule.Window
	// gapsByStart memoizes getGapsFrom.
	gapsByStart map[int64]gapList
	relocations []relocation

	jitterMillis, cellCount, stride int64
	cellIndex, visitedCellCount     int64
	offsetInCell                    time.Duration
	roundOffsets                    format.EvenSequence
	assignedCount, remainingInGroup int64
	groupSize                       int64

	// Earliest and Latest bound the times assigned so far; 0 before the first.
	Earliest, Latest int64
}

// NewPlan returns a plan whose times lie outside the windows.
func NewPlan(lifetime jobs.Lifetime, windows schedule.Calendars) *Plan {
	p := &Plan{lifetime: lifetime, windows: windows.BuildIndex(), jitterMillis: max(lifetime.Jitter.Milliseconds(), 1), roundOffsets: format.NewEvenSequence()}
	p.cellCount = (p.jitterMillis + 999) / 1000
	for p.stride = int64(float64(p.cellCount) / math.Phi); computeGCD(p.stride, p.cellCount) != 1; {
		p.stride++
	}
	p.cellIndex = rand.Int64N(p.cellCount)
	return p
}

func computeGCD(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// GetRange returns when keys that are written now expire: in the gaps between windows in [from, to).
func (p *Plan) GetRange(now int64) (from, to int64, err error) {
	if err := p.updateRange(now); err != nil {
		return 0, 0, err
	}
	return p.gaps.getTime(p.rangeOffset), p.gaps.getTime(p.rangeOffset+p.rangeLength-1) + 1, nil
}

func (p *Plan) updateRange(now int64) error {
	// Searching the windows is slow, so the result is cached for a small part of the TTL.
	if p.rangeLength != 0 && now-p.computedAt <= min(p.lifetime.TTL.Milliseconds()/100, 100) {
		return nil
	}
	earliest := now + p.lifetime.TTL.Milliseconds()
	if p.GetMinExpiry != nil {
		earliest = max(earliest, p.GetMinExpiry(now))
	}
	if p.Outlives != nil {
		_, end, err := p.Outlives.GetRange(now)
		if err != nil {
			return err
		}
		earliest = max(earliest, end)
	}
	offset := p.gaps.getOffset(earliest)
	if earliest < p.gaps.start || 2*offset >= p.gaps.length {
		// Twice the jitter, so that the range can advance for a long time without another search.
		gaps := findGaps(p.windows, earliest, 2*p.jitterMillis)
		if gaps.length == 0 {
			return ErrNoGap
		}
		p.gaps, p.phase, offset = gaps, p.phase+offset, 0
	}
	p.rangeOffset, p.rangeLength, p.computedAt = offset, min(p.jitterMillis, p.gaps.length-offset), now
	return nil
}

// getTimeInRange returns the time that is offset into the jitter, modulo its length.
func (p *Plan) getTimeInRange(offset int64) int64 {
	offset = (offset%p.jitterMillis + p.jitterMillis) % p.jitterMillis
	if p.rangeLength < p.jitterMillis { // findGaps reached its limit
		offset = int64(float64(offset) / float64(p.jitterMillis) * float64(p.rangeLength))
	}
	return p.gaps.getTime(p.rangeOffset + offset)
}

// AssignNext returns the expiry of one more key.
func (p *Plan) AssignNext(now int64) (int64, error) {
	if err := p.updateRange(now); err != nil {
		return 0, err
	}
	if p.remainingInGroup == 0 {
		p.startNextGroup()
	}
	p.remainingInGroup--
	p.assignedCount++
	position := (p.cellIndex*p.jitterMillis + int64(p.offsetInCell)) / p.cellCount
	at := p.getTimeInRange(position - p.phase - p.rangeOffset)
	if p.Earliest == 0 || at < p.Earliest {
		p.Earliest = at
	}
	p.Latest = max(p.Latest, at)
	return at, nil
}

func (p *Plan) startNextGroup() {
	if p.visitedCellCount%p.cellCount == 0 {
		p.groupSize = min(max(p.assignedCount/p.cellCount/groupSizeDivisor, 1), maxGroupSize)
		p.offsetInCell = p.roundOffsets.Next(time.Duration(p.jitterMillis))
	}
	p.visitedCellCount++
	p.cellIndex, p.remainingInGroup = (p.cellIndex+p.stride)%p.cellCount, p.groupSize
}

// EstimatePeak returns the maximum number of keyCount keys that expire in one second.
func EstimatePeak(keyCount int64, jitter time.Duration) int64 {
	perSecond := int64(math.Ceil(float64(keyCount) / max(jitter.Seconds(), 1)))
	return min(keyCount, perSecond+min(perSecond/groupSizeDivisor, maxGroupSize))
}

// Bounds are the expiry times at which a key needs no renewal.
type Bounds struct{ from, to int64 }

// Contains reports whether at is within the bounds.
func (b Bounds) Contains(at int64) bool { return b.from <= at && at <= b.to }

// GetAcceptableBounds bounds the expiry of a key that needs no renewal: it has half its
// TTL left, lasts until the next run, and is not far beyond what the plan would give.
func (p *Plan) GetAcceptableBounds(now, nextRun time.Time) Bounds {
	from, to, err := p.GetRange(now.UnixMilli())
	if err != nil {
		return Bounds{}
	}
	earliest := max(now.Add(p.lifetime.TTL/2).UnixMilli(), nextRun.UnixMilli())
	// Like a new key, it must outlive a window that begins before the range does.
	if window, ok := p.windows.NextWindow(now); ok && window.From.UnixMilli() <= from {
		earliest = max(earliest, window.End.UnixMilli())
	}
	return Bounds{earliest, to + toleranceMillis}
}
