package counter

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

const (
	// maxNamedKeys bounds the blocked rows and the lost keys that a status names.
	maxNamedKeys = 20
	// lagTolerance is how much longer than two intervals the column may be behind in a job that is ready.
	lagTolerance = 10 * time.Second
	// lossWarningDuration is how long a loss is shown as a warning.
	lossWarningDuration = 24 * time.Hour
)

// storedStatus is the result of the latest pass, in the cache Redis.
type storedStatus struct {
	summary
	UpdatedAt time.Time `json:"updated_at"`
	KeyCount  int64     `json:"keys"`
	// Backlog counts the counters with a change that the pass could not write.
	Backlog      int64             `json:"backlog,omitempty"`
	BlockedRows  map[string]string `json:"blocked_rows,omitempty"`
	LostKeyCount int64             `json:"lost_key_count,omitempty"`
	LostKeys     []string          `json:"lost_keys,omitempty"`
	Error        string            `json:"error,omitempty"`
}

func buildStatus(state *logState, result passResult) storedStatus {
	status := storedStatus{summary: state.summary, Backlog: int64(len(result.blockedRows)), BlockedRows: map[string]string{}}
	for _, name := range selectNamedKeys(slices.Collect(maps.Keys(result.blockedRows))) {
		status.BlockedRows[name] = result.blockedRows[name]
	}
	lostKeys := slices.Collect(maps.Keys(state.lostKeys))
	status.KeyCount = int64(len(state.keys) - len(lostKeys))
	status.LostKeyCount, status.LostKeys = int64(len(lostKeys)), selectNamedKeys(lostKeys)
	return status
}

func selectNamedKeys(names []string) []string {
	slices.Sort(names)
	return names[:min(len(names), maxNamedKeys)]
}

func buildStatusKey(client *redisconn.Client, job *jobs.Job) string {
	return client.Names.BuildJobKey(buildLeaseName(job), "status:1")
}

// Redis lets a script that begins with a delete continue at maxmemory.
var replaceStringScript = redis.NewScript(`redis.call('DEL', KEYS[1]) return redis.call('SET', KEYS[1], ARGV[1])`)

func replaceString(ctx context.Context, client *redisconn.Client, key, value string) error {
	return client.WrapError(replaceStringScript.Run(ctx, client, []string{key}, value).Err())
}

func writeStatus(ctx context.Context, client *redisconn.Client, job *jobs.Job, status storedStatus) error {
	status.UpdatedAt = time.Now().UTC()
	text, err := json.Marshal(status)
	if err != nil {
		return err
	}
	return replaceString(ctx, client, buildStatusKey(client, job), string(text))
}

// readStatus returns the zero status if there is none.
func readStatus(ctx context.Context, client *redisconn.Client, job *jobs.Job) (status storedStatus, err error) {
	text, err := client.Get(ctx, buildStatusKey(client, job)).Bytes()
	if errors.Is(err, redis.Nil) {
		return status, nil
	} else if err != nil {
		return status, client.WrapError(err)
	}
	return status, json.Unmarshal(text, &status)
}

func describeLoss(loss lossPeriod, job *jobs.Job) string {
	var causes []string
	if loss.IsServerReplaced {
		causes = append(causes, "Redis was restarted or replaced, so "+human.FormatCount(loss.KeyCount, "key")+" may have been lost or rolled back")
	} else if loss.KeyCount > 0 {
		causes = append(causes, human.FormatCount(loss.KeyCount, "key")+" had been deleted, overwritten or rolled back")
	}
	if loss.DiscardedCount > 0 {
		causes = append(causes, human.FormatCount(loss.DiscardedCount, "counter")+" had changes and no row")
	}
	cause := cmp.Or(strings.Join(causes, "; "), "Redis was restarted or replaced")
	if loss.IsServerReplaced || len(causes) == 0 {
		cause += "; after a failover, the former master may also have accepted later ones"
	}
	return fmt.Sprintf("changes from %s to %s may be lost: %s",
		human.FormatTime(loss.From, job.Location), human.FormatTime(loss.To.Add(time.Second), job.Location), cause)
}

func describeStop(lostKeyCount int64, job *jobs.Job) string {
	return fmt.Sprintf("stopped for %s that Redis has lost, or that preheat did not seed; correct the table, then run `preheat run %s --reseed`",
		human.FormatCount(lostKeyCount, "key"), job.Name)
}

