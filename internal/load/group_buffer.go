package load

import (
	"context"
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/encode"
	"github.com/preheat/preheat/internal/load/keyset"
	"github.com/preheat/preheat/jobs"
)

// groupBuffer buffers the rows of multi-row keys. Rows arrive in any order, so no such key is complete before the last row.
type groupBuffer struct {
	keys          keyset.Set
	groups        []group
	bufferedBytes int64

	// stagingKey, if not nil, has received the first stagedBytes of the group stagedGroupID.
	stagingKey                 *cache.StagingKey
	stagedGroupID, stagedBytes int
}

type group struct {
	encode.Group
	role cache.Role
}

// stagingChunkBytes is how many bytes of a group are passed to its staging key at a time.
const stagingChunkBytes = 512 << 10

var errBufferLimit = fmt.Errorf("a collection holds more than the limit of %s; add a column to the key", humanize.IBytes(MaxBufferedBytes))

func (s *scanner) bufferRow() error {
	id, isNew, err := s.keys.Add(s.item.Key)
	if err != nil {
		return errBufferLimit
	}
	if isNew {
		s.groups = append(s.groups, group{role: s.item.Role})
	}
	addedBytes, err := s.encoder.AddToGroup(&s.groups[id].Group, s.item.Digest)
	if err != nil {
		return fmt.Errorf("key %.200q: %w", s.item.Key, err)
	}
	if s.bufferedBytes += int64(addedBytes); s.bufferedBytes > MaxBufferedBytes {
		return errBufferLimit
	}
	if s.AllowsStaging && s.shape.Type != jobs.Array && (s.stagingKey == nil || id == s.stagedGroupID) {
		s.stageElements(id, stagingChunkBytes)
	}
	return nil
}

// stageElements passes a group's new elements to the staging key, if they total at least minBytes.
func (s *scanner) stageElements(id, minBytes int) {
	g := &s.groups[id].Group
	if g.GetByteCount()-s.stagedBytes < minBytes {
		return
	}
	if s.stagingKey == nil {
		s.stagingKey, s.stagedGroupID = s.stream.NewStagingKey(s.keys.GetMember(id), s.shape.Type), id
	}
	s.stagingKey.AddPart(s.item.finisher.BuildPart(g, s.stagedBytes, s.shape.Type))
	s.stagedBytes = g.GetByteCount()
}

func (s *scanner) visitGroups(ctx context.Context, counts RowCounts) error {
	if !s.IgnoresRateLimit {
		if err := s.waitForLimiter(ctx, true); err != nil {
			return err
		}
	}
	if s.Guard != nil {
		if err := s.Guard(counts); err != nil {
			return err
		}
	}
	for id := range s.groups {
		g := &s.groups[id]
		if g.IsEmpty() {
			continue
		}
		s.item.Key, s.item.Role, s.item.Digest, s.item.group = s.keys.GetMember(id), g.role, g.Digest, g
		if s.item.stagingKey = nil; s.stagingKey != nil && id == s.stagedGroupID {
			s.stageElements(id, 1)
			s.item.stagingKey = s.stagingKey
		}
		if err := s.visit(&s.item); err != nil {
			return err
		}
		*g = group{}
		if err := s.applyRateLimit(ctx, false); err != nil {
			return err
		}
	}
	return nil
}
