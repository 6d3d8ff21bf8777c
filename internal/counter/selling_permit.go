package counter

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

// A former master cannot tell a replica that was promoted from one that has crashed. So a master that lacks a replica
// sells only for as long as passes renew its format.SellingPermit, and they stop at a failover.
const (
	// minPermitDuration outlasts the takeover of a killed leader, and Sentinel's demotion of a former master.
	minPermitDuration = 15 * time.Second
	// replicaRemovalDelay is how long passes must find a master without a replica until they no longer expect it.
	replicaRemovalDelay = time.Minute
)

// countExpectedReplicas returns the ReplicaCounts of the masters in info.
func (w *writer) countExpectedReplicas(info redisconn.Info, now time.Time) map[string]int {
	counts, missingSince := map[string]int{}, map[string]time.Time{}
	for _, shard := range info {
		id, count := shard["master_replid"], format.CountConnectedReplicas(shard)
		if shard["repl_backlog_active"] == "1" { // a replica can then connect, and be promoted, without a change of master_replid
			count = max(count, 1)
		}
		since := cmp.Or(w.replicaMissingSince[id], now)
		if expectedCount := w.state.ReplicaCounts[id]; count < expectedCount && now.Sub(since) < replicaRemovalDelay {
			count, missingSince[id] = expectedCount, since
		}
		if count > 0 {
			counts[id] = count
		}
	}
	w.replicaMissingSince = missingSince
	return counts
}

// publishPermits lets reader's Take sell from the masters in info, on which a pass has just completed.
func (w *writer) publishPermits(ctx context.Context, info redisconn.Info) error {
	var permits []string
	for _, shard := range info {
		if id := shard["master_replid"]; id != "" {
			deadline := time.UnixMicro(redisconn.Info{shard}.Sum("server_time_usec")).Add(w.permitDuration)
			permits = append(permits, format.SellingPermit{ReplicationID: id, ReplicaCount: w.state.ReplicaCounts[id], Deadline: deadline}.String())
		}
	}
	return replaceString(ctx, w.client, buildServersKey(w.client, w.job), strings.Join(permits, " "))
}

func buildServersKey(client *redisconn.Client, job *jobs.Job) string {
	return client.Names.BuildCounterServersKey(job.Counter.Key.Literals...)
}

// checkFormerMaster records until when a replaced master may sell. Under after_loss: stop it refuses a reseed before then,
// since the table cannot have been corrected for those sales.
func (p *pass) checkFormerMaster(isServerReplaced bool) {
	now := time.Now().UTC()
	if isServerReplaced && len(p.state.ReplicaCounts) > 0 {
		p.state.FormerMasterDeadline = now.Add(p.permitDuration)
	}
	if deadline := p.state.FormerMasterDeadline; p.isReseed && p.job.Counter.AfterLoss == jobs.StopAfterLoss && now.Before(deadline) {
		p.isReseed, p.mayReseed = false, false
		p.refusal = fmt.Errorf("%w: Redis has replaced a master, which may sell until %s; after that time, correct the table and run `preheat run %s --reseed` again",
			runner.ErrRefused, human.FormatTime(deadline.Add(time.Second), p.job.Location), p.job.Name)
	}
}