func (s storedStatus) listWarnings(job *jobs.Job, now time.Time) (warnings []string) {
	if !s.LastLoss.To.IsZero() && (s.LostKeyCount > 0 || now.Sub(s.LastLoss.To) < lossWarningDuration) {
		warnings = append(warnings, describeLoss(s.LastLoss, job))
	}
	return warnings
}

// listNotes may contain row data.
func (s storedStatus) listNotes() (notes []string) {
	if s.Error != "" {
		notes = append(notes, "write-back failed: "+s.Error)
	}
	if len(s.LostKeys) > 0 {
		notes = append(notes, fmt.Sprintf("lost keys (%d of %d): %s", len(s.LostKeys), s.LostKeyCount, strings.Join(s.LostKeys, ", ")))
	}
	for _, name := range slices.Sorted(maps.Keys(s.BlockedRows)) {
		notes = append(notes, fmt.Sprintf("%s is not written back: %s", name, s.BlockedRows[name]))
	}
	return notes
}

// ReadServiceStatus implements runner.ServiceKind.
func (Kind) ReadServiceStatus(ctx context.Context, r *runner.Runner, job *jobs.Job) (runner.ServiceStatus, error) {
	holders, err := r.NewLocker().ReadHolders(ctx, []string{buildLeaseName(job)})
	if err != nil {
		return runner.ServiceStatus{}, err
	}
	stored, err := readStatus(ctx, r.Cache, job)
	status := stored.assessJob(job, holders[buildLeaseName(job)], time.Now())
	if err != nil || !status.IsReady {
		return status, err
	}
	info, err := r.Cache.ReadShardInfo(ctx, infoSection)
	if err == nil && stored.isAnyReplaced(info) { // the status may itself be from a snapshot
		status.IsReady, status.Reason = false, "Redis was restarted or replaced, and no pass has checked the keys since"
	}
	return status, err
}

func (s storedStatus) assessJob(job *jobs.Job, leaderName string, now time.Time) runner.ServiceStatus {
	status := runner.ServiceStatus{
		Leader: leaderName, UpdatedAt: s.UpdatedAt, KeyCount: s.KeyCount, Warnings: s.listWarnings(job, now), Notes: s.listNotes(), Gauges: s.listGauges(),
	}
	if s.Backlog > 0 {
		status.Warnings = append(status.Warnings, fmt.Sprintf("backlog: %s could not be written back; `preheat status` has the details", human.FormatCount(s.Backlog, "counter")))
	}
	switch lag := now.Sub(s.SyncedAt); {
	case s.LostKeyCount > 0:
		status.IsFailing, status.Reason = true, describeStop(s.LostKeyCount, job)
	case leaderName == "":
		status.Reason = "no daemon writes the counters back"
	case s.Error != "":
		status.IsFailing, status.Reason = true, "the last write-back failed; `preheat status` has the error"
	case s.SyncedAt.IsZero():
		status.Reason = "no write-back has completed since Redis was last empty"
	case lag > 2*job.Counter.Interval+lagTolerance:
		status.Reason = "changes since " + human.FormatTime(s.SyncedAt, job.Location) + " may not be written back"
	default:
		status.IsReady, status.Reason = true, "all changes until "+human.FormatTime(s.SyncedAt, job.Location)+" are written back"
	}
	return status
}

func (s storedStatus) listGauges() []runner.Gauge {
	gauges := []runner.Gauge{
		{Name: "preheat_counter_backlog", Help: "Counters with a change that the last pass could not write back.", Value: float64(s.Backlog)},
		{Name: "preheat_counter_lost_keys", Help: "Keys that wait for run --reseed.", Value: float64(s.LostKeyCount)},
	}
	addTime := func(name, help string, t time.Time) {
		if !t.IsZero() {
			gauges = append(gauges, runner.Gauge{Name: name, Help: help, Value: float64(t.UnixMilli()) / 1000})
		}
	}
	addTime("preheat_counter_synced_timestamp_seconds", "All changes until this time are in PostgreSQL.", s.SyncedAt)
	addTime("preheat_counter_loss_start_timestamp_seconds", "The start of the last period whose changes may be lost.", s.LastLoss.From)
	addTime("preheat_counter_loss_end_timestamp_seconds", "The end of the last period whose changes may be lost.", s.LastLoss.To)
	return gauges
}
