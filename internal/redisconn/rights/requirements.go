// Package rights predicts whether the Redis servers allow what a file's jobs will do.
package rights

import (
	"maps"
	"slices"
	"strings"

	"github.com/preheat/preheat/jobs"
)

// Command names are those of ACL rules. A test runs each kind of job with exactly these rights.
const (
	// stateCommands keep leases, records, history and controls.
	stateCommands = "info time type exists eval evalsha get set del pexpire hget hmget hgetall hscan hset hdel lindex lrange lpush ltrim"
	// cacheCommands keep terms and proofs, and measure latency.
	cacheCommands = "info time ping eval evalsha get set del hget hmget hscan hset hdel"
	// loadCommands write strings, settle them, and keep the job's key list.
	loadCommands = "scan type exists unlink rename persist pexpire pexpireat pexpiretime strlen hgetall " +
		"llen lindex lrange lpush rpush rpushx ltrim"
	// transactionCommands are used where one command may have any two keys.
	transactionCommands = "multi exec watch unwatch mget mset"
	followCommands      = "sadd smembers sismember smismember publish"
	seedCommands        = "zadd zscore zrem zrangebyscore"
	deadlineCommands    = "exists zadd zrem zrangebyscore"
	hotSetCommands      = "object|idletime object|freq"
	filterCommands      = "type exists unlink rename persist pexpire pexpiretime hgetall xrange"
	requestCommands     = "pexpiretime pexpireat type strlen getrange setrange"
	spreadCommands      = "dbsize scan type exists pexpiretime pexpireat hgetall llen lrange"
	counterCommands     = "mget pexpiretime pexpireat incrby"
	clusterCommands     = "cluster|slots cluster|shards command asking"
)

var (
	commandsByType = map[jobs.Type]string{jobs.Hash: "hlen", jobs.Set: "sadd srem scard sscan", jobs.ZSet: "zadd zrem zcard zscan"}

	commandsByFormat = map[jobs.Format]string{
		jobs.Bitmap:     "strlen getrange setrange getbit setbit bitfield",
		jobs.RedisBloom: "bf.reserve bf.insert bf.mexists bf.card",
	}
)

// ListStateCommands returns the commands that any job needs on the server that holds the state.
func ListStateCommands(mode jobs.Mode) []string { return joinCommands(mode, stateCommands) }

// ListCacheCommands returns the commands that the jobs need on the cache.
func ListCacheCommands(mode jobs.Mode, jobList []*jobs.Job) []string {
	groups := map[string]bool{cacheCommands: true}
	for _, job := range jobList {
		switch shape := job.Shape(); {
		case shape != nil:
			groups[loadCommands], groups[commandsByType[shape.Type]] = true, true
			if mode != jobs.Cluster && mode != jobs.Proxy {
				groups[transactionCommands] = true
			}
			if job.Follow != nil {
				groups[followCommands] = true
			}
			if job.HasParamFrom(jobs.HotKeys) {
				groups[hotSetCommands] = true
			}
			if job.HasParamFrom(jobs.EffectiveTime) {
				groups[deadlineCommands] = true
			}
			if job.IsSeeded() {
				groups[seedCommands] = true
			}
		case job.Counter != nil:
			groups[counterCommands] = true
		case job.Request != nil:
			if job.HasCheckableKeys() {
				groups[requestCommands] = true
			}
		case job.Bloom != nil:
			groups[filterCommands], groups[commandsByFormat[job.Bloom.Format]] = true, true
		default:
			groups[spreadCommands] = true
		}
	}
	return joinCommands(mode, slices.Collect(maps.Keys(groups))...)
}

func joinCommands(mode jobs.Mode, groups ...string) []string {
	if mode == jobs.Cluster {
		groups = append(groups, clusterCommands)
	}
	return slices.Compact(slices.Sorted(strings.FieldsSeq(strings.Join(groups, " "))))
}

// keyRequirement is a set of keys that a job reads and writes.
type keyRequirement struct {
	// glob is the ACL pattern that grants them, and sampleKey one of them.
	glob, sampleKey string
	// owner completes "the keys of".
	owner string
}

// placeholderValue fills templates. It is numeric since ACL patterns may accept only digits there.
const placeholderValue = "9182736450"

func listKeyRequirements(job *jobs.Job) (requirements []keyRequirement) {
	owner := "job " + job.Name
	templates := job.Templates()
	if job.Request != nil && job.Request.Key != nil {
		templates = append(templates, *job.Request.Key)
	}
	for _, template := range templates {
		requirements = append(requirements, keyRequirement{template.Glob(), strings.Join(template.Literals, placeholderValue), owner})
	}
	if job.Bloom != nil {
		requirements = append(requirements, keyRequirement{job.Bloom.Key, job.Bloom.Key, owner})
	}
	if job.Spread != nil && !strings.ContainsAny(job.Spread.Match, `[\`) {
		sampleKey := strings.NewReplacer("*", placeholderValue, "?", "9").Replace(job.Spread.Match)
		requirements = append(requirements, keyRequirement{job.Spread.Match, sampleKey, owner})
	}
	return requirements
}
