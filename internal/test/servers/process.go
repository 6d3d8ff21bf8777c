// Package servers starts temporary PostgreSQL and Redis servers on free
// loopback ports, for the tests, the demo and the benchmarks.
package servers

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"time"
)

// ErrNotInstalled means that a server's program was not found.
var ErrNotInstalled = errors.New("not installed")

// FindProgram returns the path in the environment variable, or else name on PATH,
// or else the last match of name in the directory globs.
func FindProgram(variable, name string, globs ...string) (string, error) {
	if path := os.Getenv(variable); path != "" {
		return path, nil
	}
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	for _, glob := range globs {
		if matches, _ := filepath.Glob(filepath.Join(glob, name)); len(matches) > 0 {
			return matches[len(matches)-1], nil
		}
	}
	return "", fmt.Errorf("%s is %w (or set %s to its path)", name, ErrNotInstalled, variable)
}

// portReservations holds UDP sockets that mark the TCP ports of the same numbers as reserved, for other test processes too.
var portReservations sync.Map

// ReservePort returns a free loopback port that stays reserved until this process exits. It is below the ephemeral port range.
func ReservePort() (port int, err error) {
	for range 100 {
		port = 20000 + rand.IntN(12000)
		var reservation net.PacketConn
		if reservation, err = net.ListenPacket("udp", "127.0.0.1:"+strconv.Itoa(port)); err != nil {
			continue
		}
		portReservations.Store(port, reservation)
		if err = checkPortIsFree(port); err == nil {
			return port, nil
		}
	}
	return 0, err
}

// checkPortIsFree binds without listening. A concurrent fork would inherit a listener, and keep the server from binding.
func checkPortIsFree(port int) error {
	socket, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return err
	}
	syscall.CloseOnExec(socket)
	return errors.Join(syscall.SetsockoptInt(socket, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1),
		syscall.Bind(socket, &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}}), syscall.Close(socket))
}

// Process is a server that runs in a temporary directory of its own.
type Process struct {
	Dir  string
	Port int
	// owner is the user that runs the server; nil means the current user.
	owner  *syscall.Credential
	cmd    *exec.Cmd
	exited chan struct{}
}

// NewProcess creates a directory and reserves a port. With unprivileged, a server that root starts runs as the user nobody.
func NewProcess(unprivileged bool) (*Process, error) {
	port, err := ReservePort()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "preheat-")
	if err != nil {
		return nil, err
	}
	p := &Process{Dir: dir, Port: port}
	if !unprivileged || os.Geteuid() != 0 {
		return p, nil
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return nil, err
	}
	uid, _ := strconv.Atoi(nobody.Uid)
	gid, _ := strconv.Atoi(nobody.Gid)
	p.owner = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
	return p, os.Chown(dir, uid, gid)
}

// Addr returns host:port.
func (p *Process) Addr() string { return "127.0.0.1:" + strconv.Itoa(p.Port) }

// Pid returns the server's process ID.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// NewCommand prepares a program to run in the server's directory, as its owner.
func (p *Process) NewCommand(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = p.Dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: p.owner}
	setParentDeathSignal(cmd.SysProcAttr)
	return cmd
}

// WriteFile puts a file that only the server can read in its directory, and returns the path.
func (p *Process) WriteFile(name string, content []byte) (string, error) {
	path := filepath.Join(p.Dir, name)
	if err := os.WriteFile(path, content, 0o600); err != nil || p.owner == nil {
		return path, err
	}
	return path, os.Chown(path, int(p.owner.Uid), int(p.owner.Gid))
}

// Start runs the server, and waits for at most WaitTimeout until checkReady returns nil.
func (p *Process) Start(checkReady func() error, program string, args ...string) error {
	log, err := os.Create(filepath.Join(p.Dir, "server.log"))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd, exited := p.NewCommand(context.Background(), program, args...), make(chan struct{})
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		return err
	}
	p.cmd, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // a killed server exits with an error
		close(exited)
	}()
	for deadline := time.After(WaitTimeout); ; {
		select {
		case <-time.After(5 * time.Millisecond):
			if err = checkReady(); err == nil {
				return nil
			}
			continue
		case <-exited:
		case <-deadline:
		}
		output, _ := os.ReadFile(log.Name())
		return errors.Join(fmt.Errorf("%s did not start:\n%s", program, output), err)
	}
}

// CheckListening is a checkReady function for a server that is ready once its port is open.
func (p *Process) CheckListening() error {
	conn, err := net.DialTimeout("tcp", p.Addr(), time.Second)
	if err != nil {
		return err
	}
	return conn.Close()
}

// Signal sends a signal to the server, such as SIGSTOP to freeze it.
func (p *Process) Signal(signal syscall.Signal) {
	_ = p.cmd.Process.Signal(signal) // it may have exited already
}

// Kill stops the server immediately and waits for it to exit. It keeps the directory.
func (p *Process) Kill() {
	if p.cmd == nil {
		return
	}
	// SIGQUIT is PostgreSQL's immediate shutdown, which also frees its shared memory.
	p.Signal(syscall.SIGQUIT)
	p.Signal(syscall.SIGCONT)
	defer time.AfterFunc(WaitTimeout, func() { p.Signal(syscall.SIGKILL) }).Stop()
	<-p.exited
}

// Close stops the server and removes its directory.
func (p *Process) Close() {
	p.Kill()
	_ = os.RemoveAll(p.Dir) // it is in the temporary directory anyway
}
