package servers

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/preheat/preheat/internal/format"
)

// renamedClusterCommand is the name under which only the fixture can send CLUSTER.
const renamedClusterCommand = "fixture-cluster"

// ShardingProxy simulates a proxy that shards behind one address, such as that of Redis Enterprise:
// transactions, scripts and multi-key commands across slots fail with CROSSSLOT, there is no CLUSTER
// command, and INFO describes a single server. A Cluster node that owns all slots enforces those rules.
type ShardingProxy struct {
	Backend *Node
	// HidesRunID removes the run_id field from INFO, as on Dragonfly.
	HidesRunID atomic.Bool
	listener   net.Listener
	goroutines sync.WaitGroup
}

// StartShardingProxy starts the proxy and its backend, with extra options for the backend.
func StartShardingProxy(args ...string) (*ShardingProxy, error) {
	busPort, err := ReservePort()
	if err != nil {
		return nil, err
	}
	server, err := StartRedis(append([]string{
		"--cluster-enabled", "yes", "--cluster-port", strconv.Itoa(busPort), "--rename-command", "cluster", renamedClusterCommand,
	}, args...)...)
	if err != nil {
		return nil, err
	}
	p := &ShardingProxy{Backend: newNode(server)}
	if err = p.Backend.executeCommand(renamedClusterCommand, "ADDSLOTSRANGE", 0, format.SlotCount-1); err == nil {
		err = p.Backend.waitForReply("cluster_state:ok", renamedClusterCommand, "INFO")
	}
	if err == nil {
		p.listener, err = net.Listen("tcp", "127.0.0.1:0")
	}
	if err != nil {
		p.Backend.Close()
		return nil, err
	}
	p.goroutines.Go(func() {
		for {
			client, err := p.listener.Accept()
			if err != nil {
				return
			}
			p.goroutines.Go(func() { p.relayCommands(client) })
		}
	})
	return p, nil
}

// URL returns the proxy's redis:// URL.
func (p *ShardingProxy) URL() string { return "redis://" + p.listener.Addr().String() }

// Close stops the proxy and its backend.
func (p *ShardingProxy) Close() {
	p.listener.Close()
	p.Backend.Close()
	p.goroutines.Wait()
}

func (p *ShardingProxy) relayCommands(client net.Conn) {
	defer client.Close()
	backend, err := net.Dial("tcp", p.Backend.Addr())
	if err != nil {
		return
	}
	p.goroutines.Go(func() {
		defer backend.Close()
		_, _ = io.Copy(backend, client) // it ends when either side closes
	})
	replies, output := bufio.NewReader(backend), bufio.NewWriter(client)
	for {
		line, err := replies.ReadSlice('\n')
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return
		}
		if bytes.HasPrefix(line, []byte("cluster_enabled:1")) {
			line[len("cluster_enabled:")] = '0'
		}
		if p.HidesRunID.Load() && bytes.HasPrefix(line, []byte("run_id:")) {
			copy(line, "hidden:")
		}
		if _, err := output.Write(line); err != nil || replies.Buffered() == 0 && output.Flush() != nil {
			return
		}
	}
}
