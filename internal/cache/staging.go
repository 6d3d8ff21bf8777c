package cache

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"time"

	"github.com/preheat/preheat/internal/recovery"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/jobs"
)

const (
	// stagingTTL removes the staging key of a process that has exited.
	stagingTTL = time.Minute
	// A pipeline has enough chunks to saturate Redis, which serves other clients between them.
	chunksPerPipeline = 100
	bytesPerPipeline  = 16 * maxBytes
)

// StagingKey is a large collection that is built in the background under a temporary name, possibly while its rows are still
// being read. The name is unique, so a delayed chunk of an earlier attempt cannot modify it.
type StagingKey struct {
	target       *Target
	name         string
	valueType    jobs.Type
	parts        chan Value
	elementCount int64
	// waitForBuild blocks until the added parts are written.
	waitForBuild func() error
}

// NewStagingKey starts a new copy of key. The caller must call Discard, also after the swap.
func (t *Target) NewStagingKey(ctx context.Context, key []byte, valueType jobs.Type) *StagingKey {
	name := t.Names.BuildColocatedKey(string(key), "staging:"+rand.Text()[:8])
	s := &StagingKey{target: t, name: name, valueType: valueType, parts: make(chan Value, 1024)}
	result := make(chan error, 1)
	go func() { result <- s.writeParts(ctx) }()
	s.waitForBuild = sync.OnceValue(func() error {
		close(s.parts)
		return <-result
	})
	return s
}

// AddPart queues more elements, whose data must not change.
func (s *StagingKey) AddPart(part Value) { s.parts <- part }

// CountElements waits for the added parts, and returns the number of elements in Redis. AddPart must not be called
// afterwards.
func (s *StagingKey) CountElements() int {
	_ = s.waitForBuild() // the swap reports a failure
	return int(s.elementCount)
}

// Discard deletes the staging key, if it still exists.
func (s *StagingKey) Discard(ctx context.Context) {
	_ = s.waitForBuild()                                // the result is discarded
	s.target.Unlink(context.WithoutCancel(ctx), s.name) // if this fails, it expires
}

func (s *StagingKey) writeParts(ctx context.Context) (err error) {
	defer recovery.CapturePanic(&err)
	defer func() {
		for range s.parts { //nolint:revive // AddPart must not block after a failure
		}
	}()
	var batch commandBuffer
	pendingBytes, isCreated := 0, false
	for part := range s.parts {
		for chunk := range part.splitChunks() {
			if pendingBytes += len(chunk.Data); isCreated {
				batch.addArgs(commandsByType[s.valueType].add, s.name).addElements(chunk).endCommand(0)
			} else {
				// The key gets its TTL in the command that creates it.
				batch.addReplaceScript(&Entry{Key: []byte(s.name), Value: chunk, ExpireAt: s.getExpiry()}, false)
				isCreated = true
			}
			if len(batch.list) == chunksPerPipeline || pendingBytes >= bytesPerPipeline {
				if err := s.sendPipeline(ctx, &batch); err != nil {
					return err
				}
				pendingBytes = 0
			}
		}
		if len(s.parts) == 0 && pendingBytes > 0 {
			if err := s.sendPipeline(ctx, &batch); err != nil {
				return err
			}
			pendingBytes = 0
		}
	}
	return nil
}

func (s *StagingKey) getExpiry() int64 { return s.target.Now().Add(stagingTTL).UnixMilli() }

func (s *StagingKey) sendPipeline(ctx context.Context, batch *commandBuffer) error {
	defer batch.reset()
	batch.addArgs("pexpireat", s.name, s.getExpiry()).endCommand(0)
	pipe := s.target.Pipeline()
	for _, command := range batch.list {
		pipe.Do(ctx, command.args...)
	}
	size := pipe.Do(ctx, commandsByType[s.valueType].size, s.name)
	err := redisconn.ExecAndCheck(ctx, pipe)
	if s.elementCount, _ = size.Int64(); err != nil || s.target.Throttle == nil {
		return err
	}
	return s.target.Throttle(ctx)
}

// The size check detects a lost or repeated chunk, and an eviction. KEYS[3], if present, holds the follower's claims.
var swapScript = NewFencedScript(luaCheckDeadline + fingerprintFunction + `
if redis.call(ARGV[1], KEYS[1]) ~= tonumber(ARGV[2]) then return -1 end
if KEYS[3] and redis.call('SISMEMBER', KEYS[3], KEYS[2]) == 1 then return 0 end
if ARGV[4] ~= '*' and fingerprint(KEYS[2]) ~= ARGV[4] then return 0 end
redis.call('UNLINK', KEYS[2])
redis.call('RENAME', KEYS[1], KEYS[2])
if ARGV[3] == '0' then redis.call('PERSIST', KEYS[2]) else redis.call('PEXPIREAT', KEYS[2], ARGV[3]) end
return 1`)

// writeLargeValue swaps a staging key in if the live key has the expected fingerprint, and reports
// whether it did. After a failure of unknown outcome it starts over with a new staging key.
func (t *Target) writeLargeValue(ctx context.Context, entry *Entry, expected Fingerprint) (isWritten bool, err error) {
	key, prebuiltKey, refusalCount := string(entry.Key), entry.Value.StagingKey, 0
	err = t.Retry(ctx, func() error {
		if expected == AbsentKey {
			if existingCount, err := t.Exists(ctx, key).Result(); existingCount > 0 || err != nil {
				return err
			}
		}
		stagingKey := prebuiltKey
		if prebuiltKey = nil; stagingKey == nil {
			stagingKey = t.NewStagingKey(ctx, entry.Key, entry.Value.Type)
			stagingKey.AddPart(entry.Value)
		}
		defer stagingKey.Discard(ctx)
		if err := stagingKey.waitForBuild(); err != nil {
			return err
		}
		// The upload may have outlasted a change of the key.
		scriptKeys := []string{stagingKey.name, key}
		if t.claims != nil && !t.IsCluster() {
			scriptKeys = append(scriptKeys, t.claims.runKey)
		} else if t.claims != nil {
			if isClaimed, err := t.SMIsMember(ctx, t.claims.runKey, key).Result(); err != nil || isClaimed[0] {
				return err
			}
		}
		var swapped int64
		err := t.sendWithDeadline(ctx, &refusalCount, func(deadlineMillis int64) (err error) {
			swapped, err = swapScript.Run(ctx, t.Client, t.fence, scriptKeys,
				commandsByType[entry.Value.Type].size, entry.Value.Count, entry.ExpireAt, string(expected), deadlineMillis).Int64()
			return err
		})
		if swapped < 0 {
			return retry.MarkTransient(fmt.Errorf("write key %q: its staging key was evicted or modified before the swap", key))
		}
		t.writtenCount.Add(swapped)
		isWritten = swapped > 0
		return err
	})
	return isWritten, err
}
