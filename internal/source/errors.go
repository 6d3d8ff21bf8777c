package source

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/lib/pq"
	"github.com/lib/pq/pqerror"

	"github.com/preheat/preheat/internal/retry"
)

// retryTimeout bounds the retries after the first transient error.
const retryTimeout = 5 * time.Second

// Retry calls work, which must be idempotent, again after a transient error such as a terminated backend or a conflict with
// recovery. ErrBlockedSession is no failure of the server, so it resets the limits on attempts and time. log may be nil.
func Retry(ctx context.Context, log *slog.Logger, work func() error) error {
	logRetry := func(err error, wait time.Duration) {
		if log != nil {
			log.Warn("trying again", "in", wait.Round(time.Millisecond), "error", err)
		}
	}
	for {
		var blockedErr error
		err := retry.Do(ctx, retryTimeout, logRetry, func() error {
			err := work()
			if errors.Is(err, ErrBlockedSession) && ctx.Err() == nil {
				blockedErr, err = err, nil
			}
			return err
		})
		if blockedErr == nil {
			return err
		}
		logRetry(blockedErr, 0) // the next read waits in the lock's queue
	}
}

// ErrSchemaChanged means that the query's columns or their types differ from those that Describe returned,
// or that a table of its plan was replaced. The run must start over.
var ErrSchemaChanged = errors.New("the query's tables or columns changed during the run")

// ErrPermissionDenied means that the role is missing a privilege that the job needs.
var ErrPermissionDenied = errors.New("permission denied")

// finalError marks an error, such as the caller's, that DB.wrapError returns unchanged.
type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

// serverError is an error response of PostgreSQL.
type serverError struct {
	message string
	code    pqerror.Code
	// isLoginError is set if the server refused the connection, not a statement.
	isLoginError bool
}

func (e serverError) Error() string { return e.message }

func (e serverError) Is(target error) bool {
	return target == ErrPermissionDenied && e.code == pqerror.InsufficientPrivilege
}

// isUndefinedName reports whether the server found no table or column of a name.
func isUndefinedName(err error) bool {
	reply, _ := errors.AsType[serverError](err)
	return reply.code == pqerror.UndefinedTable || reply.code == pqerror.UndefinedColumn
}

// transientSQLStates are the SQLSTATE prefixes of a broken connection, a conflict with recovery or a deadlock, too many
// connections, and a backend or server shutdown.
var transientSQLStates = []string{"08", "40", "53300", "57P"}

// IsUnavailable reports whether err is caused by the server's state, and not by the query or the credentials: a lost
// connection, a timeout, a lock conflict, a cancelled statement, or insufficient resources (SQLSTATE class 53).
func IsUnavailable(err error) bool {
	reply, _ := errors.AsType[serverError](err)
	return retry.HasTransientCause(err) || errors.Is(err, errTimedOut) || errors.Is(err, ErrBlockedSession) ||
		reply.code == pqerror.LockNotAvailable || reply.code == pqerror.QueryCanceled || strings.HasPrefix(string(reply.code), "53")
}

// wrapError adds the server's address and the cause to err, and marks it if it is transient.
func (db *DB) wrapError(ctx context.Context, err error) error {
	if final, ok := errors.AsType[finalError](err); ok {
		return final.error
	}
	switch cause := context.Cause(ctx); {
	case err == nil:
		return nil
	case errors.Is(cause, errUnresponsive):
		return newTimeoutError(db.getAddress())
	case cause != nil:
		return cause
	}
	return wrapDriverError(db.getAddress(), err)
}

var errTimedOut = errors.New("does not answer (timed out: unresponsive, overloaded or unreachable)")

// newTimeoutError is not transient: a retry would only delay the message.
func newTimeoutError(address string) error {
	return fmt.Errorf("postgres at %s %w", address, errTimedOut)
}

func wrapDriverError(address string, err error) error {
	switch reply, isReply := errors.AsType[*pq.Error](err); {
	case isTimeout(err):
		return newTimeoutError(address)
	case isReply:
		return wrapServerReply(address, reply)
	case hasType[*fs.PathError](err): // its errno would pass for a network error
	case hasType[net.Error](err), errors.Is(err, driver.ErrBadConn), errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return retry.MarkTransient(fmt.Errorf("cannot reach postgres at %s, or its backend was terminated: %w", address, err))
	}
	return fmt.Errorf("postgres at %s: %w", address, err)
}

func hasType[E error](err error) bool {
	_, isFound := errors.AsType[E](err)
	return isFound
}

// wrapServerReply leaves out the error's position, which counts in the wrapped query.
func wrapServerReply(address string, reply *pq.Error) error {
	text := fmt.Sprintf("postgres at %s: %s (SQLSTATE %s)", address, reply.Message, reply.Code)
	switch {
	case reply.Code == pqerror.ReadOnlySQLTransaction || strings.Contains(reply.Message, "data-modifying"):
		text += "; preheat only reads, so a query must not write or lock rows"
	case reply.Routine == "check_enable_rls":
		text += "; preheat sets row_security = off because a policy can hide rows: " +
			"use a role with BYPASSRLS, or set row_security: true in the job to cache only the rows that the policy allows"
	case strings.HasPrefix(reply.Message, "unsupported startup parameter"): // PgBouncer's, with the SQLSTATE of a broken connection
		text += "; the pooler refuses it, so remove it from the URL or its PG* variable, such as PGOPTIONS, and use ALTER ROLE ... SET"
		return serverError{message: text, code: reply.Code, isLoginError: true}
	case reply.Hint != "":
		text += "; " + reply.Hint
	}
	err := serverError{message: text, code: reply.Code, isLoginError: reply.Fatal()}
	if slices.ContainsFunc(transientSQLStates, func(state string) bool { return strings.HasPrefix(string(reply.Code), state) }) {
		return retry.MarkTransient(err)
	}
	return err
}
