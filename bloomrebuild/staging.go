package bloomrebuild

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/filter"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/internal/retry"
)

const (
	// stagingTTL makes the staging key of a crashed process expire.
	stagingTTL = time.Minute
	// chunkBytes is the maximum payload of one command, which Redis copies in well under a millisecond.
	chunkBytes = 512 << 10
	// chunksPerPipeline amortizes the round-trip time.
	chunksPerPipeline = 8
	// discardTimeout bounds the deletion of the staging key after a failed or cancelled run.
	discardTimeout = 500 * time.Millisecond
)

var errStagingMissing = errors.New("the staging filter was evicted or flushed before the swap; the live filter is unchanged")

// stagingFilter is the new filter before the swap. Its key is the run's own, so that
// writes to it need no fence.
type stagingFilter struct {
	*filter.Filter
	store      *store
	parameters filter.Parameters
}

func newStagingFilter(st *store, buildID string) *stagingFilter {
	key := st.cache.Names.BuildColocatedKey(st.job.Key, "staging-"+buildID)
	return &stagingFilter{Filter: filter.New(st.cache, st.cache.Names, key, st.format).WithBatchSize(st.itemsPerCommand), store: st}
}

// createScript recreates the key with a command and sets its TTL atomically.
var createScript = redis.NewScript(`
redis.call('UNLINK', KEYS[1])
redis.call(ARGV[2], KEYS[1], unpack(ARGV, 3))
return redis.call('PEXPIRE', KEYS[1], ARGV[1])`)

func (s *stagingFilter) createKey(ctx context.Context, command ...any) error {
	args := append([]any{stagingTTL.Milliseconds()}, command...)
	return createScript.Run(ctx, s.store.cache, []string{s.Key()}, args...).Err()
}

// reserveKey starts an empty filter that the server will fill.
func (s *stagingFilter) reserveKey(ctx context.Context, parameters filter.Parameters) error {
	s.parameters = parameters
	err := s.store.cache.Retry(ctx, func() error {
		// Servers differ in how close to the rate they size a filter.
		return s.createKey(ctx, "BF.RESERVE", s.store.job.ErrorRate/2, parameters.Capacity)
	})
	if err != nil {
		return err
	}
	_, err = s.store.insertTokens(ctx, s.Filter, filter.Markers)
	return err
}

// checkItemCount fails if the server counts fewer items than it acknowledged, as after a failover. A sample would not detect
// so small a loss.
func (s *stagingFilter) checkItemCount(ctx context.Context, addedCount int64) error {
	itemCount, err := redisconn.RetryValue(ctx, s.store.cache, func() (int64, error) { return s.store.cache.BFCard(ctx, s.Key()).Result() })
	if err == nil && itemCount < addedCount {
		return retry.MarkTransient(fmt.Errorf("redis at %s lost %d IDs of the staging filter", s.store.cache.Addr, addedCount-itemCount))
	}
	return err
}

// uploadImage replaces the key with image. It starts over when repeated, as a failover may have lost chunks.
func (s *stagingFilter) uploadImage(ctx context.Context, image *filter.Image) error {
	header := image.EncodeHeader()
	command := []any{"BF.LOADCHUNK", 1, header}
	if image.Format == filter.Bitmap {
		// Writing the last byte first allocates the string once.
		command = []any{"SETRANGE", filter.HeaderBytes + image.GetByteCount() - 1, "\x00"}
	}
	if err := s.createKey(ctx, command...); err != nil {
		return err
	}
	var offset int64
	for part := range slices.Chunk(image.Data, chunksPerPipeline*chunkBytes) {
		replies, err := s.store.cache.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			if image.Format == filter.Bitmap && offset == 0 {
				// If the key is evicted from here on, it loses its header and fails the check.
				pipe.Do(ctx, "SETRANGE", s.Key(), 0, header)
			}
			for chunk := range slices.Chunk(part, chunkBytes) {
				if image.Format == filter.Bitmap {
					pipe.Do(ctx, "SETRANGE", s.Key(), filter.HeaderBytes+offset, chunk)
				} else {
					pipe.Do(ctx, "BF.LOADCHUNK", s.Key(), offset+int64(len(chunk))+1, chunk)
				}
				offset += int64(len(chunk))
			}
			pipe.PExpire(ctx, s.Key(), stagingTTL) // SETRANGE recreates an evicted key without a TTL
			return nil
		})
		if redis.HasErrorPrefix(redisconn.FindFirstError(replies), "not found") {
			return errStagingMissing
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// supportsUpload uploads a minimal filter, since a server can have the BF commands with another dump format, or none.
func (s *stagingFilter) supportsUpload(ctx context.Context) (bool, error) {
	if s.store.format == filter.Bitmap {
		return true, nil
	}
	probeImage := filter.NewImage(s.store.format, filter.NewParameters(100, s.store.job.ErrorRate))
	err := s.store.cache.Retry(ctx, func() error { return s.uploadImage(ctx, probeImage) })
	if _, isRefused := errors.AsType[redis.Error](err); isRefused {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	answers, err := s.store.checkItems(ctx, s.Filter, filter.Markers[:1])
	return err == nil && answers[0] == filter.Present, err
}

// verifySample checks that the staging filter contains the sampled IDs.
func (s *stagingFilter) verifySample(ctx context.Context, sample []string) error {
	// The extra item makes the check read the origin marker even if sample is empty.
	answers, err := s.store.checkItems(ctx, s.Filter, slices.Concat(sample, filter.Markers[:1]))
	if err != nil {
		return err
	}
	if slices.Contains(answers, filter.Unknown) {
		return errStagingMissing
	}
	if i := slices.Index(answers[:len(sample)], filter.Absent); i >= 0 {
		return fmt.Errorf("verify staging filter %q: inserted ID %q is missing (Redis lost data); the live filter is unchanged", s.Key(), sample[i])
	}
	return nil
}

func (s *stagingFilter) extendTTL(ctx context.Context) error {
	return s.store.cache.PExpire(ctx, s.Key(), stagingTTL).Err()
}

// discardKey frees the key of a run that failed.
func (s *stagingFilter) discardKey(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), discardTimeout)
	defer cancel()
	s.store.cache.Unlink(ctx, s.Key()) // if this fails, the key expires
}
