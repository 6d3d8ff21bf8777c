package rights

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/preheat/preheat/internal/redisconn"
	"github.com/preheat/preheat/jobs"
)

// Report is the result of CheckServers.
type Report struct {
	// Failures would make a run fail.
	Failures []error
	// IsOnlyBloomModuleMissing says that the failures concern only jobs with `format: redisbloom`.
	IsOnlyBloomModuleMissing bool
	// Notes name a check or a capability that is unavailable.
	Notes []string
}

// CheckServers probes every master of the cache and of the state Redis, which may be the same client.
// It writes none of the jobs' keys.
func CheckServers(ctx context.Context, config *jobs.Config, cacheClient, stateClient *redisconn.Client) (report Report) {
	cacheCheck := newServerCheck(cacheClient, ListCacheCommands(config.Redis.Mode, config.Jobs))
	cacheCheck.addCacheProbes(config.Jobs)
	checks := []*serverCheck{cacheCheck}
	if config.State == nil {
		cacheCheck.commands = joinCommands(config.Redis.Mode, append(cacheCheck.commands, stateCommands)...)
	} else {
		stateCheck := newServerCheck(stateClient, ListStateCommands(config.State.Mode))
		stateCheck.subject = "state: " + stateCheck.subject
		checks = append(checks, stateCheck)
	}
	for _, check := range checks {
		if err := check.probeServer(ctx); err != nil {
			report.Failures = append(report.Failures, err)
			continue
		}
		report.Failures = append(report.Failures, check.listFailures()...)
		for _, note := range slices.Sorted(maps.Keys(check.notes)) {
			report.Notes = append(report.Notes, check.subject+" "+note)
		}
	}
	report.Notes = slices.Concat(report.Notes, listEvictionNotes(ctx, config, cacheClient), listSplitBrainNotes(ctx, config, cacheClient))
	report.IsOnlyBloomModuleMissing = len(report.Failures) == 1 && len(cacheCheck.unknownCommands) > 0 &&
		!slices.ContainsFunc(slices.Collect(maps.Keys(cacheCheck.unknownCommands)), func(command string) bool { return !isBloomCommand(command) })
	return report
}

// serverCheck collects the findings on one deployment, each once however many shards have it.
type serverCheck struct {
	client *redisconn.Client
	// subject starts each message.
	subject     string
	commands    []string
	ownKeys     keyRequirement
	extraProbes []probe
	isCache     bool

	mu                              sync.Mutex
	deniedCommands, unknownCommands map[string]bool
	failures, notes                 map[string]bool
}

func newServerCheck(client *redisconn.Client, commands []string) *serverCheck {
	prefix := string(client.Names)
	return &serverCheck{
		client: client, subject: "redis at " + client.Addr, commands: commands,
		ownKeys:        keyRequirement{prefix + "*", client.Names.BuildGlobalKey("probe:" + rand.Text()), "preheat itself"},
		deniedCommands: map[string]bool{}, unknownCommands: map[string]bool{}, failures: map[string]bool{}, notes: map[string]bool{},
	}
}

const flaggedScript = "#!lua\nreturn 0"

func (c *serverCheck) addCacheProbes(jobList []*jobs.Job) {
	c.isCache = true
	key := c.ownKeys.sampleKey
	// Readers evict the published key, which is not one that they cache.
	c.extraProbes = []probe{{"publish", []any{"publish", c.client.Names.BuildInvalidationChannel(), key}, c.ownKeys}}
	if slices.ContainsFunc(jobList, func(job *jobs.Job) bool { return job.Shape() != nil }) {
		c.extraProbes = append(c.extraProbes, probe{"eval", []any{"eval", flaggedScript, 0}, c.ownKeys})
	}
	for _, job := range jobList {
		for _, keys := range listKeyRequirements(job) {
			c.extraProbes = append(c.extraProbes, newKeyProbes(keys)...)
		}
	}
}

// probeServer returns an error if the server cannot be probed at all.
func (c *serverCheck) probeServer(ctx context.Context) error {
	if err := c.client.CheckServer(ctx); err != nil && !c.recordRefusal("info", err.Error()) {
		return err
	}
	if !c.client.IsCluster() {
		// A sharding proxy looks like one server until a command has keys of two slots.
		err := c.client.Exists(ctx, c.client.Names.BuildKeyInSlot(0, "probe"), c.client.Names.BuildKeyInSlot(1, "probe")).Err()
		if redis.HasErrorPrefix(err, "CROSSSLOT") {
			return c.client.WrapError(err)
		}
	}
	if err := c.client.ForEachShard(ctx, c.probeShard); err != nil && !c.recordRefusal("cluster|slots", err.Error()) {
		return c.client.WrapError(err)
	}
	if info, err := c.client.ReadShardInfo(ctx, "server"); err == nil && c.isCache &&
		slices.ContainsFunc(info, func(shard map[string]string) bool { return shard["run_id"] == "" }) {
		c.notes["has no run_id in INFO, so the check for a restart or failover is off; run the jobs again after one"] = true
	}
	return nil
}

