package cache

import (
	"context"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/format"
	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/lock"
)

// ErrFenced means that a write was refused because its term has ended.
var ErrFenced = lock.ErrFenced

// Fence is a leader's fencing token: Key, in the cache Redis, contains Term until a successor starts. A missing key also
// ends the term.
type Fence struct {
	Key  string
	Term string
}

// Check returns ErrFenced if the term has ended.
func (f Fence) Check(ctx context.Context, client redis.Cmdable) error {
	return lock.CheckToken(client.Get(ctx, f.Key), f.Term)
}

// CheckWithRetry is Check, repeated after a transient error.
func (f Fence) CheckWithRetry(ctx context.Context, client *redisconn.Client) error {
	return client.Retry(ctx, func() error { return f.Check(ctx, client) })
}

// FencedScript is a Lua script that runs only during a term.
type FencedScript struct{ script *redis.Script }

// NewFencedScript wraps body, which sees only its own KEYS and ARGV.
func NewFencedScript(body string) FencedScript {
	return FencedScript{redis.NewScript(`
local term = table.remove(ARGV)
if term ~= '' and redis.call('GET', table.remove(KEYS)) ~= term then
  return redis.error_reply('FENCED the term is over')
end
` + body)}
}

// Run runs the script, or fails with ErrFenced. Keys must share a Cluster slot.
//
// On a Cluster a script cannot read the term in another slot, so it is checked
// just before. A leader that stalls in between writes late, which is why a run
// that lost its lease there schedules a rerun.
func (s FencedScript) Run(ctx context.Context, c *redisconn.Client, fence Fence, keys []string, args ...any) *redis.Cmd {
	keys, args = slices.Clip(keys), slices.Clip(args)
	if c.IsCluster() && format.ComputeSlot(keys[0]) != format.ComputeSlot(fence.Key) {
		if err := fence.Check(ctx, c); err != nil {
			return redis.NewCmdResult(nil, err)
		}
		return s.script.Run(ctx, c, keys, append(args, "")...)
	}
	cmd := s.script.Run(ctx, c, append(keys, fence.Key), append(args, fence.Term)...)
	if redis.HasErrorPrefix(cmd.Err(), "FENCED") {
		cmd.SetErr(ErrFenced)
	}
	return cmd
}

// ScriptCall is one call of a script. Its keys must share a Cluster slot.
type ScriptCall struct {
	Keys []string
	Args []any
}

// RunEach is Run for many calls, in one pipeline, and returns their replies. On
// a Cluster the term is checked once, just before. A zero fence checks nothing.
func (s FencedScript) RunEach(ctx context.Context, c *redisconn.Client, fence Fence, calls []ScriptCall) ([]*redis.Cmd, error) {
	if c.IsCluster() && fence != (Fence{}) {
		if err := fence.Check(ctx, c); err != nil {
			return nil, err
		}
		fence = Fence{}
	}
	replies := make([]*redis.Cmd, len(calls))
	// The second round sends the script's text, for the calls whose server replied NOSCRIPT.
	for _, eval := range []func(context.Context, redis.Scripter, []string, ...any) *redis.Cmd{s.script.EvalSha, s.script.Eval} {
		pipe := c.Pipeline()
		for i, call := range calls {
			if replies[i] != nil && !redis.HasErrorPrefix(replies[i].Err(), "NOSCRIPT") {
				continue
			}
			if fence.Term != "" {
				call.Keys = append(slices.Clip(call.Keys), fence.Key)
			}
			replies[i] = eval(ctx, pipe, call.Keys, append(slices.Clip(call.Args), fence.Term)...)
		}
		_, _ = pipe.Exec(ctx) // each reply holds its own error
	}
	for _, reply := range replies {
		if err := reply.Err(); redis.HasErrorPrefix(err, "FENCED") {
			return replies, ErrFenced
		} else if err != nil {
			return replies, err
		}
	}
	return replies, nil
}
