package servers

import (
	"bytes"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Proxy is a TCP proxy to a loopback server that injects latency, disconnections and stalls.
type Proxy struct {
	Port           int
	listener       net.Listener
	delay          atomic.Int64
	roundTripCount atomic.Int64
	goroutines     sync.WaitGroup

	mu           sync.Mutex
	target       string
	connections  map[*proxyConnection]struct{}
	interceptors []*Interceptor
	isRefusing   bool
	// unfrozen is nil unless the proxy is frozen.
	unfrozen chan struct{}
}

// StartProxy listens on a free loopback port, and forwards to target, a host:port.
func StartProxy(target string) (*Proxy, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	p := &Proxy{Port: listener.Addr().(*net.TCPAddr).Port, listener: listener, target: target, connections: map[*proxyConnection]struct{}{}}
	p.goroutines.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.goroutines.Go(func() { p.serveClient(client) })
		}
	})
	return p, nil
}

// Addr returns host:port.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// SetTarget sends new connections to another server.
func (p *Proxy) SetTarget(target string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.target = target
}

// SetDelay adds roundTrip of latency to every round trip, without limiting bandwidth.
func (p *Proxy) SetDelay(roundTrip time.Duration) { p.delay.Store(int64(roundTrip)) }

// CountRoundTrips returns, over all connections, the number of requests that were a client's
// first or followed a reply. A pipeline that fits in one write counts once.
func (p *Proxy) CountRoundTrips() int64 { return p.roundTripCount.Load() }

// CountConnections returns the number of open connections.
func (p *Proxy) CountConnections() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.connections)
}

// CloseConnections closes all open connections. New ones are still accepted.
func (p *Proxy) CloseConnections() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.connections {
		c.closeBoth()
	}
}

// RefuseConnections closes all open connections, and every new one until Restore.
func (p *Proxy) RefuseConnections() {
	p.mu.Lock()
	p.isRefusing = true
	p.mu.Unlock()
	p.CloseConnections()
}

// Freeze keeps existing and new connections open, but forwards no data until Restore.
func (p *Proxy) Freeze() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.unfrozen == nil {
		p.unfrozen = make(chan struct{})
	}
}

// Restore ends RefuseConnections and Freeze. Data sent while frozen is delivered.
func (p *Proxy) Restore() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.unfrozen != nil {
		close(p.unfrozen)
	}
	p.isRefusing, p.unfrozen = false, nil
}

// Close closes all connections and stops listening.
func (p *Proxy) Close() {
	p.listener.Close()
	p.RefuseConnections()
	p.goroutines.Wait()
}

type interceptAction int

const (
	holdRequest interceptAction = iota
	dropReply
	cutAfter
)

// Interceptor acts once, on the first request that contains its marker, ignoring case.
type Interceptor struct {
	// Triggered is closed when the request is held, or its reply has been discarded.
	Triggered <-chan struct{}
	// Release forwards a held request, even if its sender has timed out.
	Release func()

	marker   []byte
	action   interceptAction
	trigger  func()
	released chan struct{}
}

// HoldRequest delays a request, and all later data on its connection, until Release.
func (p *Proxy) HoldRequest(marker string) *Interceptor { return p.addInterceptor(marker, holdRequest) }

// DropReply forwards a request, and from then on discards the server's replies on that connection.
func (p *Proxy) DropReply(marker string) *Interceptor { return p.addInterceptor(marker, dropReply) }

// CutAfter lets the server execute a request, then closes the connection instead of forwarding the reply.
func (p *Proxy) CutAfter(marker string) *Interceptor { return p.addInterceptor(marker, cutAfter) }

func (p *Proxy) addInterceptor(marker string, action interceptAction) *Interceptor {
	triggered, released := make(chan struct{}), make(chan struct{})
	interceptor := &Interceptor{
		Triggered: triggered, trigger: sync.OnceFunc(func() { close(triggered) }),
		released: released, Release: sync.OnceFunc(func() { close(released) }),
		marker: bytes.ToLower([]byte(marker)), action: action,
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.interceptors = append(p.interceptors, interceptor)
	return interceptor
}
