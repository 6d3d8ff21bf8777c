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

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

// maxPrunePasses bounds the attempts to delete keys that an application still changes.
const maxPrunePasses = 5

// definition is what prune needs of a job that is no longer in the file. Redis has one for each log of a job's name.
type definition struct {
	Database    string `json:"database,omitempty"`
	Schema      string `json:"schema,omitempty"`
	Table       string `json:"table"`
	Value       string `json:"value"`
	Key         string `json:"key"`
	RowSecurity bool   `json:"row_security,omitempty"`
}

func buildDefinitionsKey(client *redisconn.Client, job *jobs.Job) string {
	return client.Names.BuildJobKey(job.Name, "counters:1")
}

// ensureDefinition writes the definition if Redis does not have it, as after a flush. It ignores an error, since each pass calls it.
func ensureDefinition(ctx context.Context, client *redisconn.Client, job *jobs.Job) {
	c, key := job.Counter, buildDefinitionsKey(client, job)
	text, _ := json.Marshal(definition{job.Database, c.Table.Schema, c.Table.Name, c.Value, c.Key.String(), job.RowSecurity}) // it cannot fail
	if client.HGet(ctx, key, buildLogID(c)).Val() != string(text) {
		client.HSet(ctx, key, buildLogID(c), text)
	}
}

// parseDefinition returns a job without a query, all of whose keys are retired.
func parseDefinition(text string, env *runner.Env) (*jobs.Job, error) {
	var d definition
	if err := json.Unmarshal([]byte(text), &d); err != nil {
		return nil, err
	}
	key, err := format.ParseTemplate(d.Key)
	return &jobs.Job{Name: env.Job.Name, Database: d.Database, RowSecurity: d.RowSecurity, Location: env.Config.Location, Counter: &jobs.Counter{
		Key: key, Value: d.Value, Table: jobs.TableName{Schema: d.Schema, Name: d.Table}, AfterLoss: jobs.StopAfterLoss, ShardCount: 1,
	}}, err
}

func (t *table) isPruning() bool { return t.job.Query == "" }

// Prune implements runner.Pruner. It deletes a key only after its last change is written back.
func (Kind) Prune(ctx context.Context, env *runner.Env, options runner.PruneOptions) (result jobs.Result, err error) {
	definitionsKey := buildDefinitionsKey(env.Cache, env.Job)
	definitions, err := env.Cache.ReadHash(ctx, definitionsKey)
	for _, logID := range slices.Sorted(maps.Keys(definitions)) {
		job, pruneErr := parseDefinition(definitions[logID], env)
		if pruneErr != nil {
			return result, fmt.Errorf("read field %s of key %q: %w", logID, definitionsKey, pruneErr)
		}
		ownerIndex := slices.IndexFunc(env.Config.Jobs, func(other *jobs.Job) bool {
			return other.Counter != nil && buildLogID(other.Counter) == logID && (other.Name != job.Name || options.RetiredOnly)
		})
		switch {
		case ownerIndex >= 0 && env.Config.Jobs[ownerIndex].Name == job.Name:
		case ownerIndex >= 0:
			result.Warnings = append(result.Warnings, fmt.Sprintf("the counters %q stay, since job %q has them now", job.Counter.Key, env.Config.Jobs[ownerIndex].Name))
		case slices.Contains(options.LiveTemplates, job.Counter.Key.String()):
			pruneErr = errors.New("a live daemon runs the job with that key; remove it from that daemon's file first")
		default:
			pruneErr = pruneLog(ctx, env, job, options.DryRun, &result)
		}
		if pruneErr != nil {
			err = errors.Join(err, fmt.Errorf("prune the counters %q: %w", job.Counter.Key, pruneErr))
		}
	}
	return result, err
}

func pruneLog(ctx context.Context, env *runner.Env, job *jobs.Job, isDryRun bool, result *jobs.Result) error {
	settings := env.Config.Databases[job.Database]
	if settings.URL == "" && settings.URLFile == "" {
		return fmt.Errorf("their changes must be written back first, and %s has no URL for the database %q", env.Config.Path, cmp.Or(job.Database, "postgres"))
	}
	t, err := openTable(ctx, settings, job)
	if err != nil {
		return err
	}
	defer t.db.Close()
	return retry.Do(ctx, takeoverTimeout, nil, func() error {
		state, err := t.readLog(ctx)
		switch {
		case err != nil:
		case state.sequence == 0:
			err = fmt.Errorf("%s has no batch of theirs, so it is not known what is written back", t.batchTable)
		case isDryRun:
			result.PrunedCount += int64(len(state.keys) - len(state.lostKeys))
			for _, key := range selectNamedKeys(slices.Collect(maps.Keys(state.keys))) {
				if state.keys[key].Loss == "" {
					result.AddDeletionSample(key)
				}
			}
		default:
			w := newWriter(t, env.Cache, state)
			if err = w.takeOverLog(ctx, false); err == nil {
				err = w.deleteAllKeys(ctx, result)
			}
		}
		return markSupersededTransient(err)
	})
}

func (w *writer) deleteAllKeys(ctx context.Context, result *jobs.Result) error {
	var status storedStatus
	for i := 0; i < maxPrunePasses && len(w.state.keys) > 0; i++ {
		pass, err := w.runPass(ctx, false)
		result.PrunedCount, result.Warnings = result.PrunedCount+pass.PrunedCount, append(result.Warnings, pass.changeReports...)
		if status = buildStatus(w.state, pass); pass.hasLoss {
			result.Warnings = append(result.Warnings, describeLoss(status.LastLoss, w.job))
		}
		if err = cmp.Or(err, pass.redisErr); err != nil {
			return err
		}
	}
	if keyCount := int64(len(w.state.keys)); keyCount > 0 {
		return fmt.Errorf("kept %s with changes that are not written back: %s", human.FormatCount(keyCount, "key"),
			cmp.Or(strings.Join(status.listNotes(), "; "), "an application still changes them"))
	}
	// An empty snapshot makes the next job with this log start over.
	pipe := w.client.Pipeline()
	for index := range w.state.tokens {
		pipe.Del(ctx, w.keys.buildMarkerKey(index), w.keys.buildIndexKey(index))
	}
	pipe.Del(ctx, buildStatusKey(w.client, w.job))
	pipe.Del(ctx, buildServersKey(w.client, w.job))
	w.state.summary = summary{}
	if _, err := w.commitBatch(ctx, w.state, batch{FirstSequence: w.state.sequence + 1}, nil); err != nil {
		return err
	}
	pipe.HDel(ctx, buildDefinitionsKey(w.client, w.job), w.keys.logID)
	return w.client.WrapError(redisconn.ExecAndCheck(ctx, pipe))
}
