package main

import (
	"errors"
	"syscall"
	"time"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/test/servers"
)

// faultKind is a type of fault. inject returns when the fault has ended.
type faultKind struct {
	name   string
	inject func(*suiteFixture, *fault) error
	// topologies is nil if the fault applies to every topology.
	topologies []string
}

// ordinaryKind is an event of normal operation, in which no machine or network fails. It times its own runs.
type ordinaryKind struct {
	name         string
	inject       func(*suiteFixture, *fault) error
	affectedJobs []string
}

var ordinaryKinds = []ordinaryKind{
	{"add column", addColumn, offerJobs},
	{"drop column", dropColumn, offerJobs},
	{"retype column", retypeColumn, offerJobs},
	{"retype column under a daemon", retypeColumnUnderDaemon, nil},
	{"truncate and reload", truncateTable, offerJobs},
	{"truncate and reload in one transaction", reloadTableInTransaction, offerJobs},
	{"hot rows", updateHotRows, offerJobs},
	{"idle transaction", holdIdleTransaction, []string{"skus"}},
	{"long transaction", holdLongTransaction, []string{"offers", "offer-prices", "skus"}},

	{"restart from a snapshot", restartFromSnapshot, offerJobs},
	{"neighbor keys", deleteBesideNeighborKeys, offerJobs},
	{"second jobs file", serveSecondJobsFile, []string{"rates"}},
	{"queued deletes", queueDeletes, []string{"offers", "offer-prices"}},

	{"sell out stock", sellOutStock, []string{"stock"}},
	{"sell stock through a flush", flushRedis, []string{"stock"}},
	{"sell stock in consecutive windows", repeatSale, nil},

	{"add window", addWindow, []string{"offers"}},
	{"move window", moveWindow, []string{"offers"}},
	{"cancel window", cancelWindow, []string{"offers"}},
	{"switch values", switchValues, nil},
}

var proxiedTopologies = []string{standalone, cluster}

var infrastructureKinds = []faultKind{
	{"kill daemon", killDaemon, nil},
	{"kill daemon", killDaemon, nil},
	{"freeze daemon", freezeDaemon, nil},
	{"freeze daemon", freezeDaemon, nil},
	{"kill follower", newFollowerFault(killDaemon), nil},
	{"freeze follower", newFollowerFault(freezeDaemon), nil},
	{"stop daemon", stopDaemon, nil},

	{"flush redis", flushRedis, nil},
	{"restart redis", restartRedis, nil},
	{"freeze redis", freezeRedis, nil},
	{"drop redis clients", dropRedisClients, nil},
	{"failover in good order", failOverGracefully, nil},
	{"failover to a lagging replica", failOverToLaggingReplica, nil},
	{"move slots", moveSlots, []string{cluster}},

	{"kill postgres backends", killBackends, nil},
	{"cut postgres link", newProxyFault(getPostgresProxy, (*servers.Proxy).RefuseConnections), nil},
	{"freeze postgres link", newProxyFault(getPostgresProxy, (*servers.Proxy).Freeze), nil},
	{"slow postgres link", newProxyFault(getPostgresProxy, addLatency), nil},

	{"cut redis link", newProxyFault(getRedisProxy, (*servers.Proxy).RefuseConnections), proxiedTopologies},
	{"freeze redis link", newProxyFault(getRedisProxy, (*servers.Proxy).Freeze), proxiedTopologies},
	{"slow redis link", newProxyFault(getRedisProxy, addLatency), proxiedTopologies},
	{"lose a redis reply", loseReply, proxiedTopologies},
	{"delay a redis request", delayRequest, proxiedTopologies},
}

func (s *suiteFixture) sleepForFault(f *fault) error { return retry.Sleep(s.ctx, f.duration) }

// selectDaemonToRestart returns the target daemon, but never the first one: a
// slow leak is only detectable in a long-lived process.
func (s *suiteFixture) selectDaemonToRestart(f *fault) *daemon {
	if f.targetDaemon == 0 {
		f.isMidRun = s.pollCondition(func() bool {
			f.targetDaemon = 1 + f.targetDaemon%(daemonCount-1)
			return s.daemons[f.targetDaemon].isRunningAnyJob()
		})
		time.Sleep(f.delay / 2)
	}
	return s.daemons[f.targetDaemon]
}

func killDaemon(s *suiteFixture, f *fault) error {
	d := s.selectDaemonToRestart(f)
	d.Kill()
	return d.start()
}

func stopDaemon(s *suiteFixture, f *fault) error {
	d := s.selectDaemonToRestart(f)
	d.Signal(syscall.SIGTERM)
	select {
	case <-d.Exited:
	case <-time.After(waitTimeout):
		return newViolation("a clean stop: daemon %s still runs %v after SIGTERM", d.name, waitTimeout)
	}
	if code := d.Wait(); code != 0 {
		return newViolation("a clean stop: daemon %s exited with code %d", d.name, code)
	}
	return d.start()
}

// freezeDaemon often lasts until a successor has completed the job.
func freezeDaemon(s *suiteFixture, f *fault) error {
	d := s.daemons[f.targetDaemon]
	d.Signal(syscall.SIGSTOP)
	defer d.Signal(syscall.SIGCONT)
	return retry.Sleep(s.ctx, f.duration*3/2)
}

// injectDataLoss calls applyFault, after which Redis may have lost the writes that it acknowledged after
// since. Audits are suspended until the application has repeated its own writes.
func (s *suiteFixture) injectDataLoss(since time.Time, applyFault func() error) error {
	s.likes.mayBeLost = true
	resume := s.auditor.suspendAudits(since)
	defer resume()
	if err := applyFault(); err != nil {
		return err
	}
	return s.app.repeatWritesSince(s.ctx, since)
}

