package bloomrebuild

import (
	"context"
	"fmt"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/filter"
	"github.com/preheat/preheat/internal/redisconn"
)

// swapLua atomically inserts the remaining journal entries into the staging filter and makes it live, so that no filter.Add
// is lost. If the entries reach the limit in ARGV[3], it inserts those and returns the last one's ID without swapping.
//
// The record's leader field replaces the term where a Cluster stores that in another slot. The record's build field makes
// the script idempotent.
const swapLua = `
local staging, live, journal, record = unpack(KEYS)
local id, after, most, counts = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4] == '1'
local leader, build, replaced = unpack(redis.call('HMGET', record, 'leader', 'build', 'replaced'))
if build == id then return {'swapped', replaced} end
if leader ~= id then return {'fenced', ''} end

local entries, tokens = redis.call('XRANGE', journal, '(' .. after, '+', 'COUNT', most), {}
for _, entry in ipairs(entries) do
  if entry[2][1] == '` + filter.JournalField + `' then tokens[#tokens + 1] = entry[2][2] end
end
if not insert(staging, tokens) then return {'gone', ''} end
if #entries == most then return {'behind', entries[most][1]} end

local function count(key)
  local items = counts and redis.pcall('BF.CARD', key)
  return string.format('%d', type(items) == 'number' and items or 0)
end
replaced = count(live)
redis.call('HSET', record, 'build', id, 'due', 1, 'replaced', replaced, 'items', count(staging), unpack(ARGV, 5))
redis.call('UNLINK', live)
redis.call('RENAME', staging, live)
redis.call('PERSIST', live)
return {'swapped', replaced}`

var swapScripts = map[filter.Format]cache.FencedScript{
	filter.RedisBloom: cache.NewFencedScript(filter.RedisBloom.GetInsertLua() + swapLua),
	filter.Bitmap:     cache.NewFencedScript(filter.Bitmap.GetInsertLua() + swapLua),
}

// maxSwapEntries is within what Lua can pass to one command.
const maxSwapEntries = 64 * filter.ScriptBatchSize

// swapFilter makes the staging key live, and marks the catch-up as due. The staging
// filter has the journal's entries up to lastTakenID.
func (r *rebuild) swapFilter(ctx context.Context, lastTakenID string) (swapResult, error) {
	keys := []string{r.staging.Key(), r.job.Key, r.live.JournalKey(), r.recordKey}
	fields := []any{
		"rows", r.result.RowCount, "capacity", r.staging.parameters.Capacity, "error_rate", r.job.ErrorRate,
		"since", r.job.Since, "mark", r.getSinceMark(), "next_mark", r.getSinceMark(), "writers", "", "digest", "", "null_digest", "",
		"awaited", "", "awaited_names", "", "job", r.env.Job.Name, "format", string(r.format), "server_id", r.serverID,
	}
	// Doubling maxEntries ensures that the loop overtakes concurrent adds.
	for after, maxEntries := lastTakenID, filter.ScriptBatchSize; ; maxEntries = min(2*maxEntries, maxSwapEntries) {
		args := append([]any{r.buildID, after, maxEntries, r.format == filter.RedisBloom}, fields...)
		reply, err := redisconn.RetryValue(ctx, r.cache, func() ([]string, error) {
			return swapScripts[r.format].Run(ctx, r.cache, r.fence, keys, args...).StringSlice()
		})
		if err != nil {
			return swapResult{}, err
		}
		switch outcome, detail := reply[0], reply[1]; outcome {
		case "behind":
			after = detail
		case "fenced":
			return swapResult{}, cache.ErrFenced
		case "gone":
			return swapResult{}, errStagingMissing
		case "swapped":
			return r.buildSwapResult(detail), nil
		default:
			return swapResult{}, fmt.Errorf("swap filter %q: unexpected script reply %q", r.job.Key, outcome)
		}
	}
}

func (r *rebuild) getSinceMark() string {
	if r.job.Since == "" {
		return ""
	}
	return r.cursor.Mark
}

// buildSwapResult infers from the replaced filter's item count whether applications call BF.ADD.
func (r *rebuild) buildSwapResult(replaced string) swapResult {
	result := swapResult{rowCount: r.result.RowCount + r.result.NullRowCount, hasCursorFoundIDs: r.hasCursorFoundIDs}
	switch {
	case replaced == "0":
		// A bitmap, which only filter.Add writes to, or no filter at all.
	case replaced != fmt.Sprint(r.initial.itemCount):
		result.lastAddTime, result.hasAddsDuringRun = time.Now(), true
	case !r.initial.isBuiltByPreheat || r.initial.IsCatchUpDue || r.initial.itemCount != r.initial.ItemCountAtSwap:
		result.lastAddTime = r.initial.readTime
	}
	return result
}
