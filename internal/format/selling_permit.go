package format

import (
	"fmt"
	"regexp"
	"strings"
	"time"
)

// SellingPermit says that a counter job has checked a master for a rollback. A restart or a promotion changes
// master_replid, so no permit covers a server that may have lost writes since.
type SellingPermit struct {
	ReplicationID string
	// The permit is valid while the master has ReplicaCount connected replicas, and otherwise before Deadline by its clock.
	ReplicaCount int
	Deadline     time.Time
}

func (p SellingPermit) String() string {
	return fmt.Sprintf("%s:%d:%d", p.ReplicationID, p.ReplicaCount, p.Deadline.Unix())
}

// BuildCounterServersKey names the string that lists, with spaces, a counter job's selling permits. literals are those of
// the job's key template.
func (n Names) BuildCounterServersKey(literals ...string) string {
	return n.BuildGlobalKey("counter-servers:1:" + strings.Join(literals, "*"))
}

// LuaHasSellingPermit defines a function of such a list. The list is empty for servers that have no master_replid.
const LuaHasSellingPermit = `
local function hasSellingPermit(permits)
  if permits == '' then return true end
  local info = redis.call('INFO', 'replication')
  local _, replicaCount = info:gsub('online,offset=%d+,lag=%d%D', '')
  local expectedCount, deadline = permits:match(info:match('master_replid:(%x+)') .. ':(%d+):(%d+)')
  return deadline and (replicaCount >= tonumber(expectedCount) or tonumber(redis.call('TIME')[1]) < tonumber(deadline))
end`

// connectedReplica matches the INFO field of a replica that has replied in the last 10 s, as LuaHasSellingPermit does.
var connectedReplica = regexp.MustCompile(`online,offset=\d+,lag=\d\b`)

// CountConnectedReplicas takes the fields of a master's INFO.
func CountConnectedReplicas(fields map[string]string) (replicaCount int) {
	for _, value := range fields {
		if connectedReplica.MatchString(value) {
			replicaCount++
		}
	}
	return replicaCount
}
