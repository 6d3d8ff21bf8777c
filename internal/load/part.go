package load

import (
	"context"
	"encoding/binary"
	"slices"
	"sync"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keyset"
	"github.com/preheat/preheat/internal/spool"
)

// Part is as much of a scope as is held in memory at once, which for most scopes is all. All rows of a key are in one part.
type Part struct {
	KeyIndex
	reader *scopeReader
	// isHead is true for the part that receives rows while they are being read.
	isHead bool
	// buckets are the hash buckets that belong to the part.
	buckets []int
	// firstRead, if not nil, has rows for the part that it has not scanned.
	firstRead *sharedRead

	// mu guards states while batch writers run.
	mu sync.Mutex
	// states holds each key's progress, by its ID.
	states []keyState
	// survivesFailure is true, by ID, for the keys that a failed run does not delete although they are unsettled.
	survivesFailure []bool
}

// readRows passes the part's rows to visit, from a snapshot that is newer than the call. It returns the size of the whole scope.
func (p *Part) readRows(ctx context.Context, scan Scan, visit func(row []byte) error) (RowCounts, error) {
	read := p.firstRead
	if p.firstRead = nil; read == nil {
		read = p.reader.joinRead(ctx, p, scan)
	}
	defer p.reader.leaveRead(read, p)
	var err error
	if p.isHead {
		err = read.head.Drain(ctx, visit)
	} else {
		err = p.waitForRead(ctx, read)
	}
	if err != nil {
		return RowCounts{}, err
	}
	for _, bucket := range p.buckets {
		if queue := read.buckets[bucket]; queue != nil {
			if err := queue.Drain(ctx, visit); err != nil {
				return RowCounts{}, err
			}
		}
	}
	return read.counts, nil
}

// waitForRead gives the part's memory to another part until all rows are in the spool.
func (p *Part) waitForRead(ctx context.Context, read *sharedRead) error {
	select {
	case <-read.done:
		return read.err
	default:
	}
	queue, keyCount := p.reader.waitingParts.NewQueue(), p.Len()
	if err := p.moveToQueue(queue); err != nil {
		return err
	}
	<-p.reader.permits
	var err error
	select {
	case <-read.done:
		err = read.err
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	p.reader.permits <- struct{}{}
	if restoreErr := p.restoreFromQueue(queue); restoreErr != nil {
		// Any key whose state is lost may be stale.
		p.states = append(p.states, slices.Repeat([]keyState{keyUnsettled}, keyCount-len(p.states))...)
		return restoreErr
	}
	return err
}

// spooledHeaderSize is the size of what precedes a key in the queue of a waiting part.
const spooledHeaderSize = 12

// moveToQueue frees the part's memory, until restoreFromQueue is called. The versions are not kept.
func (p *Part) moveToQueue(queue *spool.Queue) error {
	p.growStates(p.Len())
	var encoded []byte
	for id, record := range p.records {
		encoded = append(binary.LittleEndian.AppendUint64(encoded[:0], record.digest), record.scanNumber, byte(record.role), byte(p.states[id]), 0)
		if p.survivesFailure[id] {
			encoded[spooledHeaderSize-1] = 1
		}
		encoded = append(encoded, p.GetKey(id)...)
		if err := queue.Append(encoded); err != nil {
			return err
		}
	}
	p.keys, p.records, p.states, p.survivesFailure = keyset.Set{}, nil, nil, nil
	return nil
}

func (p *Part) restoreFromQueue(queue *spool.Queue) error {
	return queue.Replay(func(encoded []byte) error {
		id, err := p.AddKey(encoded[spooledHeaderSize:])
		p.records[id] = scanRecord{digest: binary.LittleEndian.Uint64(encoded), scanNumber: encoded[8], role: cache.Role(encoded[9])}
		p.states, p.survivesFailure = append(p.states, keyState(encoded[10])), append(p.survivesFailure, encoded[11] == 1)
		return err
	})
}

func (p *Part) growStates(length int) {
	if missingCount := length - len(p.states); missingCount > 0 {
		p.states = append(p.states, make([]keyState, missingCount)...)
		p.survivesFailure = append(p.survivesFailure, make([]bool, missingCount)...)
	}
}

// MarkWritten records that the entries are about to be written, and so must be settled. Batch writers may call it.
func (p *Part) MarkWritten(entries []cache.Entry, survivesFailure bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range entries {
		id := entries[i].ID
		if p.growStates(id + 1); p.states[id] != keyUnsettled {
			p.states[id], p.survivesFailure[id] = keyUnsettled, survivesFailure
		}
	}
}

// MarkAbsent records that a key has a row and is meant to be missing from Redis. Batch writers may call it.
func (p *Part) MarkAbsent(id int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.growStates(id + 1)
	p.states[id] = keyAbsent
}

func (p *Part) changeState(from, to keyState) {
	for id, state := range p.states {
		if state == from {
			p.states[id] = to
		}
	}
}

func (p *Part) isInState(states ...keyState) func(id int) bool {
	return func(id int) bool { return slices.Contains(states, p.states[id]) }
}

func (p *Part) countKeysInState(expectedState keyState) (keyCount int) {
	for _, state := range p.states {
		if state == expectedState {
			keyCount++
		}
	}
	return keyCount
}
