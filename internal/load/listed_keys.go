package load

import (
	"github.com/zeebo/xxh3"

	"github.com/preheat/preheat/internal/load/keyset"
)

// listing is how a key stands on a key list.
type listing uint8

const (
	// listingCurrent needs no further entry from this run.
	listingCurrent listing = iota + 1
	listingOther
	listingRemoved
)

const (
	// maxHashedKeys fill a table of 16 MB.
	maxHashedKeys = 1_500_000
	// overflowBits is the size of the bloom filter of all further keys, 8 MB.
	overflowBits = 1 << 26
)

// listedKeys tells batch writers, in bounded memory, which keys a list had when it was read. A key beyond
// the bound is listed again, which the next compaction undoes. A nil listedKeys knows no key.
type listedKeys struct {
	listings keyset.HashMap
	overflow []uint64
}

func (l *listedKeys) setListing(key []byte, value listing) {
	hash := xxh3.Hash(key)
	if l.listings.Len() < maxHashedKeys || l.listings.Get(hash) != 0 {
		l.listings.Set(hash, uint8(value))
		return
	}
	if l.overflow == nil {
		l.overflow = make([]uint64, overflowBits/64)
	}
	word, bits := l.findOverflowBits(hash)
	*word |= bits
}

// removeKey takes no memory for a key that is not listed.
func (l *listedKeys) removeKey(key []byte) {
	if l.isCurrent(key) {
		l.setListing(key, listingRemoved)
	}
}

// findOverflowBits returns three bits of one word, so that a look-up costs one cache miss.
func (l *listedKeys) findOverflowBits(hash uint64) (word *uint64, bits uint64) {
	return &l.overflow[hash>>32%uint64(len(l.overflow))], 1<<(hash&63) | 1<<(hash>>6&63) | 1<<(hash>>12&63)
}

func (l *listedKeys) isCurrent(key []byte) bool {
	return l != nil && l.listings.Len() > 0 && listing(l.listings.Get(xxh3.Hash(key))) == listingCurrent
}

// mayContain is true for every listed key. Beyond maxHashedKeys, it is also true for a few others.
func (l *listedKeys) mayContain(key []byte) bool {
	if l == nil {
		return false
	}
	hash := xxh3.Hash(key)
	if value := listing(l.listings.Get(hash)); value != 0 || l.overflow == nil {
		return value == listingCurrent || value == listingOther
	}
	word, bits := l.findOverflowBits(hash)
	return *word&bits == bits
}
