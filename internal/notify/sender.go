package notify

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/retry"
)

const (
	// groupingDelay is how long a job's change waits for others of its type.
	groupingDelay = 1400 * time.Millisecond
	// claimTimeout is how long a replica waits for another's request before it repeats it.
	claimTimeout  = requestTimeout + 5*time.Second
	minRetryDelay = 500 * time.Millisecond
	maxRetryDelay = 30 * time.Second
	// maxRetryAfter bounds the delay that a receiver may ask for.
	maxRetryAfter = 5 * time.Minute
	// A notification is dropped after maxNotificationAge, or after maxRejectionCount attempts if the receiver rejects it.
	maxNotificationAge = 6 * time.Hour
	maxRejectionCount  = 4
)

// sender delivers an outbox that it may share with other replicas. It measures each delay
// from its own first observation of a state, so the replicas' clocks need not agree.
type sender struct {
	replicaName      string
	postNotification func(context.Context, notification) error
	log              *slog.Logger
	attemptEnded     chan<- struct{}

	firstSeenByID map[string]time.Time
	observedClaim claim
	observedAt    time.Time
	// attempt is this sender's latest; nil before the first.
	attempt *attempt
}

// claim identifies the delivery state of an outbox's first notification.
type claim struct {
	notificationID, sender string
	attemptCount           int
}

func (o outbox) getClaim() claim {
	if len(o.Pending) == 0 {
		return claim{}
	}
	return claim{o.Pending[0].ID, o.Sender, o.AttemptCount}
}

type attempt struct {
	claim
	// err is valid once done is closed.
	done chan struct{}
	err  error
}

func (a *attempt) isInFlight() bool {
	select {
	case <-a.done:
		return false
	default:
		return true
	}
}

// updateOutbox applies the last attempt's result, and claims the first notification if it is due. It may be repeated after a failed write.
func (s *sender) updateOutbox(box *outbox, now time.Time) {
	s.applyResult(box, now)
	firstSeenByID := make(map[string]time.Time, len(box.Pending))
	for _, pending := range box.Pending {
		if firstSeenByID[pending.ID] = s.firstSeenByID[pending.ID]; firstSeenByID[pending.ID].IsZero() {
			firstSeenByID[pending.ID] = now
		}
	}
	s.firstSeenByID = firstSeenByID
	if current := box.getClaim(); current != s.observedClaim {
		s.observedClaim, s.observedAt = current, now
	}
	if len(box.Pending) > 0 && s.isAttemptDue(*box, now) {
		box.Sender, box.AttemptCount = s.replicaName, box.AttemptCount+1
	}
}

func (s *sender) isAttemptDue(box outbox, now time.Time) bool {
	switch {
	case box.Sender == s.replicaName, s.attempt != nil && s.attempt.isInFlight():
		return false
	case box.Sender != "":
		return now.Sub(s.observedAt) >= claimTimeout
	case box.AttemptCount > 0:
		return now.Sub(s.observedAt) >= box.RetryDelay
	}
	hasUrgentNotification := slices.ContainsFunc(box.Pending, func(n notification) bool { return !n.isGroup() })
	return hasUrgentNotification || now.Sub(s.firstSeenByID[box.Pending[0].ID]) >= groupingDelay
}

// applyResult reports whether the last attempt has ended and changes box.
func (s *sender) applyResult(box *outbox, now time.Time) (isChanged bool) {
	a, current := s.attempt, box.getClaim()
	if a == nil || a.isInFlight() || a.notificationID != current.notificationID || a.err != nil && a.claim != current {
		return false
	}
	response, _ := errors.AsType[responseError](a.err)
	if first := box.Pending[0]; a.err == nil || response.isRejection() && box.AttemptCount >= maxRejectionCount || now.Sub(first.QueuedAt) > maxNotificationAge {
		if a.err != nil {
			s.log.Error("notification dropped", "event", first.Event, "id", first.ID, "attempts", box.AttemptCount, "error", a.err)
		}
		*box = outbox{Pending: box.Pending[1:]}
		return true
	}
	backoff := min(minRetryDelay<<min(box.AttemptCount-1, 16), maxRetryDelay)
	box.Sender, box.RetryDelay = "", max(backoff, min(response.retryAfter, maxRetryAfter))
	return true
}

// startAttempt posts the first notification in the background, if the stored box has a new claim of this replica.
func (s *sender) startAttempt(ctx context.Context, box outbox) {
	if box.Sender != s.replicaName || s.attempt != nil && s.attempt.claim == box.getClaim() {
		return
	}
	a, first := &attempt{claim: box.getClaim(), done: make(chan struct{})}, box.Pending[0]
	s.attempt = a
	go func() {
		if a.err = s.postNotification(ctx, first); a.err != nil {
			s.log.Warn("notification failed", "event", first.Event, "id", first.ID, "attempt", a.attemptCount, "error", a.err)
		} else {
			s.log.Info("notification sent", "event", first.Event, "id", first.ID, "jobs", len(first.Jobs))
		}
		close(a.done)
		retry.SendSignal(s.attemptEnded)
	}()
}

func (s *sender) waitForAttempt() {
	if s.attempt != nil {
		<-s.attempt.done
	}
}
