package schedule

import (
	"sync/atomic"
	"time"

	"github.com/robfig/cron/v3"

	"github.com/preheat/preheat/internal/human"
)

// calendarCron fires at wall-clock times in a zone. At a UTC offset change, a schedule for every hour keeps its interval
// in real time. Any other fires once: at the end of a gap, and at the first occurrence in a fold.
//
// Its slots are in UTC, so that equal slots are equal values on every replica.
type calendarCron struct {
	source string
	fields []string
	// wall works on clock readings that are held in UTC, which has no gaps or folds.
	wall *cron.SpecSchedule
	// days is nil if wall alone decides.
	days *dayRule
	zone *time.Location
	// The latest results are cached, since each readiness report asks again for every job, and a search can take a millisecond.
	cachedNext, cachedLast atomic.Pointer[cachedSlot]
}

// cachedSlot is the result of Next or Last for the Unix seconds in [from, until).
type cachedSlot struct {
	from, until int64
	slot        time.Time
}

func (c *cachedSlot) appliesTo(t time.Time) bool {
	return c != nil && c.from <= t.Unix() && t.Unix() < c.until
}

func (c *calendarCron) String() string { return c.source }

func (c *calendarCron) firesEveryHour() bool {
	const allHours = 1<<24 - 1
	return c.wall.Hour&allHours == allHours
}

// maxSearchYears exceeds the 40 years that can pass between two February 29s on the same weekday.
const maxSearchYears = 45

// findNextWallTime returns the first clock reading after wall that matches, or zero if none does.
func (c *calendarCron) findNextWallTime(wall time.Time) time.Time {
	const day = 24 * time.Hour
	for limit := wall.AddDate(maxSearchYears, 0, 0); wall.Before(limit); {
		next := c.wall.Next(wall)
		if c.days == nil || next.IsZero() || c.days.matchesDate(next) {
			return next
		}
		date := next.Truncate(day).Add(day)
		for !c.days.matchesDate(date) && date.Before(limit) {
			date = date.Add(day)
		}
		wall = date.Add(-time.Second)
	}
	return time.Time{}
}

func (c *calendarCron) Next(t time.Time) time.Time {
	if cached := c.cachedNext.Load(); cached.appliesTo(t) {
		return cached.slot
	}
	slot := c.findNextSlot(t)
	c.cachedNext.Store(&cachedSlot{t.Unix(), slot.Unix(), slot})
	return slot
}

func (c *calendarCron) Last(t time.Time) time.Time {
	if cached := c.cachedLast.Load(); cached.appliesTo(t) {
		return cached.slot
	}
	slot := c.findLastSlot(t)
	c.cachedLast.Store(&cachedSlot{slot.Unix(), c.Next(slot).Unix(), slot})
	return slot
}

// findNextSlot iterates over the time ranges in which the zone's offset is constant.
func (c *calendarCron) findNextSlot(t time.Time) time.Time {
	for from := t.Truncate(time.Second).Add(time.Second).In(c.zone); ; {
		offset := human.GetUTCOffset(from)
		start, end := getZoneBounds(from)
		if !c.firesEveryHour() && !start.IsZero() {
			// The clocks went back by shift, or forward if it is negative.
			shift := human.GetUTCOffset(start.Add(-time.Second)) - offset
			if foldEnd := start.Add(shift); from.Before(foldEnd) || (shift < 0 && from.Equal(start)) {
				from = foldEnd
			}
		}
		slot := c.findNextWallTime(from.UTC().Add(offset - time.Second)).Add(-offset)
		if slot.Before(start) {
			return start.UTC() // its time was skipped
		}
		if end.IsZero() || slot.Before(end) {
			return slot
		}
		from = end
	}
}

// getZoneBounds is ZoneBounds, which for zones given by a rule ends a leap year a day early.
func getZoneBounds(t time.Time) (start, end time.Time) {
	start, end = t.ZoneBounds()
	if !end.IsZero() && !end.After(t) {
		end = end.Add(24 * time.Hour)
	}
	return start, end
}

// findLastSlot is derived from Next, so that the two always agree.
func (c *calendarCron) findLastSlot(t time.Time) time.Time {
	var slot time.Time
	for lookback := time.Second; ; lookback *= 4 {
		if slot = c.Next(t.Add(-lookback)); !slot.After(t) {
			break
		}
	}
	// No slot lies in (bound, t].
	for bound := t; !c.Next(slot).After(t); {
		middle := slot.Add(bound.Sub(slot) / 2)
		if next := c.Next(middle); next.After(t) {
			bound = middle
		} else {
			slot = next
		}
	}
	return slot
}
