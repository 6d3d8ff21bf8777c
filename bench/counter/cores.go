package main

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"

	"github.com/preheat/preheat/bench/harness"
)

var ownPID = strconv.Itoa(os.Getpid())

// coreAssignment keeps PostgreSQL and preheat off the core of Redis and its clients, as separate hosts would. The INCRs then
// lose only the time that Redis spends on preheat's commands. The zero value leaves all processes on all cores.
type coreAssignment struct{ redisCore, otherCores string }

func newCoreAssignment(isShared bool) coreAssignment {
	lastCore := runtime.NumCPU() - 1
	if isShared || lastCore == 0 || runtime.GOOS != "linux" {
		fmt.Println("All processes share all cores.")
		return coreAssignment{}
	}
	fmt.Println("Redis and its clients have one core; PostgreSQL and preheat have the rest.")
	return coreAssignment{strconv.Itoa(lastCore), fmt.Sprint("0-", lastCore-1)}
}

func (a coreAssignment) moveToRedisCore(pid string)  { setAffinity(pid, a.redisCore) }
func (a coreAssignment) moveToOtherCores(pid string) { setAffinity(pid, a.otherCores) }

func setAffinity(pid, cores string) {
	if cores != "" {
		harness.Must(exec.Command("taskset", "--all-tasks", "--cpu-list", "--pid", cores, pid).Run())
	}
}
