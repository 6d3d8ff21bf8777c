package source

import (
	"bufio"
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/source/pgconfig"
)

const (
	// cancelTimeout bounds the wait for a cancel request to be delivered.
	cancelTimeout = 500 * time.Millisecond
	// After a read has blocked for initialProbeInterval, a second connection distinguishes a slow query from an unresponsive
	// server.
	initialProbeInterval = 3 * time.Second
	// maxProbeInterval caps the probe interval, which doubles after each probe.
	maxProbeInterval = 30 * time.Second
)

var errUnresponsive = errors.New("the server is unresponsive, also on a new connection")

// socketSet holds lib/pq's open sockets, because the driver ignores its context while it waits for an unresponsive server.
type socketSet struct {
	mu          sync.Mutex
	open        map[*socket]bool
	closedCount int
	// readSequence is incremented when a read starts and when it ends, so it is odd during a read.
	readSequence atomic.Int64
}

type socket struct {
	net.Conn
	owner *socketSet
	// buffer saves system calls: the driver's own has only 4 KB.
	buffer *bufio.Reader
}

// dialer ignores the address that lib/pq asks for, which holds tls.server_name if that is set.
type dialer struct {
	target *endpoint
	owner  *socketSet
}

func (d dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialTimeout(network, address, pgconfig.DefaultConnectTimeout)
}

func (d dialer) DialTimeout(network, address string, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return d.DialContext(ctx, network, address)
}

func (d dialer) DialContext(ctx context.Context, _, _ string) (net.Conn, error) {
	netDialer := net.Dialer{KeepAliveConfig: d.target.config.KeepAlive}
	if !netDialer.KeepAliveConfig.Enable {
		netDialer.KeepAlive = -1
	}
	conn, err := netDialer.DialContext(ctx, d.target.host.Network, d.target.host.Address)
	if err != nil {
		return nil, err
	}
	return d.owner.trackSocket(conn), nil
}

func (s *socketSet) trackSocket(conn net.Conn) net.Conn {
	tracked := &socket{Conn: conn, owner: s, buffer: bufio.NewReaderSize(&lowWatermarkReader{conn: conn}, 2*lowWatermarkBytes)}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open == nil {
		s.open = map[*socket]bool{}
	}
	s.open[tracked] = true
	return tracked
}

func (s *socket) Read(p []byte) (int, error) {
	s.owner.readSequence.Add(1)
	defer s.owner.readSequence.Add(1)
	return s.buffer.Read(p)
}

func (s *socket) Close() error {
	s.owner.mu.Lock()
	defer s.owner.mu.Unlock()
	if s.owner.open[s] {
		delete(s.owner.open, s)
		s.owner.closedCount++
	}
	return s.Conn.Close()
}

func (s *socketSet) closeAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for socket := range s.open {
		socket.Conn.Close()
	}
}

// waitForCancelRequest waits for lib/pq to deliver a cancel request, which it does in the background on a separate socket. A
// process that exited first would leave the query running, and so would PgBouncer if the query's socket were closed first.
//
// lib/pq exposes neither the cancel key nor a completion signal, so the closing of that socket serves as the signal. If
// lib/pq stops closing it, the wait lasts cancelTimeout.
func (s *socketSet) waitForCancelRequest(closedBefore int) {
	for deadline := time.Now().Add(cancelTimeout); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if s.getClosedCount() > closedBefore {
			return
		}
	}
}

func (s *socketSet) getClosedCount() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.closedCount
}

// startWatchdog returns a context that is also cancelled if the server is unresponsive. cancelTimeout after it ends for any
// reason, the sockets are closed, unless stop has been called.
func (db *DB) startWatchdog(ctx context.Context) (watched context.Context, stop func()) {
	watched, cancel := context.WithCancelCause(ctx)
	finished, finish := context.WithCancel(context.Background())
	closedBefore := db.sockets.getClosedCount()
	go func() {
		for interval := initialProbeInterval; ; {
			before := db.sockets.readSequence.Load()
			if retry.Sleep(watched, interval) != nil {
				break
			}
			if before%2 == 1 && before == db.sockets.readSequence.Load() {
				// The read may end during the probe, or time out so that another host is tried.
				if interval = min(2*interval, maxProbeInterval); db.isUnresponsive(watched) && before == db.sockets.readSequence.Load() {
					cancel(errUnresponsive)
				}
			}
		}
		delay := cancelTimeout
		if errors.Is(context.Cause(watched), ErrBlockedSession) {
			// A backend that is blocked on its socket, or idle, ignores the cancel request.
			db.sockets.waitForCancelRequest(closedBefore)
			delay = time.Millisecond
		}
		if finished.Err() == nil && retry.Sleep(finished, delay) == nil {
			db.sockets.closeAll()
		}
	}()
	return watched, func() {
		finish()
		cancel(nil)
	}
}

// isUnresponsive reports whether a new connection to the current host times out. A refused connection does not count.
func (db *DB) isUnresponsive(ctx context.Context) bool {
	probeSockets := &socketSet{}
	defer probeSockets.closeAll()
	defer context.AfterFunc(ctx, probeSockets.closeAll)()
	conn, err := db.connector.current.Load().connect(ctx, probeSockets)
	if err == nil {
		conn.Close()
	}
	return isTimeout(err)
}

func isTimeout(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout()
}
