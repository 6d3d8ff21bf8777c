package runner

import "context"

// FollowKind is a Kind whose keys can be updated one by one, beside any run.
type FollowKind interface {
	Kind
	OpenKeyLoader(ctx context.Context, env *Env) (KeyLoader, error)
}

// UnlistedKeyPruner is a FollowKind whose keys the application may fill too.
type UnlistedKeyPruner interface {
	// PruneUnlistedKeys follows a reload. It deletes the stale keys of the job's templates that the reload
	// could not find, and returns those that it can neither confirm nor delete.
	PruneUnlistedKeys(ctx context.Context, env *Env, scan FillScan) (UncheckedKeys, error)
}

// FillScan holds the options of PruneUnlistedKeys.
type FillScan struct {
	// ComparesValues also compares the keys whose rows are outside the query's LIMIT.
	ComparesValues bool
	// MaxPreloadExpireAt, in Unix milliseconds, excludes the keys that a run with other params wrote, if they expire later.
	MaxPreloadExpireAt int64
}

// UncheckedKeys may be stale values of a job, or may be another application's keys.
type UncheckedKeys struct {
	KeyCount int64
	Examples []string
	// MaxExpireAt is at least their latest expiry, so a run wrote a key that expires later after the scan.
	MaxExpireAt int64
}

// FillDeleter is a KeyLoader whose keys the application may fill too.
type FillDeleter interface {
	// DeleteFills deletes those of keys that have the job's Redis type, unless a reload under env's params or another job maintains them.
	DeleteFills(ctx context.Context, env *Env, keys []string) error
}

// KeyLoader updates keys that are given as tuples of key columns, in PostgreSQL's text form. It is not safe for concurrent use.
type KeyLoader interface {
	// ListKeys returns the Redis keys of tuples. It is empty for a filter.
	ListKeys(tuples [][]string) []string
	// ApplyKeys makes the keys of tuples equal to their rows in a new snapshot. env has the current values of the params.
	// The error wraps cache.ErrValuesOutdated if the job's values switch between env.EffectiveTime and a write.
	ApplyKeys(ctx context.Context, env *Env, tuples [][]string) error
	// CountListEntries returns how many entries it has added to the job's key list, which only a run compacts.
	CountListEntries() int64
	Close()
}
