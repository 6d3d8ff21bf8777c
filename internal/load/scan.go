package load

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/dustin/go-humanize"
	"github.com/zeebo/xxh3"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/encode"
	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/source"
)

// The limits of one key, one string or element, and the collections that are buffered in memory at one time.
const (
	MaxKeyBytes      = 16 << 10
	MaxValueBytes    = 128 << 20
	MaxBufferedBytes = 4 << 30
)

// Scan is one read of the query, from a new snapshot.
type Scan struct {
	// Only, if set, limits the scan to some keys.
	Only *Selection
	// SkipsInvalidRows skips rows that give no valid key, instead of failing.
	SkipsInvalidRows bool
	// IgnoresRateLimit disables the rate limits.
	IgnoresRateLimit bool
	// AllowsStaging writes the first large collection to a staging key while rows are still being read.
	AllowsStaging bool
	// Guard, if set, receives the counts of the whole query before any key that is made of many rows is visited.
	Guard func(RowCounts) error
	// OnNullKey, if set, receives the keys of each row that stores nothing because its value is NULL.
	OnNullKey func(key []byte)
	// keysOnly reads no values, so the items cannot be rendered.
	keysOnly bool
	// withVersions also reads each row's version, if the job's strategy has one.
	withVersions bool
	// mayOmitLimit is true if the visitor writes no value of a read without the query's LIMIT.
	mayOmitLimit bool
	// phase, if set, is reported as progress when a read of the whole job starts.
	phase string
	// stream, if set, is flushed before a wait, so that the pending batch is not delayed.
	stream *cache.Stream
}

// Visitor gets each key of a scan. The item is valid only during the call.
type Visitor func(*Item) error

// RowCounts is the size of a scan's result.
type RowCounts struct {
	Rows int64
	// NullRows counts the rows that were skipped because their value is NULL.
	NullRows int64
	// checksum is the sum of source.GetRangeHash over all rows, if the scan read versions.
	checksum int64
}

func (c *RowCounts) addCounts(other RowCounts) {
	c.Rows, c.NullRows = c.Rows+other.Rows, c.NullRows+other.NullRows
}

// scanner turns the rows of one scan into items.
type scanner struct {
	*Loader
	Scan
	encoder *encode.Encoder
	visit   Visitor
	item    Item
	// rowsSinceWait counts the rows or keys since the last wait.
	rowsSinceWait int

	groupBuffer
}

// Scan reads the query once. On a standby with a known primary, it first waits for replication to catch up.
// It holds all collections that it visits in memory.
func (l *Loader) Scan(ctx context.Context, scan Scan, visit Visitor) (RowCounts, error) {
	return l.newScopeReader(Scope{Keys: scan.Only}, false).forEachPart(ctx, func(ctx context.Context, part *Part) error {
		return part.scanRows(ctx, scan, visit)
	})
}

// scanRows reads the part's rows from a new snapshot.
func (p *Part) scanRows(ctx context.Context, scan Scan, visit Visitor) error {
	l := p.reader.loader
	encoder, err := l.newEncoder()
	if err != nil {
		return err
	}
	s := &scanner{Loader: l, Scan: scan, encoder: encoder, visit: visit, item: Item{shape: l.shape, encoder: encoder}}
	hasVersions := scan.withVersions && l.strategy.versioned != nil
	counts, err := p.readRows(ctx, scan, func(row []byte) error {
		if hasVersions {
			row, s.item.version = source.CutVersion(row)
		}
		if err := s.processRow(row); err != nil {
			return err
		}
		return s.applyRateLimit(ctx, true)
	})
	if err == nil && encoder.IsGrouped() {
		err = s.visitGroups(ctx, counts)
	}
	if err == nil && !scan.IgnoresRateLimit {
		err = s.waitForLimiter(ctx, !encoder.IsGrouped())
	}
	return err
}

// streamRows scans the part into a stream whose batches go to handle. After a transient database error it waits for the
// added entries and restarts the scan. newVisitor is called at the start of each scan.
func (p *Part) streamRows(ctx context.Context, scan Scan, handle cache.Handler, newVisitor func(*cache.Stream) Visitor) error {
	l := p.reader.loader
	return source.Retry(ctx, l.Log, func() error {
		scan.stream = l.Target.NewStream(ctx, handle)
		err := p.scanRows(scan.stream.Context(), scan, newVisitor(scan.stream))
		if err == nil || retry.IsTransient(err) {
			return cmp.Or(scan.stream.FlushAndClose(), err)
		}
		_ = scan.stream.Close() // if a batch writer failed, that is what ended the scan
		return err
	})
}

