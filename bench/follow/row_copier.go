package main

import (
	"context"
	"fmt"
	"sync"

	"github.com/preheat/preheat/bench/harness"
	"github.com/preheat/preheat/internal/source/replication"
)

// rowCopier is the baseline: it writes each changed album from the log's own values, with no query, fence or recheck.
type rowCopier struct{ pairs chan [2]string }

func (rowCopier) BeginTransaction(uint32) {}
func (rowCopier) NeedsTable(uint32) bool  { return true }
func (rowCopier) HandleTruncate(uint32)   {}
func (rowCopier) EndTransaction()         {}

func (c rowCopier) HandleChange(change replication.Change) {
	getText := func(name string) string {
		value, _ := change.GetNewValue(name)
		return value.Text
	}
	c.pairs <- [2]string{"album:" + getText("id"), fmt.Sprintf(`{"id":%s,"title":%q,"version":%s}`, getText("id"), getText("title"), getText("version"))}
}

func (f *fixture) startRowCopier() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	settings := f.runner.GetConfig().Databases[""]
	stream := harness.MustGet(replication.OpenStream(ctx, harness.MustGet(settings.LoadReplicationConfig()), settings.GetPublication()))
	copier := rowCopier{make(chan [2]string, 10_000)}
	var goroutines sync.WaitGroup
	goroutines.Go(func() {
		defer close(copier.pairs)
		_ = stream.ReceiveChanges(ctx, copier) // a failure shows as a probe that times out
	})
	goroutines.Go(func() {
		for pair := range copier.pairs {
			args := []string{pair[0], pair[1]}
			for len(copier.pairs) > 0 {
				pair = <-copier.pairs
				args = append(args, pair[0], pair[1])
			}
			f.redis.MSet(ctx, args)
		}
	})
	return func() {
		cancel()
		goroutines.Wait()
	}
}
