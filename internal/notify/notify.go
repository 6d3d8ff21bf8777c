// Package notify posts changes of readiness to a webhook. It defines no readiness of its own.
//
// There is no leader. Every replica polls, and takes each step as one compare-and-set of sharedState, which holds
// what has been reported and the outbox. A replica reads that state before it reads the jobs, so its view of
// the jobs is never older than the view that produced the state, and a change is queued once.
package notify

import (
	"context"
	"errors"
	"reflect"
	"time"

	"github.com/preheat/preheat/internal/readiness"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/schedule"
)

const (
	pollInterval = 500 * time.Millisecond
	// shutdownTimeout is how long a stopping daemon waits for a request in flight, so that no other replica repeats it.
	shutdownTimeout = 2 * time.Second
)

// Service is the runner.Service that sends notifications. Without `notify` in the jobs file it uses no server.
type Service struct{ Kinds runner.Kinds }

// Serve implements runner.Service.
func (s Service) Serve(ctx context.Context, r *runner.Runner) {
	for ctx.Err() == nil {
		if url := r.GetConfig().NotifyURL; url != "" {
			newNotifier(r, s.Kinds, url).runLoop(ctx)
			continue
		}
		select {
		case <-ctx.Done():
		case <-time.After(pollInterval):
		}
	}
}

// notifier reports to one URL. Only the goroutine of runLoop uses its fields.
type notifier struct {
	runner  *runner.Runner
	webhook *webhook
	store   *stateStore
	monitor *readiness.Monitor
	jobs    *jobWatcher
	events  *eventWatcher
	outage  outageReporter
	sender  *sender
	// attemptEnded wakes the loop when a request ends.
	attemptEnded chan struct{}
}

func newNotifier(r *runner.Runner, kinds runner.Kinds, url string) *notifier {
	n := &notifier{runner: r, webhook: newWebhook(url), monitor: readiness.NewMonitor(r), attemptEnded: make(chan struct{}, 1)}
	n.store = &stateStore{runner: r, url: url}
	n.jobs = &jobWatcher{runner: r, monitor: n.monitor, kinds: kinds, startedAt: time.Now()}
	n.events = &eventWatcher{runner: r, kinds: kinds}
	n.sender, n.outage.sender = n.newSender(), n.newSender()
	return n
}

func (n *notifier) newSender() *sender {
	return &sender{replicaName: n.runner.Name, postNotification: n.webhook.postNotification, log: n.runner.Log, attemptEnded: n.attemptEnded}
}

// errConflict means that sharedState changed during a step, which must be repeated.
var errConflict = errors.New("the notification state changed concurrently")

// runLoop returns when ctx ends or a reload changes the URL.
func (n *notifier) runLoop(ctx context.Context) {
	// Requests outlive ctx by up to shutdownTimeout.
	requestCtx, cancelRequests := context.WithCancel(context.WithoutCancel(ctx))
	defer n.webhook.client.CloseIdleConnections()
	defer n.finishAttempt(requestCtx, cancelRequests)
	for ctx.Err() == nil && n.runner.GetConfig().NotifyURL == n.webhook.url {
		startedAt := time.Now()
		err := n.runStep(ctx, requestCtx)
		if errors.Is(err, errConflict) || ctx.Err() != nil {
			continue
		}
		if err != nil {
			n.reportOutage(err, startedAt)
		}
		n.outage.sender.updateOutbox(&n.outage.outbox, time.Now())
		n.outage.sender.startAttempt(requestCtx, n.outage.outbox)
		select {
		case <-ctx.Done():
		case <-n.attemptEnded:
		case <-time.After(time.Until(schedule.MinTime(startedAt.Add(pollInterval), n.events.findNextVerdictTime(startedAt)))):
		}
	}
}

func (n *notifier) runStep(ctx, requestCtx context.Context) error {
	if err := probeServers(ctx, n.runner); err != nil {
		return err
	}
	if err := n.store.syncState(ctx); err != nil || n.store.isRestoring() {
		return err
	}
	current := n.store.newest.clone()
	changedJobs, err := n.monitor.Sync(ctx)
	n.jobs.markChanged(changedJobs)
	if err != nil {
		return err
	}
	n.outage.queueRecovery(&current, time.Now())
	if err := n.jobs.queueChanges(ctx, &current); err != nil {
		return err
	}
	n.events.updateEvents(n.monitor.GetControls(), time.Now())
	if err := n.events.queueVerdicts(ctx, &current); err != nil {
		return err
	}
	n.sender.updateOutbox(&current.Outbox, time.Now())
	if current.Revision == 0 || !reflect.DeepEqual(n.store.newest, current) {
		if err := n.store.writeState(ctx, current); err != nil {
			return err
		}
	}
	n.jobs.commitReviews()
	n.outage.reset()
	n.sender.startAttempt(requestCtx, current.Outbox)
	return nil
}

// finishAttempt ends the request in flight and stores its result, so that another replica continues at once.
func (n *notifier) finishAttempt(ctx context.Context, cancelRequests context.CancelFunc) {
	defer cancelRequests()
	defer time.AfterFunc(shutdownTimeout, cancelRequests).Stop()
	n.outage.sender.waitForAttempt()
	n.sender.waitForAttempt()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	for err := errConflict; errors.Is(err, errConflict); {
		err = n.store.syncState(ctx)
		if current := n.store.newest.clone(); err == nil && n.sender.applyResult(&current.Outbox, time.Now()) {
			err = n.store.writeState(ctx, current) // after another error, the claim expires
		}
	}
}
