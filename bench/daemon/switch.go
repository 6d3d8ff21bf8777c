package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/preheat/preheat/bench/harness"
	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/state"
	"github.com/preheat/preheat/internal/test/servers"
)

const (
	switchKeyCount = 50_000
	// switchInterval separates the moments, and leaves time for settling and for the next read-ahead.
	switchInterval = 3 * time.Second
)

// measureSwitch changes every key's value at each moment. The leader of the last switch is killed just before it.
func measureSwitch(b *harness.Bench, redis *harness.Redis, isFollowed bool) {
	postgres := harness.MustGet(servers.StartPostgres()) // the harness's server has no logical replication
	defer postgres.Close()
	db := harness.MustGet(sqlx.Connect("postgres", postgres.URL("postgres")))
	defer db.Close()
	harness.MustGet(db.Exec(fmt.Sprintf(`CREATE TABLE switch_prices AS SELECT id, 1000 + id %% 9000 AS price FROM generate_series(1, %d) id;
		ALTER TABLE switch_prices ADD PRIMARY KEY (id); ANALYZE switch_prices; CREATE PUBLICATION preheat FOR TABLE switch_prices`, switchKeyCount)))
	harness.MustGet(servers.BuildBinary())
	firstMoment := time.Now().Add(switchInterval + time.Second).Truncate(time.Second)
	var moments []time.Time
	var events []string
	for index := range b.RunCount + 1 {
		moments = append(moments, firstMoment.Add(time.Duration(index)*switchInterval))
		events = append(events, fmt.Sprintf("{start: %q, duration: 1h, lead: 1h}", moments[index].Format(time.RFC3339)))
	}
	query := fmt.Sprintf("SELECT id, price + floor(date_part('epoch', $1::timestamptz - '%s') / %v)::int AS price FROM switch_prices",
		firstMoment.Format(time.RFC3339), switchInterval.Seconds())
	r := openReplicaSet(b, b.WriteJobsFile(postgres.URL("postgres"), redis, fmt.Sprintf(`{name: prices, query: %q, params: {as_of: {from: effective_time}},
    event: [%s], follow: %t, warmup: {key: "price:{id}", value: price, ttl: 1h}}`, query, strings.Join(events, ", "), isFollowed)))
	defer r.close()
	r.start(2)

	waitForSwitch := func(moment time.Time) time.Duration {
		time.Sleep(time.Until(moment.Add(time.Second))) // polling would compete with the switch
		return r.waitForRecords(func(record state.Record) bool { return record.HasSwitched(moment) })[0].LastSwitch.CompletedAt.Sub(moment)
	}
	var delays []time.Duration
	for _, moment := range moments[:b.RunCount] {
		delays = append(delays, waitForSwitch(moment))
	}
	slices.Sort(delays)
	median := delays[len(delays)/2]
	printResult("last key switched after", "%s (median of %d, max %s)", human.FormatDuration(median), len(delays), human.FormatDuration(slices.Max(delays)))

	lastMoment := moments[b.RunCount]
	time.Sleep(time.Until(lastMoment.Add(-20 * time.Millisecond)))
	holder := harness.MustGet(r.reader.NewLocker().ReadHolders(context.Background(), []string{"prices"}))["prices"]
	index := slices.IndexFunc(r.replicas, func(replica *servers.Preheat) bool {
		return strings.Contains(holder, fmt.Sprintf(":%d/", replica.Pid()))
	})
	if index < 0 {
		harness.Must(fmt.Errorf("no replica holds the lease 20 ms before the moment; its holder is %q", holder))
	}
	r.replicas[index].Kill()
	printResult("with the leader killed 20 ms before", "%s", human.FormatDuration(waitForSwitch(lastMoment)))

	r.waitForRecords(func(record state.Record) bool { return !record.HasUnsettledSwitch() })
	baseline := measurePipelinedSets(redis)
	printResult("baseline: pipelined SETs from memory", "%s; a switch takes %.2f times that", human.FormatDuration(baseline), float64(median)/float64(baseline))
}

// measurePipelinedSets overwrites the job's keys over one connection, as a script at midnight would.
func measurePipelinedSets(redis *harness.Redis) time.Duration {
	ctx, start := context.Background(), time.Now()
	pipe := redis.Pipeline()
	for id := 1; id <= switchKeyCount; id++ {
		if pipe.Set(ctx, fmt.Sprint("price:", id), 1000+id%9000, time.Hour); id%1000 == 0 {
			harness.MustGet(pipe.Exec(ctx))
		}
	}
	return time.Since(start)
}
