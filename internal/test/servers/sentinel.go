package servers

import (
	"fmt"
	"strconv"
)

// SentinelMaster is the name under which a Sentinel knows its master.
const SentinelMaster = "cache"

// Sentinel is a master, its replica and one sentinel. Its methods are not safe for concurrent use.
type Sentinel struct {
	// A failover swaps Master and Replica.
	Master, Replica *Node
	Monitor         *Node
}

// StartSentinel starts all three, with extra options for the master and the replica.
func StartSentinel(args ...string) (*Sentinel, error) {
	s := &Sentinel{}
	if err := s.start(args); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Sentinel) start(args []string) (err error) {
	for _, node := range []**Node{&s.Master, &s.Replica} {
		if *node, err = StartNode(args...); err != nil {
			return err
		}
	}
	// The sentinel discovers replicas at startup, and then only every ten seconds.
	if err := s.Replica.ReplicateFrom(s.Master); err != nil {
		return err
	}
	process, err := NewProcess(false)
	if err != nil {
		return err
	}
	s.Monitor = newNode(&Redis{Process: process, program: s.Master.program, args: []string{"sentinel.conf", "--sentinel"}})
	_, err = process.WriteFile("sentinel.conf", fmt.Appendf(nil, `bind 127.0.0.1
port %d
sentinel monitor %[2]s 127.0.0.1 %[3]d 1
sentinel down-after-milliseconds %[2]s 5000
sentinel failover-timeout %[2]s 10000
`, process.Port, SentinelMaster, s.Master.Port))
	if err != nil {
		return err
	}
	if err := s.Monitor.Restart(); err != nil {
		return err
	}
	return s.Monitor.waitForReply("master-link-status ok", "SENTINEL", "REPLICAS", SentinelMaster)
}

// URL returns the sentinel's redis:// URL.
func (s *Sentinel) URL() string { return s.Monitor.URL() }

// Failover makes the sentinel promote the replica. As in production, the old master accepts
// writes until clients learn of the switch, and those writes are lost.
func (s *Sentinel) Failover() error {
	if err := s.promoteReplica(); err != nil {
		return err
	}
	return s.Replica.ReplicateFrom(s.Master)
}

// CrashMaster kills the master and promotes the replica. The old master restarts as the replica.
func (s *Sentinel) CrashMaster() error {
	s.Master.Kill()
	if err := s.promoteReplica(); err != nil {
		return err
	}
	if err := s.Replica.Restart(); err != nil {
		return err
	}
	return s.Replica.ReplicateFrom(s.Master)
}

func (s *Sentinel) promoteReplica() error {
	// SENTINEL FAILOVER fails until the sentinel has found an eligible replica.
	if err := retryUntilSuccess(func() error { return s.Monitor.executeCommand("SENTINEL", "FAILOVER", SentinelMaster) }); err != nil {
		return err
	}
	s.Master, s.Replica = s.Replica, s.Master
	return s.Monitor.waitForReply(" port "+strconv.Itoa(s.Master.Port)+" ", "SENTINEL", "MASTER", SentinelMaster)
}

// Close stops all three servers.
func (s *Sentinel) Close() {
	for _, node := range []*Node{s.Monitor, s.Replica, s.Master} {
		if node != nil {
			node.Close()
		}
	}
}
