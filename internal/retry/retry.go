// Package retry repeats operations that fail with transient errors.
package retry

import (
	"context"
	"errors"
	"time"

	"github.com/cenkalti/backoff/v5"
)

type transientError struct{ error }

func (e transientError) Unwrap() error { return e.error }

// MarkTransient marks err as one that a retry may resolve, such as a closed connection.
func MarkTransient(err error) error { return transientError{err} }

// IsTransient reports whether err was marked with MarkTransient, and Do has not exhausted its retries.
func IsTransient(err error) bool {
	return HasTransientCause(err) && !errors.As(err, new(retriesExhaustedError))
}

// HasTransientCause reports whether err was marked with MarkTransient, even if Do has exhausted its retries.
func HasTransientCause(err error) bool { return errors.As(err, new(transientError)) }

// retriesExhaustedError wraps the last transient error of Do, so that an outer Do does not multiply the attempts.
type retriesExhaustedError struct{ error }

func (e retriesExhaustedError) Unwrap() error { return e.error }

// minAttempts is the minimum number of calls to an operation that keeps returning transient errors, even if one call takes
// longer than retryTimeout.
const minAttempts = 3

// Do calls operation until it succeeds or returns an error that is not transient. After minAttempts, it stops once
// retryTimeout has elapsed since the first failure. onRetry, if not nil, is called before each delay.
//
// backoff.Retry has no minimum of attempts, counts its timeout from the first call, and drops the last error on cancellation.
func Do(ctx context.Context, retryTimeout time.Duration, onRetry func(error, time.Duration), operation func() error) error {
	delays := backoff.ExponentialBackOff{
		InitialInterval: 50 * time.Millisecond, MaxInterval: time.Second, Multiplier: 2, RandomizationFactor: 0.3,
	}
	var deadline time.Time
	for attempt := 1; ; attempt++ {
		err := operation()
		if !IsTransient(err) || ctx.Err() != nil {
			return err
		}
		if deadline.IsZero() {
			deadline = time.Now().Add(retryTimeout)
		}
		delay := delays.NextBackOff()
		if attempt >= minAttempts && time.Until(deadline) < delay {
			return retriesExhaustedError{err}
		}
		if onRetry != nil {
			onRetry(err, delay)
		}
		if Sleep(ctx, delay) != nil {
			return errors.Join(context.Cause(ctx), err)
		}
	}
}

// Sleep waits for duration, or returns the cause of ctx if that ends first.
func Sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(duration):
		return nil
	}
}
