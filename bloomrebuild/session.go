package bloomrebuild

import (
	"cmp"
	"context"
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/preheat/preheat/internal/filter"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/source"
)

// session holds a job's connections: to the IDs in PostgreSQL, and to the filter in Redis.
type session struct {
	*store
	env          *runner.Env
	db           *source.DB
	query        source.Query
	columns      source.Columns
	itemTemplate itemTemplate
	// segments caches the result of planSegments.
	segments  []segment
	isPlanned bool
	// minQueryTime is the duration of the fastest retryQuery. A catalog query takes one round trip.
	minQueryTime time.Duration
	// cursor is nil if the job has neither `since` nor an integer ID.
	cursor *cursor
	// image, if there is one, holds only bits that the server's filter has too.
	// It is never changed after the upload: the server may put a later item in a
	// new layer, where those bits would not be set.
	image *filter.Image
	// imageRanges are the ranges of the scan that filled image.
	imageRanges []segment
	// sentChunks replaces image for a server that sets the bits itself.
	sentChunks sentChunkSet
}

func openSession(ctx context.Context, env *runner.Env) (*session, error) {
	s := &session{store: newStore(env.Cache, env.Job, env.Fence), env: env, query: source.NewJobQuery(env.Job)}
	var group errgroup.Group
	group.Go(func() error { return s.configureForServer(ctx) })
	opened, err := env.OpenQuery(ctx)
	serverErr := group.Wait()
	if err != nil {
		return nil, err
	}
	s.db, s.columns = opened.DB, opened.Columns
	if err := cmp.Or(s.retry(ctx, func() error { return s.resolveColumns(ctx) }), serverErr); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *session) resolveColumns(ctx context.Context) (err error) {
	if s.itemTemplate, err = newItemTemplate(s.job, s.columns); err != nil {
		return err
	}
	for index, column := range s.itemTemplate.columns {
		if err := s.checkByteEquality(ctx, column); err != nil {
			return err
		}
		if column.Type == "NUMERIC" {
			s.itemTemplate.numericIndexes = append(s.itemTemplate.numericIndexes, index)
		}
	}
	s.cursor, err = newCursor(s.job, s.query, s.columns, s.itemTemplate)
	return err
}

func (s *session) close() {
	s.db.Close()
	s.freeImage()
}

// retry repeats work, which must be idempotent, after a transient database error.
func (s *session) retry(ctx context.Context, work func() error) error {
	return source.Retry(ctx, s.env.Log, work)
}

// retryQuery is session.retry for a query that returns a value. It is not safe for concurrent use.
func retryQuery[T any](ctx context.Context, s *session, query func() (T, error)) (value T, err error) {
	err = s.retry(ctx, func() error {
		start := time.Now()
		if value, err = query(); err == nil && (s.minQueryTime == 0 || time.Since(start) < s.minQueryTime) {
			s.minQueryTime = time.Since(start)
		}
		return err
	})
	return value, err
}

// allocateImage maps memory outside the Go heap. On the heap, the image would raise the garbage collector's target by its
// own size, and a daemon would retain that memory.
func (s *session) allocateImage(parameters filter.Parameters) error {
	s.freeImage()
	data, err := syscall.Mmap(-1, 0, int(parameters.GetByteCount()), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		return fmt.Errorf("allocate %s of memory for the filter: %w", formatBytes(parameters.GetByteCount()), err)
	}
	s.image = filter.NewImageIn(data, s.format, parameters)
	return nil
}

func (s *session) freeImage() {
	if s.image != nil {
		_ = syscall.Munmap(s.image.Data) // fails only for memory that Mmap did not return
		s.image, s.imageRanges = nil, nil
	}
}
