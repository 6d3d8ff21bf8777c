package state

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"
)

// Semaphore bounds the concurrent runs of all daemons together, to protect the
// database. Mutual exclusion of one job's runs comes from its lease.
type Semaphore struct {
	Store *Store
	// Owner names this daemon.
	Owner string
	Max   int
	// TTL is how long a permit lasts after its last renewal.
	TTL time.Duration
	// Class selects the permits that count against Max.
	Class PermitClass
}

// PermitClass is a class of runs. A regular run competes with all runs, and any other only with those of its class.
type PermitClass string

// The classes, as stored in a permit.
const (
	RegularPermit    PermitClass = ""
	UrgentPermit     PermitClass = "urgent"
	CorrectionPermit PermitClass = "correction"
)

// PermitStatus is the result of Acquire.
type PermitStatus struct {
	// Owner holds the job's permit. It is empty if other jobs hold all permits.
	Owner string
	// TotalCount counts the permits in use, and OwnCount those of this daemon.
	TotalCount, OwnCount int
}

// The value of a permit is its owner, followed by a tab and its class unless that is RegularPermit.
var (
	acquirePermitScript = redis.NewScript(expiringFieldsPrelude + `
local job, me, suffix = ARGV[1], ARGV[2], ARGV[5] ~= '' and '\t' .. ARGV[5] or ''
local function getOwner(text) return string.match(text or '', '^[^\t]*') end
local own, competing = 0, 0
for _, text in pairs(live) do
  if getOwner(text) == me then own = own + 1 end
  if suffix == '' or text == getOwner(text) .. suffix then competing = competing + 1 end
end
if not live[job] and competing < tonumber(ARGV[3]) then live[job], count, own = me, count + 1, own + 1 end
if getOwner(live[job]) == me then put(job, me .. suffix, ARGV[4]) end
return {getOwner(live[job]), count, own}`)
	releasePermitScript = redis.NewScript(`
local permit = redis.call('HGET', KEYS[1], ARGV[1])
if permit and string.match(permit, '^%d+ ([^\t]*)') == ARGV[2] then redis.call('HDEL', KEYS[1], ARGV[1]) end
return 1`)
)

func (s Semaphore) getKeys() []string { return []string{s.Store.client.Names.BuildGlobalKey("seats")} }

// Acquire requests a permit for job, or renews the one that this daemon holds.
func (s Semaphore) Acquire(ctx context.Context, job string) (PermitStatus, error) {
	client := s.Store.client
	reply, err := acquirePermitScript.Run(ctx, client, s.getKeys(), job, s.Owner, s.Max, s.TTL.Milliseconds(), string(s.Class)).Slice()
	if err != nil {
		return PermitStatus{}, client.WrapError(err)
	}
	return PermitStatus{Owner: reply[0].(string), TotalCount: int(reply[1].(int64)), OwnCount: int(reply[2].(int64))}, nil
}

// Release releases the job's permit if this daemon holds it.
func (s Semaphore) Release(ctx context.Context, job string) error {
	client := s.Store.client
	return client.WrapError(releasePermitScript.Run(ctx, client, s.getKeys(), job, s.Owner).Err())
}
