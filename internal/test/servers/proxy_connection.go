package servers

import (
	"bytes"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	chunkSize = 128 << 10
	// maxQueuedChunks is how many reads a delayed connection buffers before it applies backpressure.
	maxQueuedChunks = 1024
	// markerOverlap is how much of a chunk is searched again with the next, as a marker may span both.
	markerOverlap = 256
	// idleTimeBeforeClose lets the rest of a pipeline reach the server before CutAfter closes the connection.
	idleTimeBeforeClose = 50 * time.Millisecond
)

// proxyConnection is one connection through a Proxy.
type proxyConnection struct {
	proxy          *Proxy
	client, server net.Conn
	// closeBoth closes client, server and the channel closed.
	closeBoth func()
	closed    chan struct{}
	// isAwaitingReply is set from a request until its reply begins.
	isAwaitingReply atomic.Bool
	// replyInterceptor, if not nil, discards the replies.
	replyInterceptor atomic.Pointer[Interceptor]
}

type chunk struct {
	data         []byte
	deliveryTime time.Time
}

func (p *Proxy) serveClient(client net.Conn) {
	defer client.Close()
	p.mu.Lock()
	target := p.target
	p.mu.Unlock()
	server, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	c := &proxyConnection{proxy: p, client: client, server: server, closed: make(chan struct{})}
	c.closeBoth = sync.OnceFunc(func() {
		close(c.closed)
		client.Close()
		server.Close()
	})
	p.mu.Lock()
	p.connections[c] = struct{}{}
	if p.isRefusing {
		c.closeBoth()
	}
	p.mu.Unlock()

	requests := make(chan chunk, maxQueuedChunks)
	p.goroutines.Go(func() { c.readRequests(requests) })
	p.goroutines.Go(func() { c.forwardRequests(requests) })
	c.forwardReplies()
	c.closeBoth()

	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.connections, c)
}

// readRequests applies the whole delay to requests: one timer is more accurate than two.
func (c *proxyConnection) readRequests(requests chan<- chunk) {
	defer close(requests)
	buffer := make([]byte, chunkSize)
	for {
		n, err := c.client.Read(buffer)
		if err != nil {
			return
		}
		if !c.isAwaitingReply.Swap(true) {
			c.proxy.roundTripCount.Add(1)
		}
		select {
		case requests <- chunk{bytes.Clone(buffer[:n]), time.Now().Add(time.Duration(c.proxy.delay.Load()))}:
		case <-c.closed:
			return
		}
	}
}

func (c *proxyConnection) forwardRequests(requests <-chan chunk) {
	var previousTail []byte
	for request := range requests {
		time.Sleep(time.Until(request.deliveryTime))
		if interceptor := c.proxy.takeInterceptor(previousTail, request.data); interceptor != nil && interceptor.action == holdRequest {
			interceptor.trigger()
			c.waitForEvent(interceptor.released)
		} else if interceptor != nil {
			c.replyInterceptor.Store(interceptor)
		}
		previousTail = request.data[max(0, len(request.data)-markerOverlap):]
		c.waitUntilUnfrozen()
		if _, err := c.server.Write(request.data); err != nil {
			return
		}
	}
	// A half-close lets the server execute the requests that it has received.
	_ = c.server.(*net.TCPConn).CloseWrite()
}

func (c *proxyConnection) forwardReplies() {
	buffer := make([]byte, chunkSize)
	for {
		n, err := c.server.Read(buffer)
		c.waitUntilUnfrozen()
		interceptor := c.replyInterceptor.Load()
		switch {
		case err != nil:
			if interceptor != nil {
				interceptor.trigger()
			}
			return
		case interceptor == nil:
			c.isAwaitingReply.Store(false)
			_, _ = c.client.Write(buffer[:n]) // requests of a disconnected client may still be queued
		case interceptor.action == dropReply:
			interceptor.trigger()
		default:
			_ = c.server.SetReadDeadline(time.Now().Add(idleTimeBeforeClose))
		}
	}
}

func (c *proxyConnection) waitUntilUnfrozen() {
	c.proxy.mu.Lock()
	unfrozen := c.proxy.unfrozen
	c.proxy.mu.Unlock()
	if unfrozen != nil {
		c.waitForEvent(unfrozen)
	}
}

func (c *proxyConnection) waitForEvent(event <-chan struct{}) {
	select {
	case <-event:
	case <-c.closed:
	}
}

// takeInterceptor removes and returns the first interceptor whose marker ends in data.
func (p *Proxy) takeInterceptor(previousTail, data []byte) *Interceptor {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, interceptor := range p.interceptors {
		text := slices.Concat(previousTail[max(0, len(previousTail)-len(interceptor.marker)+1):], data)
		if bytes.Contains(bytes.ToLower(text), interceptor.marker) {
			p.interceptors = slices.Delete(p.interceptors, i, i+1)
			return interceptor
		}
	}
	return nil
}
