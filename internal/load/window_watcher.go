package load

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/schedule"
)

const (
	windowPollInterval = 400 * time.Millisecond
	windowReadTimeout  = 2 * time.Second
	// relocationShutdownTimeout bounds the last relocation of a run that was cancelled or timed out.
	relocationShutdownTimeout = 2 * time.Second
)

// windowWatcher applies changes of the job's windows to a run.
type windowWatcher struct {
	*Loader
	// changes has an element if keys must be relocated.
	changes chan struct{}
	// hasRelocations is true once any change has affected a written key.
	hasRelocations bool
	// windowIDs identifies the windows as they were last read.
	windowIDs map[windowID]bool
}

// WatchWindows makes Expiry follow added and cancelled windows, and moves the expiry of the keys
// that were written before such a change. Call stop once, after the run's last write.
func (l *Loader) WatchWindows(ctx context.Context) (stop func() error) {
	if len(l.Expiry.listPlans()) == 0 {
		return func() error { return nil }
	}
	w := &windowWatcher{Loader: l, changes: make(chan struct{}, 1), windowIDs: identifyWindows(l.Windows, l.CancelledWindows)}
	watchCtx, cancel := context.WithCancel(ctx)
	var workers sync.WaitGroup
	var pollErr, relocateErr error
	// Two goroutines, so that a long relocation does not delay the next change.
	workers.Go(func() { pollErr = w.pollWindows(watchCtx) })
	workers.Go(func() { relocateErr = w.relocateOnChange(watchCtx) })
	return func() error {
		cancel()
		workers.Wait()
		return cmp.Or(pollErr, relocateErr, w.finishRelocation(ctx))
	}
}

func (w *windowWatcher) pollWindows(ctx context.Context) (err error) {
	defer recovery.CapturePanic(&err)
	for err == nil && retry.Sleep(ctx, windowPollInterval) == nil {
		err = w.applyWindowChanges(ctx)
	}
	return err
}

// relocateOnChange returns only a panic: finishRelocation repeats the work, and reports its error.
func (w *windowWatcher) relocateOnChange(ctx context.Context) (err error) {
	defer recovery.CapturePanic(&err)
	var repeat <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-w.changes:
			// A batch that was in flight during the change is written with the old expiry.
			repeat = time.After(windowPollInterval)
		case <-repeat:
		}
		if err := w.relocateKeys(ctx); err != nil && ctx.Err() == nil {
			w.Log.Warn("will retry at the end of the run", "error", err)
		}
	}
}

// finishRelocation covers the last batches, and a change since the last poll.
func (w *windowWatcher) finishRelocation(ctx context.Context) error {
	if ctx.Err() == nil {
		if err := w.applyWindowChanges(ctx); err != nil {
			return err
		}
	} else {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(w.LeaseContext, relocationShutdownTimeout)
		defer cancel()
	}
	// Other jobs replace a key that has the expiry of a cancelled window.
	if ctx.Err() != nil || !w.hasRelocations && (!w.Job.IsSeeded() || !w.Expiry.mayHaveLateKeys()) {
		return nil
	}
	return w.relocateKeys(ctx)
}

// relocateKeys first extends the key list, without which a cancellation could not find the keys.
func (w *windowWatcher) relocateKeys(ctx context.Context) error {
	latest, err := w.Expiry.GetLatestExpiry()
	if err != nil {
		return err
	}
	listKey := w.Cache.Names.BuildJobKey(w.Job.Name, keylist.ListName)
	err = w.Cache.Retry(ctx, func() error {
		return w.Cache.Do(ctx, "pexpireat", listKey, latest.Add(w.Job.Timeout).UnixMilli(), "gt").Err()
	})
	if err == nil {
		_, err = w.Expiry.relocateKeys(ctx, w.Env)
	}
	return err
}

// applyWindowChanges keeps the last known windows while they cannot be read.
func (w *windowWatcher) applyWindowChanges(ctx context.Context) error {
	if w.ReadWindows == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, windowReadTimeout)
	defer cancel()
	windows, cancelled, err := w.ReadWindows(ctx)
	if err != nil {
		w.Log.Debug("cannot read the job's windows", "error", err)
		return nil
	}
	windows = w.addInitialWindows(windows, cancelled)
	windowIDs := identifyWindows(windows, cancelled)
	if maps.Equal(windowIDs, w.windowIDs) {
		return nil
	}
	w.windowIDs = windowIDs
	needsRelocation, err := w.Expiry.setWindows(windows, cancelled)
	if needsRelocation {
		w.Log.Info("the job's windows have changed; moving the expiry of the keys written so far")
		w.hasRelocations = true
		retry.SendSignal(w.changes)
	}
	return err
}

// addInitialWindows keeps the events that the run began with and that were not cancelled since.
// A repair begins with one that ReadWindows does not know, from its start to the next window's end.
func (w *windowWatcher) addInitialWindows(windows schedule.Calendars, cancelled []schedule.Window) schedule.Calendars {
	newCancellationsByEnd := map[int64]int{}
	for _, window := range cancelled {
		newCancellationsByEnd[window.End.UnixMilli()]++
	}
	for _, window := range w.CancelledWindows {
		newCancellationsByEnd[window.End.UnixMilli()]--
	}
	initialEvents, _ := w.Windows.SplitEvents()
	windows = slices.Clip(windows)
	for _, event := range initialEvents {
		if newCancellationsByEnd[event.End.UnixMilli()] <= 0 {
			windows = append(windows, event)
		}
	}
	return windows
}

// windowID is comparable, and equal for equal events or peaks.
type windowID struct {
	from, end   int64
	peak        string
	isCancelled bool
}

func identifyWindows(windows schedule.Calendars, cancelled []schedule.Window) map[windowID]bool {
	events, peaks := windows.SplitEvents()
	ids := make(map[windowID]bool, len(events))
	for _, event := range events {
		ids[windowID{from: event.From.UnixMilli(), end: event.End.UnixMilli()}] = true
	}
	for _, window := range cancelled {
		ids[windowID{from: window.From.UnixMilli(), end: window.End.UnixMilli(), isCancelled: true}] = true
	}
	for _, peak := range peaks {
		ids[windowID{peak: fmt.Sprint(peak)}] = true
	}
	return ids
}

func (e *Expiry) setWindows(windows schedule.Calendars, cancelled []schedule.Window) (needsRelocation bool, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.cancelled = cancelled
	for _, plan := range e.listPlans() {
		isAffected, err := plan.SetWindows(e.now().UnixMilli(), windows, cancelled)
		if err != nil {
			return needsRelocation, err
		}
		needsRelocation = needsRelocation || isAffected
	}
	return needsRelocation, nil
}