func (c *serverCheck) probeShard(ctx context.Context, shard *redis.Client) error {
	probes := slices.Concat(c.extraProbes, newKeyProbes(c.ownKeys))
	for _, command := range c.commands {
		if !slices.Contains(creatingCommands, command) && !slices.Contains(transactionSequence, command) {
			probes = append(probes, newCommandProbe(command, c.ownKeys))
		}
	}
	if err := c.sendProbes(ctx, shard, probes); err != nil {
		return err
	}
	probes = nil
	canDelete := !isRefused(shard.Del(ctx, c.ownKeys.sampleKey).Err())
	for _, command := range creatingCommands {
		if canDelete && slices.Contains(c.commands, command) {
			probes = append(probes, newCommandProbe(command, c.ownKeys), newCommandProbe("del", c.ownKeys))
		}
	}
	for _, command := range transactionSequence {
		if slices.Contains(c.commands, command) {
			probes = append(probes, newCommandProbe(command, c.ownKeys))
		}
	}
	return c.sendProbes(ctx, shard, probes)
}

func (c *serverCheck) sendProbes(ctx context.Context, shard *redis.Client, probes []probe) error {
	pipe := shard.Pipeline()
	for _, p := range probes {
		pipe.Do(ctx, p.args...)
	}
	replies, _ := pipe.Exec(ctx) // each reply holds its own error
	for i, reply := range replies {
		if err := reply.Err(); errors.As(err, new(redis.Error)) {
			c.recordError(probes[i], err.Error())
		} else if err != nil {
			return err
		}
	}
	return nil
}

var (
	deniedCommandPattern  = regexp.MustCompile(`NOPERM.* to run the '([^']+)' command`)
	unknownCommandPattern = regexp.MustCompile(`(?i)(unknown|unsupported) (sub)?command|command .*not (allowed|supported)$`)
	writeRefusalPattern   = regexp.MustCompile(`^(OOM|MISCONF|NOREPLICAS|MASTERDOWN|CLUSTERDOWN|LOADING|NOAUTH) `)
)

func isBloomCommand(command string) bool { return strings.HasPrefix(command, "bf.") }

func isRefused(err error) bool {
	return err != nil && (strings.Contains(err.Error(), "NOPERM") || unknownCommandPattern.MatchString(err.Error()))
}

// recordRefusal reports whether reply says that a command is denied or unknown, and if so records it.
func (c *serverCheck) recordRefusal(command, reply string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	// The denied command may be an earlier one, such as the SELECT of a new connection.
	if match := deniedCommandPattern.FindStringSubmatch(reply); match != nil {
		command = match[1]
	}
	switch {
	case strings.Contains(reply, "NOPERM"):
		c.deniedCommands[strings.ToLower(command)] = true
	case unknownCommandPattern.MatchString(reply):
		c.unknownCommands[command] = true
	default:
		return false
	}
	return true
}

// recordError ignores the errors that follow the server's checks, such as an invalid argument or a redirect.
func (c *serverCheck) recordError(p probe, reply string) {
	isDenied := strings.Contains(reply, "NOPERM")
	findings := c.failures
	var message string
	switch {
	case p.command == "publish":
		if !isDenied && !unknownCommandPattern.MatchString(reply) {
			return
		}
		findings, message = c.notes, fmt.Sprintf("denies PUBLISH on the channel %s, which `invalidate` and queued deletes need; "+
			"grant +publish &%[1]s", c.client.Names.BuildInvalidationChannel())
	case isDenied && !deniedCommandPattern.MatchString(reply) && strings.Contains(strings.ToLower(reply), "key"):
		message = fmt.Sprintf("denies reading or writing the keys of %s (NOPERM); grant ~%s with ACL SETUSER", p.keys.owner, p.keys.glob)
	case strings.HasPrefix(reply, "READONLY"):
		message = "is a read-only replica (READONLY); put the master's address in the URL"
	case writeRefusalPattern.MatchString(reply):
		firstSentence, _, _ := strings.Cut(reply, ". ")
		message = "refuses writes: " + strings.TrimSuffix(firstSentence, ".")
	case !slices.Contains(c.commands, p.command) || c.recordRefusal(p.command, reply):
		return
	case len(p.args) > 1 && p.args[1] == flaggedScript:
		message = fmt.Sprintf("cannot run a script that starts with #!lua (%s); warm-ups and refreshes need Redis 7 or later", reply)
	default:
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	findings[message] = true
}

func (c *serverCheck) listFailures() (failures []error) {
	messages := slices.Sorted(maps.Keys(c.failures))
	if denied := slices.Sorted(maps.Keys(c.deniedCommands)); denied != nil {
		messages = append(messages, fmt.Sprintf("denies %s (NOPERM), which the jobs need; grant +%s with ACL SETUSER",
			strings.ToUpper(strings.Join(denied, ", ")), strings.Join(denied, " +")))
	}
	if unknown := slices.Sorted(maps.Keys(c.unknownCommands)); unknown != nil {
		advice := "check the server's version and its rename-command settings"
		if slices.ContainsFunc(unknown, isBloomCommand) {
			advice = "load a bloom filter module, or set `format: bitmap`"
		}
		messages = append(messages, fmt.Sprintf("does not have %s, which the jobs need; %s", strings.ToUpper(strings.Join(unknown, ", ")), advice))
	}
	for _, message := range messages {
		failures = append(failures, errors.New(c.subject+" "+message))
	}
	return failures
}
