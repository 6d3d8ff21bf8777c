// Command demo demonstrates preheat on temporary servers. Run it with `make demo`.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	keepRunning := flag.Bool("stay", false, "keep the servers and the daemon running until Ctrl-C")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGPIPE)
	err := runDemo(&demoFixture{ctx: ctx, out: os.Stdout, rootDirectory: "."}, *keepRunning)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

// runDemo runs the steps in order, and then removes the servers.
func runDemo(f *demoFixture, keepRunning bool) error {
	defer f.close()
	if err := f.open(); err != nil {
		return err
	}
	for _, step := range []func(*demoFixture){showWarmup, showRefresh, showBloomFilter, showVerification, showPreload, showHealing, showFollowing} {
		if step(f); f.err != nil {
			return errors.Join(f.err, context.Cause(f.ctx))
		}
	}
	if keepRunning {
		f.printHeading("Your turn")
		f.printLine("The status page is at http://%s. In another terminal:\n", f.statusAddr)
		f.printLine("  export DATABASE_URL='%s' REDIS_URL='%s'\n  go run . status\n", f.postgres.URL("postgres"), f.redis.URL())
		f.printLine("Ctrl-C removes the servers.")
		<-f.ctx.Done()
		return nil
	}
	f.printLine("\nThat is all; the servers are being removed. `make demo ARGS=-stay` keeps them, with the status page.")
	return nil
}
