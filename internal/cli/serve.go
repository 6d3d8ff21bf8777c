package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/preheat/preheat/internal/daemon"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/web"
	"github.com/preheat/preheat/jobs"
)

const httpTimeout = 30 * time.Second

func newServeCommand() *cli.Command {
	return &cli.Command{
		Name: "serve", Usage: "run all jobs on time, and heal the cache",
		Description: `Start as many as you like: each job has one leader at a time. The file is read
again when it changes, and on SIGHUP. SIGTERM stops the runs and hands them over.
The listener serves the status page at /, and /healthz, /readyz and /metrics.`,
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "listen", EnvVars: []string{"PREHEAT_LISTEN"}, Value: "127.0.0.1:9188",
				Usage: "serve HTTP on `ADDR`; port 0 picks a free one"},
		},
		Action: newAction(runDaemon),
	}
}

func runDaemon(c *invocation) error {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(hangups)

	addr := c.String("listen")
	if _, _, err := net.SplitHostPort(addr); err != nil {
		return newUsageError("--listen is %q; write it like 127.0.0.1:9188, or :9188 for all interfaces", addr)
	}
	sampler := &web.RedisSampler{}
	d, err := daemon.New(cmp.Or(c.String("config"), defaultConfig), kinds, append([]runner.Service{sampler}, services...), c.log)
	if errors.As(err, new(jobs.ValidationErrors)) {
		return err
	} else if err != nil {
		return usageError{err}
	}
	defer d.Close()
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	c.log.Info("listening", "addr", listener.Addr().String(), "version", getVersion())

	page := web.Handler(&web.DaemonSource{RedisSampler: sampler, GetRunner: d.GetRunner, Kinds: kinds})
	server := &http.Server{Handler: d.NewHandler(page), ReadTimeout: httpTimeout, WriteTimeout: httpTimeout}
	ctx, stop := context.WithCancelCause(c.ctx)
	served := make(chan error, 1)
	go func() {
		err := server.Serve(listener)
		stop(err)
		served <- err
	}()
	d.Serve(ctx, hangups)
	_ = server.Close() // requests are read-only, so they need not finish
	if err := <-served; !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	c.log.Info("stopped")
	return nil
}
