package state

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/schedule"
)

// maxPreviousWindows bounds Event.PreviousWindows; the oldest are dropped.
const maxPreviousWindows = 20

// ErrEventConflict is wrapped by the error of a change that contradicts the stored events.
var ErrEventConflict = errors.New("conflict")

// Event makes a preload cover several jobs. It is part of one Control, so it changes atomically.
type Event struct {
	Jobs   []EventJob        `json:"jobs"`
	Params map[string]string `json:"params,omitempty"`
	// PreviousWindows are those that the event was moved from. They count as cancelled.
	PreviousWindows []schedule.Window `json:"previous_windows,omitempty"`
}

// EventJob is one job of an event. ParamNames select the Event.Params that apply to it.
type EventJob struct {
	Name       string   `json:"name"`
	ParamNames []string `json:"param_names,omitempty"`
}

// ListJobNames returns the jobs of a preload or of an event.
func (c Control) ListJobNames() []string {
	if c.Event == nil {
		return []string{c.Job}
	}
	names := make([]string, len(c.Event.Jobs))
	for i, job := range c.Event.Jobs {
		names[i] = job.Name
	}
	return names
}

// SplitByJob returns one preload for each job of a stored event. They share its ID.
func (c Control) SplitByJob() (preloads []Control) {
	for _, name := range c.ListJobNames() {
		c.Job = name
		preloads = append(preloads, c)
	}
	return preloads
}

// listPreloads is SplitByJob, followed by cancelled preloads for the event's previous windows.
func (c Control) listPreloads() []Control {
	preloads := c.SplitByJob()
	if c.Event != nil {
		for _, window := range c.Event.PreviousWindows {
			c.Window, c.IsCancelled = window, true
			preloads = append(preloads, c.SplitByJob()...)
		}
	}
	return preloads
}

// GetParams returns the params that a preload overrides in its job.
func (c Control) GetParams() map[string]string {
	if c.Event == nil || len(c.Event.Params) == 0 {
		return nil
	}
	params := map[string]string{}
	if i := slices.IndexFunc(c.Event.Jobs, func(job EventJob) bool { return job.Name == c.Job }); i >= 0 {
		for _, name := range c.Event.Jobs[i].ParamNames {
			params[name] = c.Event.Params[name]
		}
	}
	return params
}

// ListEvents returns each named event and each unnamed preload once, cancelled and past ones too, by start.
func (c Controls) ListEvents() (events []Control) {
	for _, control := range c.byField {
		if control.ID != "" {
			events = append(events, control)
		}
	}
	slices.SortFunc(events, comparePreloads)
	return events
}

// FindEventParams returns the event that overrides params of the job at t, which it does from its lead to its end.
func (c Controls) FindEventParams(job string, t time.Time) (event Control, params map[string]string) {
	for _, preload := range c.preloadsByJob[job] {
		if !preload.IsCancelled && !t.Before(preload.From) && t.Before(preload.End) {
			if params = preload.GetParams(); len(params) > 0 {
				return preload, params
			}
		}
	}
	return Control{}, nil
}

// checkParamConflicts refuses an event whose window overlaps that of another one with other params for the same job.
func (c Controls) checkParamConflicts(event Control) error {
	for _, preload := range event.SplitByJob() {
		params := preload.GetParams()
		for _, other := range c.preloadsByJob[preload.Job] {
			if len(params) == 0 || other.IsCancelled || strings.EqualFold(other.ID, event.ID) || !other.From.Before(event.End) || !event.From.Before(other.End) {
				continue
			}
			if otherParams := other.GetParams(); len(otherParams) > 0 && !maps.Equal(params, otherParams) {
				return fmt.Errorf("%w: event %q overlaps this window, lead included, and gives job %q other params", ErrEventConflict, other.ID, preload.Job)
			}
		}
	}
	return nil
}

// AddEvent stores an event under name, or under a random ID if name is empty. Repeating it changes nothing.
// The name of an event that is cancelled or over can be used again.
func (s *Store) AddEvent(ctx context.Context, name string, event Event, window schedule.Window, by string) (Control, error) {
	controls, err := s.ReadControls(ctx)
	if err != nil {
		return Control{}, err
	}
	isEqual := func(stored Control) bool {
		return !stored.IsCancelled && stored.Event != nil && stored.HasSameTimes(window) && stored.Event.hasSameJobsAndParams(event)
	}
	storedEvents := controls.ListEvents()
	if i := slices.IndexFunc(storedEvents, func(stored Control) bool {
		return isEqual(stored) && (name == "" || strings.EqualFold(stored.ID, name))
	}); i >= 0 {
		return storedEvents[i], nil
	}
	if len(controls.preloads)+len(event.Jobs) > maxPreloads {
		return Control{}, fmt.Errorf("add an event of %d jobs: the limit of %d one-off preloads is reached; use `peak:` for windows that repeat", len(event.Jobs), maxPreloads)
	}
	if name == "" {
		name = strings.ToLower(generateToken())
	}
	return s.changeControl(ctx, formatPreloadField(strings.ToLower(name)), by, func(stored *Control) error {
		if stored.ID != "" && stored.IsActive(time.Now()) && !isEqual(*stored) {
			return fmt.Errorf("%w: event %q already exists; move it, or cancel it first", ErrEventConflict, stored.ID)
		}
		stored.ID, stored.Job, stored.Event, stored.IsCancelled = name, "", &event, false
		stored.setWindow(window)
		return controls.checkParamConflicts(*stored)
	})
}

func (e *Event) hasSameJobsAndParams(other Event) bool {
	return maps.Equal(e.Params, other.Params) && slices.EqualFunc(e.Jobs, other.Jobs, func(a, b EventJob) bool {
		return a.Name == b.Name && slices.Equal(a.ParamNames, b.ParamNames)
	})
}

// setWindow gives window a new revision, so that it is preloaded even if an earlier one had the same times.
func (c *Control) setWindow(window schedule.Window) {
	c.Window = window
	c.Revision = c.Changed.UnixMicro()
}

// MoveEvent replaces the window of an event, or of an unnamed preload, with the result of computeWindow.
func (s *Store) MoveEvent(ctx context.Context, name string, computeWindow func(stored Control) (schedule.Window, error), by string) (Control, error) {
	controls, err := s.ReadControls(ctx)
	if err != nil {
		return Control{}, err
	}
	return s.changeControl(ctx, formatPreloadField(strings.ToLower(name)), by, func(stored *Control) error {
		if stored.ID == "" {
			return newNoPreloadError(name)
		}
		if stored.IsCancelled {
			return fmt.Errorf("%w: event %q is cancelled; add it again", ErrEventConflict, stored.ID)
		}
		window, err := computeWindow(*stored)
		if err != nil || window.HasSameTimes(stored.Window) {
			return err
		}
		if stored.Event == nil {
			stored.Event = &Event{Jobs: []EventJob{{Name: stored.Job}}}
		}
		previousWindows := append(stored.Event.PreviousWindows, stored.Window)
		stored.Event.PreviousWindows = previousWindows[max(len(previousWindows)-maxPreviousWindows, 0):]
		stored.setWindow(window)
		return controls.checkParamConflicts(*stored)
	})
}

func newNoPreloadError(name string) error {
	return fmt.Errorf("%w: %q; `preheat schedule list` shows the names and IDs", ErrNoPreload, name)
}

// IsActive reports whether a preload is not cancelled, and its window ends after now.
func (c Control) IsActive(now time.Time) bool { return !c.IsCancelled && c.End.After(now) }
