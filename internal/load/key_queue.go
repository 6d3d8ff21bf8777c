package load

import (
	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/spool"
)

// keyQueue is a spooled list of keys, each with its role.
type keyQueue struct {
	queue    *spool.Queue
	keyCount int
	record   []byte
}

// newKeyQueue returns a queue that lasts as long as the log.
func (l *keyLog) newKeyQueue() *keyQueue { return &keyQueue{queue: l.store.NewQueue()} }

func (q *keyQueue) addKey(key []byte, role cache.Role) error {
	q.record, q.keyCount = append(append(q.record[:0], byte(role)), key...), q.keyCount+1
	return q.queue.Append(q.record)
}

// addSelection adds the selected keys as main keys.
func (q *keyQueue) addSelection(keys *Selection) error {
	for key := range keys.iterateKeys() {
		if err := q.addKey(key, cache.Main); err != nil {
			return err
		}
	}
	return nil
}

func (q *keyQueue) forEachKey(visit func(key []byte, role cache.Role) error) error {
	return q.queue.Replay(func(record []byte) error { return visit(record[1:], cache.Role(record[0])) })
}

// forEachChunk passes the keys to visit, up to chunkSize at a time.
func (q *keyQueue) forEachChunk(chunkSize int, visit func(*KeyIndex) error) error {
	chunk := &KeyIndex{}
	err := q.forEachKey(func(key []byte, role cache.Role) error {
		id, err := chunk.AddKey(key)
		if chunk.records[id].role = role; err != nil || chunk.Len() < chunkSize {
			return err
		}
		fullChunk := chunk
		chunk = &KeyIndex{}
		return visit(fullChunk)
	})
	if err != nil || chunk.Len() == 0 {
		return err
	}
	return visit(chunk)
}
