package counter

import (
	"context"
	"maps"
	"slices"
)

// auditPassCount is the number of passes in which every key's version is read, even if its value has not changed.
const auditPassCount = 60

// writeCounters begins with the displaced counters, so that a row's new key gets the last change of its earlier one.
// It retries skipped and rejected rows last, so that they delay no other row.
func (p *pass) writeCounters(ctx context.Context, retiredCounters []*counter) error {
	earlierRejections := maps.Clone(p.rejections)
	displacedCounters, err := p.writeDisplacedCounters(ctx, retiredCounters)
	if err != nil {
		return err
	}
	defer restoreQueryRows(displacedCounters)
	var retries []*counter
	addRetries := func(counters []*counter) {
		for _, c := range counters {
			if _, wasRejected := earlierRejections[c.name]; wasRejected {
				retries = append(retries, c)
			}
		}
	}
	addRetries(displacedCounters)
	p.selector = selector{pass: p, waitReasons: p.findWaitingCounters(displacedCounters), remainingChunks: p.rows.scanChunks}
	for counters := p.selector.takeCounters(ctx); len(counters) > 0; counters = p.selector.takeCounters(ctx) {
		if err := p.writeChunk(ctx, counters, false); err != nil {
			return err
		}
		addRetries(counters)
	}
	if err := p.retrySkippedRows(ctx); err != nil {
		return err
	}
	return p.retryRejections(ctx, retries, earlierRejections)
}

// selector is step 4 of the protocol. It selects about a chunk at a time, so that the values are recent, and still in the
// server's CPU cache when it reads their versions. The zero value selects nothing.
type selector struct {
	pass *pass
	// waitReasons holds the counters that are blocked if they are selected.
	waitReasons     map[*counter]string
	remainingChunks []scanChunk
	selected        []*counter
}

// takeCounters returns the next counters to write, or none after the last.
func (s *selector) takeCounters(ctx context.Context) (counters []*counter) {
	s.prefetchCounters(ctx)
	counters, s.selected = s.selected, nil
	return counters
}

// prefetchCounters does the work of the next takeCounters. It uses neither the log nor the counters that were taken.
func (s *selector) prefetchCounters(ctx context.Context) {
	if len(s.selected) > 0 || len(s.remainingChunks) == 0 {
		return
	}
	for p := s.pass; len(s.remainingChunks) > 0 && len(s.selected)*p.job.Counter.ShardCount < chunkKeyCount/2; s.remainingChunks = s.remainingChunks[1:] {
		p.keys.readValues(ctx, s.remainingChunks[0].commands)
		for _, c := range s.remainingChunks[0].counters {
			p.RowCount++
			switch isAudited := p.passCount == 0 || int(p.RowCount)%auditPassCount == p.passCount%auditPassCount; {
			case c.rowDefect != "":
				p.blockedRows[c.name] = c.rowDefect
			case c.isMoving() || !isAudited && !p.needsRead(c):
			case s.waitReasons[c] != "" && (p.mayReseed || !c.hasLostKey()): // a stopped key may still have to be deleted
				p.blockedRows[c.name] = s.waitReasons[c]
			default:
				s.selected = append(s.selected, c)
			}
		}
	}
	// A script costs Redis three times as much for each key as plain commands do. A value is preheat's if the key's version
	// is intact afterwards, so only a key that is not in that plain state needs the atomic read of step 5.
	keys := listKeys(s.selected)
	for _, key := range keys {
		key.isScanned = key.state.Version != 0 && key.state.Pending == nil && key.observed.isInteger && key.slot.err == nil
	}
	s.pass.keys.readExpiries(ctx, slices.DeleteFunc(keys, func(key *counterKey) bool { return !key.isScanned }))
}

func (p *pass) needsRead(c *counter) bool {
	for i := range c.keys {
		if p.needsKeyRead(&c.keys[i]) {
			return true
		}
	}
	return c.computeSQLChange() != 0
}

func (p *pass) needsKeyRead(key *counterKey) bool {
	if key.hasOtherRowID() {
		return true
	}
	if key.state.Loss != "" && !p.mayReseed && key.state.Pending == nil {
		return key.state.Loss == keyRolledBack && key.observed.isString
	}
	return key.state.Version == 0 || key.state.Pending != nil || key.slot.marker == "" ||
		!key.observed.isInteger || key.observed.value != key.state.Base
}

func (p *pass) writeChunks(ctx context.Context, counters []*counter) error {
	for chunk := range splitIntoChunks(counters) {
		if err := p.writeChunk(ctx, chunk, false); err != nil {
			return err
		}
	}
	return nil
}
