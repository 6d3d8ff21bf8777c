package main

import (
	"context"
	"errors"
	"path/filepath"
	"syscall"
	"time"

	"github.com/preheat/preheat/internal/retry"
)

func showFollowing(f *demoFixture) {
	const key = "campaign:bf-2027"
	f.printHeading("7. A followed job: an UPDATE arrives in Redis, with no change to the application")
	configFlag := " --config " + filepath.Join(f.rootDirectory, "examples", "demo", "follow.yaml")
	setup := f.startCommand("setup" + configFlag)
	if f.err != nil {
		return
	}
	if setup.Wait() != 0 {
		f.err = errors.New(setup.Stderr())
		return
	}
	f.printLine("The demo runs the SQL that this prints, as the database's owner would.")
	_, f.err = f.db.ExecContext(f.ctx, setup.Stdout())
	daemon := f.startCommand("serve --listen 127.0.0.1:0" + configFlag)
	if f.err != nil {
		return
	}
	defer daemon.Wait()
	defer daemon.Signal(syscall.SIGTERM)
	_, f.err = daemon.WaitForLog(`msg="run done"`)
	f.runRedisCommand("GET " + key)

	oldValue := f.cache.Get(f.ctx, key).Val()
	f.runSQL("UPDATE deals SET stock = stock + 1000 WHERE campaign = 'bf-2027' AND sku = 'SKU-1'")
	committedAt := time.Now()
	ctx, cancel := context.WithTimeoutCause(f.ctx, time.Minute, errors.New("the UPDATE did not arrive in Redis"))
	defer cancel()
	for f.err == nil && f.cache.Get(f.ctx, key).Val() == oldValue {
		f.err = retry.Sleep(ctx, 200*time.Microsecond)
	}
	f.printLine("\n%.1f ms after the commit, the aggregate has changed.", time.Since(committedAt).Seconds()*1000)
	f.runRedisCommand("GET " + key)
}
