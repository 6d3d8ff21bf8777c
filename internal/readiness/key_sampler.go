package readiness

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/jobs"
)

const (
	// The jobs share totalSampleSize keys, within the bounds for one job.
	totalSampleSize = 20_000
	minSampleSize   = 16
	maxSampleSize   = 5_000
	// envelopeSampleSize is small, because reading a value counts as an access for eviction and for `hotkeys`.
	envelopeSampleSize = 32

	sampleRefreshInterval   = 5 * time.Second
	envelopeRefreshInterval = time.Minute
	// maxSampleAge is how long a sample is used if refreshing it fails or is skipped.
	maxSampleAge = time.Minute
	// samplingTimeout is how long one report starts new samples. The next report continues with the oldest.
	samplingTimeout    = 2 * time.Second
	maxConcurrentReads = 4
	// batchKeyCount is the number of keys up to which small jobs share their round trips.
	batchKeyCount = 4_000
)

// sampleVersion changes whenever preheat may have changed a job's keys.
type sampleVersion struct {
	client                                *redisconn.Client
	definition, lastTerm                  string
	lastSuccessStarted, verificationEnded int64
	isProven                              bool
}

type cachedSample struct {
	job     *jobs.Job
	version sampleVersion
	// keyCount is that of the job's last good run.
	keyCount int64
	// listed is nil until the key list has been read.
	listed         *keylist.Sample
	sample         *KeySample
	refreshedAt    time.Time
	envelopeReadAt time.Time
}

// fillSamples sets KeySample in each input whose job has a key list.
func (reader *Reader) fillSamples(ctx context.Context, client *redisconn.Client, inputs []Input) {
	reader.mutex.Lock()
	defer reader.mutex.Unlock()
	byJob := reader.samplesByJob
	if byJob == nil || !reader.retainsSamples {
		byJob = make(map[string]*cachedSample, len(inputs))
	}
	var outdated []*cachedSample
	for i := range inputs {
		in := &inputs[i]
		if in.Job.Shape() == nil || in.Record.LastSuccess == nil && in.Verification == nil {
			delete(byJob, in.Job.Name)
			continue
		}
		cached, version := reader.samplesByJob[in.Job.Name], computeSampleVersion(client, in)
		if cached == nil || cached.version != version {
			cached = &cachedSample{job: in.Job, version: version, keyCount: batchKeyCount}
			if in.Record.LastSuccess != nil {
				cached.keyCount = in.Record.LastSuccess.Keys
			}
		}
		byJob[in.Job.Name], outdated = cached, append(outdated, cached)
	}
	reader.samplesByJob = byJob

	now := time.Now()
	outdated = slices.DeleteFunc(outdated, func(cached *cachedSample) bool { return now.Sub(cached.refreshedAt) <= sampleRefreshInterval })
	slices.SortStableFunc(outdated, func(a, b *cachedSample) int { return a.refreshedAt.Compare(b.refreshedAt) })
	sampleSize := min(max(totalSampleSize/max(len(byJob), 1), minSampleSize), maxSampleSize)
	var reads errgroup.Group
	reads.SetLimit(maxConcurrentReads)
	for len(outdated) > 0 && time.Since(now) < samplingTimeout {
		var batch []*cachedSample
		batch, outdated = cutBatch(outdated)
		reads.Go(func() error { return refreshSamples(ctx, client, batch, sampleSize) })
	}
	_ = reads.Wait() // a job without a sample is assessed from its record

	now = time.Now()
	for i := range inputs {
		if cached := byJob[inputs[i].Job.Name]; cached != nil && cached.sample != nil && now.Sub(cached.sample.ReadAt) < maxSampleAge {
			inputs[i].KeySample = cached.sample
		}
	}
}

// cutBatch returns the first samples whose refresh transfers about batchKeyCount keys, and the others.
func cutBatch(samples []*cachedSample) (batch, rest []*cachedSample) {
	endIndex := 0
	for keyCount := int64(0); endIndex < len(samples) && keyCount < batchKeyCount; endIndex++ {
		if cached := samples[endIndex]; cached.listed != nil {
			keyCount += int64(len(cached.listed.Keys))
		} else {
			keyCount += max(cached.keyCount, minSampleSize)
		}
	}
	return samples[:endIndex], samples[endIndex:]
}

func computeSampleVersion(client *redisconn.Client, in *Input) sampleVersion {
	version := sampleVersion{client: client, definition: in.getDefinition(), isProven: in.IsProven}
	if in.Record.Last != nil {
		version.lastTerm = in.Record.Last.Term
	}
	if in.Record.LastSuccess != nil {
		version.lastSuccessStarted = in.Record.LastSuccess.Started.UnixNano()
	}
	if in.Verification != nil {
		version.verificationEnded = in.Verification.Ended.UnixNano()
	}
	return version
}

