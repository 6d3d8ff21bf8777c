package keylist

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
)

// maxSampledChunks bounds the part of a list that ReadSample transfers and decodes.
const maxSampledChunks = 128

// Sample is a random subset of a job's listed keys.
type Sample struct {
	Keys []string
	// ListedCount is the number of keys that Keys represent. It is an estimate if the list has over maxSampledChunks chunks.
	ListedCount int64
	// DrawCount is the number of independent random choices behind Keys; 0 if Keys are all listed keys.
	DrawCount int
	// MayHaveRemovedKeys is true if only some chunks were read, and one removes keys: then the others probably do too.
	MayHaveRemovedKeys bool
}

// SampleRead is one job's part of ReadSamples, which sets Sample and Err.
type SampleRead struct {
	JobName   string
	Predicate func(key string) bool
	Sample    Sample
	Err       error

	listKey string
	length  *redis.IntCmd
	// elements are the header and the sampled chunks.
	elements []*redis.StringCmd
}

// ReadSample returns up to maxKeyCount of the job's listed keys that satisfy predicate, in
// random order. It takes two round trips, and its cost does not grow with the list.
func ReadSample(ctx context.Context, client *redisconn.Client, jobName string, maxKeyCount int, predicate func(key string) bool) (Sample, error) {
	read := &SampleRead{JobName: jobName, Predicate: predicate}
	ReadSamples(ctx, client, maxKeyCount, []*SampleRead{read})
	return read.Sample, read.Err
}

// ReadSamples is ReadSample for several jobs, which share the two round trips.
func ReadSamples(ctx context.Context, client *redisconn.Client, maxKeyCount int, reads []*SampleRead) {
	pipe := client.Pipeline()
	for _, read := range reads {
		read.listKey = client.Names.BuildJobKey(read.JobName, ListName)
		read.length = pipe.LLen(ctx, read.listKey)
	}
	lengthErr := executePipeline(ctx, pipe)
	for _, read := range reads {
		read.queueElementReads(ctx, pipe)
	}
	elementErr := executePipeline(ctx, pipe)
	for _, read := range reads {
		err := cmp.Or(lengthErr, read.length.Err(), elementErr)
		for _, element := range read.elements {
			err = cmp.Or(err, element.Err())
		}
		if err != nil {
			read.Err = fmt.Errorf("sample key list %s: %w", read.listKey, client.WrapError(err))
		} else if len(read.elements) > 0 {
			read.Sample, read.Err = read.decodeSample(maxKeyCount)
		}
	}
}

// executePipeline returns only an error that no command holds, such as that of a hook.
func executePipeline(ctx context.Context, pipe redis.Pipeliner) error {
	commands, err := pipe.Exec(ctx)
	if slices.ContainsFunc(commands, func(command redis.Cmder) bool { return command.Err() != nil }) {
		return nil
	}
	return err
}

func (r *SampleRead) getChunkCount() int64 { return r.length.Val() - 1 } // the first element is the header

func (r *SampleRead) queueElementReads(ctx context.Context, pipe redis.Pipeliner) {
	chunkCount := r.getChunkCount()
	if chunkCount < 1 {
		return
	}
	r.elements = append(r.elements, pipe.LIndex(ctx, r.listKey, 0))
	sampledCount := min(chunkCount, maxSampledChunks)
	for i := range sampledCount {
		// One chunk from each of sampledCount equal ranges, in list order.
		first, end := i*chunkCount/sampledCount, (i+1)*chunkCount/sampledCount
		r.elements = append(r.elements, pipe.LIndex(ctx, r.listKey, 1+first+rand.Int64N(end-first)))
	}
}

func (r *SampleRead) decodeSample(maxKeyCount int) (Sample, error) {
	listKey, header, chunks, chunkCount := r.listKey, r.elements[0], r.elements[1:], r.getChunkCount()
	if header.Val() != Header && header.Val() != HeaderV1 {
		return Sample{}, fmt.Errorf("sample key list %s: unknown header %.40q", listKey, header.Val())
	}
	listedKeys, hasRemovals := map[string]struct{}{}, false
	for _, chunk := range chunks {
		err := decodeChunk([]byte(chunk.Val()), func(label Label) func([]byte) error {
			return func(keyBytes []byte) error {
				if key := string(keyBytes); label.Operation == Remove {
					hasRemovals = true
					delete(listedKeys, key)
				} else if label.AddsKeys() && r.Predicate(key) {
					listedKeys[key] = struct{}{}
				}
				return nil
			}
		})
		if err != nil {
			return Sample{}, fmt.Errorf("sample key list %s: %w", listKey, err)
		}
	}

	sample := Sample{ListedCount: int64(len(listedKeys)) * chunkCount / int64(len(chunks))}
	// A map's order follows a randomly seeded hash, so it is independent of the list's order.
	for key := range listedKeys {
		if len(sample.Keys) == maxKeyCount {
			sample.DrawCount = maxKeyCount
			break
		}
		sample.Keys = append(sample.Keys, key)
	}
	if chunkCount > maxSampledChunks {
		sample.DrawCount, sample.MayHaveRemovedKeys = min(len(sample.Keys), maxSampledChunks), hasRemovals
	}
	return sample, nil
}
