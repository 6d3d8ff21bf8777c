// Package replication reads committed changes from PostgreSQL's log, with the pgoutput plugin.
//
// Its slot is temporary, and it acknowledges a change on receipt. So a process that is dead or suspended holds no WAL,
// and a stream cannot be resumed: the caller must reload what it derives from the changes.
package replication

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/lib/pq"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/source/pgconfig"
)

const (
	// StatusInterval is the time between two acknowledgements, each of which asks the server for a reply.
	StatusInterval = time.Second
	// silenceTimeout is how long each side waits for a message from the other.
	silenceTimeout = 10 * time.Second
	// slotCreationTimeout bounds the wait for each transaction that is open when the stream starts.
	slotCreationTimeout = 5 * time.Second
)

// Stream is one replication connection. ReceiveChanges may be called once; the other methods are safe for concurrent use.
type Stream struct {
	// SlotName is unique to this stream.
	SlotName string

	conn            *pgconn.PgConn
	applicationName string
	// receivedPosition is the WAL position before which all commits were passed to the handler.
	receivedPosition atomic.Uint64
	// receivedAt is the time of the last message, in Unix nanoseconds.
	receivedAt atomic.Int64
}

// CheckConnection fails where OpenStream would, without creating a slot.
func CheckConnection(ctx context.Context, config *pgconfig.Config) error {
	conn, err := connectToPrimary(ctx, config)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	ctx, cancel := context.WithTimeout(ctx, silenceTimeout)
	defer cancel()
	if _, err := pglogrepl.IdentifySystem(ctx, conn); err != nil {
		return fmt.Errorf("send a replication command: %w; if this is a pooler, set replication_url to the server itself", err)
	}
	return nil
}

// OpenStream starts a stream of publication. It has every transaction that commits after it returns.
func OpenStream(ctx context.Context, config *pgconfig.Config, publication string) (*Stream, error) {
	conn, err := connectToPrimary(ctx, config)
	if err != nil {
		return nil, err
	}
	s := &Stream{SlotName: "preheat_" + strings.ToLower(rand.Text()), conn: conn, applicationName: conn.ParameterStatus("application_name")}
	if err := s.startReplication(ctx, publication); err != nil {
		s.Close()
		return nil, fmt.Errorf("start logical replication: %w", err)
	}
	s.receivedAt.Store(time.Now().UnixNano())
	return s, nil
}

// idleTimeoutQuery covers the time between the slot's creation and the start of the stream, in which
// wal_sender_timeout does not apply. PostgreSQL 13 has no such setting.
const idleTimeoutQuery = "SELECT set_config(name, current_setting('wal_sender_timeout'), false) FROM pg_settings WHERE name = 'idle_session_timeout'"

func (s *Stream) startReplication(ctx context.Context, publication string) error {
	ctx, cancel := context.WithTimeout(ctx, 3*slotCreationTimeout)
	defer cancel()
	if _, err := s.conn.Exec(ctx, idleTimeoutQuery).ReadAll(); err != nil {
		return err
	}
	_, err := pglogrepl.CreateReplicationSlot(ctx, s.conn, s.SlotName, "pgoutput",
		pglogrepl.CreateReplicationSlotOptions{Temporary: true, SnapshotAction: "NOEXPORT_SNAPSHOT"})
	if reply, isReply := errors.AsType[*pgconn.PgError](err); isReply && reply.Code == "55P03" {
		return fmt.Errorf("a new slot needs the transactions that have written to end, and one has been open for over %s; "+
			"find it in pg_stat_activity", slotCreationTimeout)
	} else if err != nil {
		return err
	}
	return pglogrepl.StartReplication(ctx, s.conn, s.SlotName, 0, pglogrepl.StartReplicationOptions{PluginArgs: []string{
		"proto_version '1'", "publication_names '" + strings.ReplaceAll(pq.QuoteIdentifier(publication), "'", "''") + "'",
	}})
}

// Close ends the connection, and so drops the slot.
func (s *Stream) Close() { _ = s.conn.Conn().Close() }

// GetProgress returns the WAL position before which all commits were received, and the time of the last message.
func (s *Stream) GetProgress() (position uint64, receivedAt time.Time) {
	return s.receivedPosition.Load(), time.Unix(0, s.receivedAt.Load())
}

// CheckStandbyNames fails if commits would wait for this stream under that value of synchronous_standby_names.
func (s *Stream) CheckStandbyNames(setting string) error {
	return checkStandbyNames(setting, s.applicationName)
}

// ReceiveChanges passes the changes to handler until ctx ends or the stream fails. The goroutine that calls
// handler also sends the acknowledgements, so the server drops the slot if handler is stuck.
func (s *Stream) ReceiveChanges(ctx context.Context, handler Handler) error {
	defer context.AfterFunc(ctx, s.Close)()
	decoder := decoder{handler: handler, relations: map[uint32]*pglogrepl.RelationMessage{}}
	var statusDueAt time.Time
	for now := time.Now(); ; {
		if !now.Before(statusDueAt) {
			statusDueAt = now.Add(retry.GetTickDelay(now, StatusInterval))
			if err := s.sendStatus(now, statusDueAt); err != nil {
				return wrapStreamError(ctx, err)
			}
		}
		message, err := s.conn.ReceiveMessage(context.Background()) // a context would replace the deadline of sendStatus
		now = time.Now()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			if _, receivedAt := s.GetProgress(); now.Sub(receivedAt) > silenceTimeout {
				return fmt.Errorf("read the replication stream: timed out after %s with no message", silenceTimeout)
			}
			continue
		}
		if err == nil {
			s.receivedAt.Store(now.UnixNano())
			err = s.handleMessage(message, &decoder)
		}
		if err != nil {
			return wrapStreamError(ctx, err)
		}
	}
}

func wrapStreamError(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return fmt.Errorf("read the replication stream: %w", err)
}

func (s *Stream) sendStatus(now, readDeadline time.Time) error {
	socket := s.conn.Conn()
	if err := errors.Join(socket.SetWriteDeadline(now.Add(silenceTimeout)), socket.SetReadDeadline(readDeadline)); err != nil {
		return err
	}
	return pglogrepl.SendStandbyStatusUpdate(context.Background(), s.conn, pglogrepl.StandbyStatusUpdate{
		WALWritePosition: pglogrepl.LSN(s.receivedPosition.Load()), ReplyRequested: true,
	})
}

func (s *Stream) handleMessage(message pgproto3.BackendMessage, decoder *decoder) error {
	switch message := message.(type) {
	case *pgproto3.ErrorResponse:
		return pgconn.ErrorResponseToPgError(message)
	case *pgproto3.CopyDone, *pgproto3.CommandComplete:
		return errors.New("the server ended it")
	case *pgproto3.CopyData:
		position, err := decoder.decodeCopyData(message.Data)
		if uint64(position) > s.receivedPosition.Load() {
			s.receivedPosition.Store(uint64(position))
		}
		return err
	}
	return nil
}