func flushRedis(s *suiteFixture, f *fault) error {
	master, _ := s.redis.getShard(f.variant)
	return s.injectDataLoss(time.Now(), func() error { return executeCommand(master, "FLUSHALL") })
}

func restartRedis(s *suiteFixture, f *fault) error {
	master, _ := s.redis.getShard(f.variant)
	return s.injectDataLoss(time.Now(), func() error {
		master.Kill()
		return errors.Join(retry.Sleep(s.ctx, f.duration/2), master.Restart())
	})
}

func freezeRedis(s *suiteFixture, f *fault) error {
	master, _ := s.redis.getShard(f.variant)
	master.Signal(syscall.SIGSTOP)
	defer master.Signal(syscall.SIGCONT)
	return s.sleepForFault(f)
}

func dropRedisClients(s *suiteFixture, f *fault) error {
	master, _ := s.redis.getShard(f.variant)
	return errors.Join(executeCommand(master, "CLIENT", "KILL", "TYPE", "normal"), executeCommand(master, "CLIENT", "KILL", "TYPE", "pubsub"))
}

func failOverGracefully(s *suiteFixture, f *fault) error {
	master, replica := s.redis.getShard(f.variant)
	replicatedUntil, err := waitForReplication(s.ctx, master, replica)
	if err != nil {
		return err
	}
	return s.injectDataLoss(replicatedUntil, func() error { return s.redis.triggerFailover(f.variant, false) })
}

// failOverToLaggingReplica discards the writes made since the middle of the run.
func failOverToLaggingReplica(s *suiteFixture, f *fault) error {
	master, replica := s.redis.getShard(f.variant)
	replicatedUntil, err := waitForReplication(s.ctx, master, replica)
	if err != nil {
		return err
	}
	if err := errors.Join(detachReplica(replica), retry.Sleep(s.ctx, f.duration/2)); err != nil {
		return err
	}
	return s.injectDataLoss(replicatedUntil, func() error { return errors.Join(s.redis.triggerFailover(f.variant, true), reattachReplica(replica)) })
}

// moveSlots leaves the hash slots of the job's lease and of some busy keys in
// the migrating state, then completes their migration.
func moveSlots(s *suiteFixture, f *fault) error {
	c := s.redis.(*clusterRedis)
	var finishMoves []func() error
	for _, key := range []string{"{" + f.job + "}", "feed", filterKey, formatItemKey(1 + f.variant), formatCardKey(1 + f.variant), formatPriceKey(1 + f.variant)} {
		finish, err := c.BeginMove(format.ComputeSlot(key), (c.FindShard(key)+1)%shardCount)
		if err != nil {
			return err
		}
		finishMoves = append(finishMoves, finish)
	}
	err := retry.Sleep(s.ctx, f.duration/2)
	for _, finish := range finishMoves {
		err = errors.Join(err, finish())
	}
	return err
}

func killBackends(s *suiteFixture, _ *fault) error {
	_, err := s.db.Exec("SELECT pg_terminate_backend(pid) " + daemonBackendsClause)
	return err
}

func getPostgresProxy(s *suiteFixture, f *fault) *servers.Proxy {
	return s.daemons[f.targetDaemon].postgresProxy
}
func getRedisProxy(s *suiteFixture, f *fault) *servers.Proxy {
	return s.redis.getProxy(f.targetDaemon, f.variant)
}
func addLatency(link *servers.Proxy) { link.SetDelay(150 * time.Millisecond) }

func newProxyFault(selectProxy func(*suiteFixture, *fault) *servers.Proxy, applyFault func(*servers.Proxy)) func(*suiteFixture, *fault) error {
	return func(s *suiteFixture, f *fault) error {
		link := selectProxy(s, f)
		applyFault(link)
		defer link.SetDelay(0)
		defer link.Restore()
		return s.sleepForFault(f)
	}
}

// selectRequestMarker returns a substring of a request of f.job, usually of a write to its keys.
func selectRequestMarker(f *fault) string {
	if f.variant%4 == 0 {
		return "{" + f.job + "}:" + []string{"lease", "term", "history"}[f.variant/4%3]
	}
	return map[string]string{
		"items": "\nitem:", "cards": "\ncard:", "shelves": "\nshelf:", "stock": "\nstock:", "prices": "\nprice:",
		"listings": "\nlisting:", "feed": "staging:", "skus": "staging-", "pages": "\npage:",
	}[f.job]
}

// waitForInterceptor reports whether interceptor triggered in time. Otherwise
// it stays armed, and may trigger during a later fault.
func (s *suiteFixture) waitForInterceptor(interceptor *servers.Interceptor) bool {
	select {
	case <-interceptor.Triggered:
		return true
	case <-time.After(runWaitTimeout / 2):
	case <-s.ctx.Done():
	}
	return false
}

func loseReply(s *suiteFixture, f *fault) error {
	link := getRedisProxy(s, f)
	intercept := link.CutAfter
	if f.variant%5 < 2 {
		intercept = link.DropReply
	}
	f.isMidRun = s.waitForInterceptor(intercept(selectRequestMarker(f)))
	return nil
}

// delayRequest delivers a request late: often after its sender has timed out, retried it and completed the run.
func delayRequest(s *suiteFixture, f *fault) error {
	interceptor := getRedisProxy(s, f).HoldRequest(selectRequestMarker(f))
	defer interceptor.Release()
	if f.isMidRun = s.waitForInterceptor(interceptor); !f.isMidRun {
		return nil
	}
	return retry.Sleep(s.ctx, 2500*time.Millisecond+f.duration)
}
