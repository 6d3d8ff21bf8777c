package main

import (
	"runtime"
	"time"

	"github.com/preheat/preheat/bench/harness"
)

// minIdleDuration gives a resolution of 0.1% of a core, since CPU time is counted in steps of 10 ms.
const minIdleDuration = 10 * time.Second

func measureIdleCPU(f *fixture) {
	if runtime.GOOS != "linux" {
		printResult("the daemon's CPU", "measured on Linux only")
		return
	}
	f.setUpJob(latencySchema, joinJob)
	daemon := f.startDaemon()
	defer daemon.Kill()
	time.Sleep(time.Second) // the load's memory is released
	idleDuration, cpuBefore := max(*duration, minIdleDuration), harness.ReadProcessCPUTime(daemon.Pid())
	time.Sleep(idleDuration)
	printResult("the daemon's CPU, with one followed join", "%.1f%% of a core", 100*(harness.ReadProcessCPUTime(daemon.Pid())-cpuBefore).Seconds()/idleDuration.Seconds())
}
