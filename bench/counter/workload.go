package main

import (
	"bytes"
	"math/rand/v2"
	"net"
	"strconv"
	"time"
)

// workload is clientCount clients, each of which sends pipelineLength INCRs at a time to random ones of activeCount counters.
type workload struct{ activeCount, clientCount, pipelineLength int }

// runClient writes the protocol itself, as redis-benchmark does. go-redis needs as much CPU time for an INCR as Redis,
// so it would be the bottleneck on a small machine. The benchmark's final sum detects an INCR that failed.
func (w workload) runClient(port int, deadline time.Time) (sentCount int64, err error) {
	conn, err := net.Dial("tcp", net.JoinHostPort("127.0.0.1", strconv.Itoa(port)))
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	var request, key []byte
	replies := make([]byte, 16<<10)
	for ; time.Now().Before(deadline); sentCount += int64(w.pipelineLength) {
		request = request[:0]
		for range w.pipelineLength {
			key = strconv.AppendInt(append(key[:0], "likes:"...), int64(w.selectID()), 10)
			request = strconv.AppendInt(append(request, "*2\r\n$4\r\nINCR\r\n$"...), int64(len(key)), 10)
			request = append(append(append(request, "\r\n"...), key...), "\r\n"...)
		}
		if _, err := conn.Write(request); err != nil {
			return sentCount, err
		}
		for replyCount := 0; replyCount < w.pipelineLength; {
			byteCount, err := conn.Read(replies)
			if err != nil {
				return sentCount, err
			}
			replyCount += bytes.Count(replies[:byteCount], []byte("\n"))
		}
	}
	return sentCount, nil
}

// selectID returns a random active counter that is not a probe.
func (w workload) selectID() int {
	for {
		if id := rand.IntN(w.activeCount); id%probeSpacing != 0 {
			return id
		}
	}
}
