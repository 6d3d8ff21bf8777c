package main

import "github.com/preheat/preheat/internal/human"

func showWarmup(f *demoFixture) {
	f.printHeading("1. Warm up a job of jobs.yaml: its keys expire evenly, and never in the evening peak")
	f.runCommand("validate --connect")
	f.runCommand("run bestsellers")
	f.runRedisCommand("GET product:1")
}

func showRefresh(f *demoFixture) {
	f.printHeading("2. Hot keys never expire: a ranking, and exchange rates")
	f.runCommand("run ranking rates")
	f.runRedisCommand("ZREVRANGE ranking:garden 0 4")
	f.runRedisCommand("GET fx:USD")
}

func showBloomFilter(f *demoFixture) {
	f.printHeading("3. A bloom filter rejects IDs that do not exist")
	f.runCommand("run known-products")
	f.runCommand("bloom check known-products 42 999999")
}

func showVerification(f *demoFixture) {
	// Without the event, the next window is the evening peak, and the verdict depends on the time of day.
	f.printHeading("4. Ten minutes before a sale: verify finds a missing key and a stale one")
	f.runCommand("schedule add bestsellers --start +10m --lead 15m --duration 2h")
	f.runCommand("run bestsellers")
	f.runRedisCommand("DEL product:7")
	f.runSQL("UPDATE products SET price = 9.99 WHERE id = 8")
	f.runCommandWithExitCode(1, "verify bestsellers")
	f.runCommand("verify bestsellers --repair")
}

func showPreload(f *demoFixture) {
	f.printHeading("5. The daemon preloads for an event")
	if f.daemon = f.startCommand("serve --listen 127.0.0.1:0"); f.err != nil {
		return
	}
	f.cleanups = append(f.cleanups, f.daemon.Kill)
	listening, err := f.daemon.WaitForLog(`msg=listening addr=(\S+)`)
	if f.err = err; err != nil {
		return
	}
	f.statusAddr = listening[1]
	f.printLine("It serves its status page and metrics at http://%s.", f.statusAddr)
	elapsed := f.waitForRuns(func() {
		f.runCommand("schedule add black-friday --start +62s --lead 1m --duration 2h")
		f.runRedisCommand("EXISTS stock:SKU-1")
	}, "black-friday")
	f.printLine("\nAfter %s the lead has begun, and the stock is loaded. It outlives the sale, although its ttl is 1h.", human.FormatDuration(elapsed))
	f.runRedisCommand("GET stock:SKU-1")
	f.runRedisCommand("TTL stock:SKU-1")
}

func showHealing(f *demoFixture) {
	f.printHeading("6. A cold cache heals")
	elapsed := f.waitForRuns(func() { f.runRedisCommand("FLUSHALL") }, "bestsellers", "black-friday", "ranking", "rates", "known-products")
	f.printLine("\nAfter %s the daemon has run every job again.", human.FormatDuration(elapsed))
	f.runCommand("verify bestsellers")
}