// refreshSamples takes one round trip, and two more if a key list has not been read.
func refreshSamples(ctx context.Context, client *redisconn.Client, batch []*cachedSample, sampleSize int) error {
	now := time.Now()
	wasListCached := make([]bool, len(batch))
	for i, cached := range batch {
		cached.refreshedAt, wasListCached[i] = now, cached.listed != nil
	}
	readKeyLists(ctx, client, batch, sampleSize)
	var keys []string
	for _, cached := range batch {
		if cached.listed != nil {
			keys = append(keys, cached.listed.Keys...)
		}
	}
	readAt := time.Now().UTC()
	expiryTimes, err := client.ReadExpiryTimes(ctx, keys)
	if err != nil {
		return err
	}
	var outdatedLists []*cachedSample
	for i, cached := range batch {
		listed := cached.listed
		if listed == nil {
			continue
		}
		// The copy lets the batch's array be freed while this sample is in use.
		sample := &KeySample{ReadAt: readAt, ExpiryTimes: slices.Clone(expiryTimes[:len(listed.Keys)]), ListedCount: listed.ListedCount, DrawCount: listed.DrawCount}
		expiryTimes = expiryTimes[len(listed.Keys):]
		// A follower takes keys off the list between runs, so a missing key may no longer be listed.
		if cached.job.Follow != nil && wasListCached[i] && sample.estimateMissingRatio(readAt, 0) > maxMissingRatio {
			cached.listed, outdatedLists = nil, append(outdatedLists, cached)
		} else {
			err = cmp.Or(err, cached.setSample(ctx, client, sample))
		}
	}
	if len(outdatedLists) > 0 {
		return refreshSamples(ctx, client, outdatedLists, sampleSize)
	}
	return err
}

// readKeyLists sets listed where it is nil, if the job's key list can be read and sampled.
func readKeyLists(ctx context.Context, client *redisconn.Client, batch []*cachedSample, sampleSize int) {
	unlisted := slices.DeleteFunc(slices.Clone(batch), func(cached *cachedSample) bool { return cached.listed != nil })
	reads := make([]*keylist.SampleRead, len(unlisted))
	for i, cached := range unlisted {
		shape := cached.job.Shape()
		reads[i] = &keylist.SampleRead{JobName: cached.job.Name, Predicate: func(key string) bool {
			return shape.Key.Matches(key) && (shape.Backup == nil || !shape.Backup.Key.Matches(key))
		}}
	}
	keylist.ReadSamples(ctx, client, sampleSize, reads)
	for i, cached := range unlisted {
		switch listed := reads[i].Sample; {
		case reads[i].Err != nil:
		case len(listed.Keys) == 0 || cached.job.Follow != nil && listed.MayHaveRemovedKeys:
			cached.sample = nil
		default:
			cached.listed = &listed
		}
	}
}

// setSample adds the logical expiry to sample, and stores it.
func (c *cachedSample) setSample(ctx context.Context, client *redisconn.Client, sample *KeySample) (err error) {
	switch refresh := c.job.Refresh; {
	case refresh == nil || refresh.Logical == nil:
	case c.sample != nil && time.Since(c.envelopeReadAt) < envelopeRefreshInterval:
		sample.FirstLogicalExpiry = c.sample.FirstLogicalExpiry
	default:
		keys := c.listed.Keys[:min(len(c.listed.Keys), envelopeSampleSize)]
		if sample.FirstLogicalExpiry, err = readFirstLogicalExpiry(ctx, client, refresh.Logical, keys); err != nil {
			return err
		}
		c.envelopeReadAt = sample.ReadAt
	}
	c.sample = sample
	return nil
}

func readFirstLogicalExpiry(ctx context.Context, client *redisconn.Client, logical *jobs.Logical, keys []string) (firstExpiry time.Time, err error) {
	pipe := client.Pipeline()
	var values []*redis.StringCmd
	for _, key := range keys {
		values = append(values, pipe.Get(ctx, key))
	}
	commands, _ := pipe.Exec(ctx) // FindFirstError examines every reply
	envelope := format.NewEnvelope(logical.DataField, logical.ExpireField)
	for _, value := range values {
		// A missing key and a null marker have no envelope.
		if _, expiry, err := envelope.Parse([]byte(value.Val())); err == nil && (firstExpiry.IsZero() || expiry.Before(firstExpiry)) {
			firstExpiry = expiry
		}
	}
	return firstExpiry, redisconn.FindFirstError(commands)
}