// loadRows records all items in the part's index, and passes those that predicate accepts to handle.
func (p *Part) loadRows(ctx context.Context, scan Scan, predicate func(id int, isNewOrChanged bool) bool, handle cache.Handler) error {
	return p.streamRows(ctx, scan, handle, func(stream *cache.Stream) Visitor {
		p.beginScan()
		return func(item *Item) error {
			id, isNewOrChanged, err := p.recordItem(item)
			if err != nil || !predicate(id, isNewOrChanged) {
				return err
			}
			return item.SendTo(stream, id)
		}
	})
}

func acceptNewOrChanged(_ int, isNewOrChanged bool) bool { return isNewOrChanged }

func (s *scanner) processRow(row []byte) error {
	s.encoder.SetRow(row)
	role := cache.Main
	if s.encoder.IsNull() {
		if role = cache.Marker; s.shape.Null == nil {
			s.reportNullKeys()
			return nil
		}
	}
	s.item.Digest = xxh3.Hash(row)
	err := s.processKey(role, len(row))
	if err == nil && role == cache.Main && s.shape.Backup != nil {
		err = s.processKey(cache.Backup, len(row))
	}
	return err
}

func (s *scanner) reportNullKeys() {
	if s.OnNullKey == nil {
		return
	}
	for _, role := range []cache.Role{cache.Main, cache.Backup}[:len(s.Job.Templates())] {
		if key, err := s.encoder.AppendKey(nil, role); err == nil {
			s.OnNullKey(key)
		}
	}
}

// processKey visits the current row's key in one role, or adds the row to that key's group.
func (s *scanner) processKey(role cache.Role, rowSize int) error {
	key, err := s.encoder.AppendKey(s.item.Key[:0], role)
	if err == nil {
		s.item.Key, s.item.Role, err = key, role, s.checkKey(key, rowSize)
	}
	if err == nil && s.Only != nil && !s.Only.containsKey(key) {
		return nil
	}
	if err == nil && role == cache.Main && !s.keysOnly {
		err = s.encoder.CheckNullMarker(key)
	}
	switch {
	case err == nil && (s.keysOnly || !s.encoder.IsGrouped()):
		return s.visit(&s.item)
	case err == nil:
		err = s.bufferRow()
	}
	if s.SkipsInvalidRows && !errors.Is(err, errBufferLimit) {
		return nil
	}
	return err
}

func (s *scanner) checkKey(key []byte, rowSize int) error {
	switch {
	case len(key) > MaxKeyBytes:
		return fmt.Errorf("key %.60q... is longer than the limit of %s", key, humanize.IBytes(MaxKeyBytes))
	case bytes.HasPrefix(key, []byte(s.Cache.Names)):
		return fmt.Errorf("key %.200q starts with %q, the prefix that is reserved for preheat's own keys", key, s.Cache.Names)
	case rowSize > MaxValueBytes:
		return newValueTooLargeError(key)
	}
	return nil
}

func newValueTooLargeError(key []byte) error {
	return fmt.Errorf("the value of key %.200q is larger than the limit of %s", key, humanize.IBytes(MaxValueBytes))
}

// applyRateLimit is called for each row that is read, and for each buffered key that is visited.
func (s *scanner) applyRateLimit(ctx context.Context, isReading bool) error {
	if s.rowsSinceWait++; s.rowsSinceWait < s.RateLimiter.GetStepSize() || s.IgnoresRateLimit {
		return nil
	}
	return s.waitForLimiter(ctx, isReading)
}

// waitForLimiter applies the rate limit. Buffered keys were already counted as rows, so they wait only while Redis is slow.
func (s *scanner) waitForLimiter(ctx context.Context, isReading bool) error {
	rowCount := s.rowsSinceWait
	if s.rowsSinceWait = 0; !isReading {
		return s.RateLimiter.WaitIfSlow(ctx)
	}
	if s.stream != nil && s.RateLimiter.IsLimited() {
		if err := s.stream.Flush(); err != nil {
			return err
		}
	}
	return s.RateLimiter.Wait(ctx, rowCount)
}
