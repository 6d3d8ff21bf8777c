package main

import "fmt"

// queryCases each take another path through the engine. The pipe builds its keys from the column id.
var queryCases = []struct{ name, query, key string }{
	{"a join", "SELECT p.id, p.name, p.price, p.stock, b.name AS brand FROM %s p JOIN brands b ON b.id = p.id %% 1000", "{id}"},
	{"a top N", "SELECT * FROM %s ORDER BY price DESC, id LIMIT 500000", "{id}"},
	{"a small top N", "SELECT * FROM %s ORDER BY price DESC, id LIMIT 20000", "{id}"},
	{"a composite key", "SELECT *, id %% 5 AS shop FROM %s", "{shop}:{id}"},
	{"uuid keys", "SELECT * FROM %s_uuid", "{id}"},
}

func (b *bench) runQueryCases() {
	const rowCount = 1_000_000
	for _, queryCase := range queryCases {
		title := fmt.Sprintf("query with %s, %d rows", queryCase.name, rowCount)
		if !b.IsSelected(title) {
			continue
		}
		table := b.createProducts(rowCount)
		b.CreateTable("brands", "SELECT g AS id, 'Brand ' || g AS name FROM generate_series(0, 999) g", "id")
		b.CreateTable(table+"_uuid", "SELECT md5(sku)::uuid AS id, sku, name, price, stock, active, updated_at, description FROM "+table, "id")
		query, stop := fmt.Sprintf(queryCase.query, table), b.startUpdates(table, rowCount)
		b.Compare(title, b.localRedis, b.newPipeCandidate(b.getDatabaseURL(), b.localRedis, query),
			b.newPreheatCandidate("preheat", b.getDatabaseURL(), b.localRedis, query, `warmup: {key: "product:`+queryCase.key+`", ttl: 1h}`, "run"))
		stop()
	}
}

// runMemoryCases have no baseline: their result is the column "resident".
func (b *bench) runMemoryCases() {
	const smallValues = `warmup: {key: "product:{id}", value: v, ttl: 1h}`
	if title := "memory, 5000000 keys"; b.IsSelected(title) {
		b.CreateTable("numbers", "SELECT g AS id, g % 1000 AS v FROM generate_series(1, 5000000) g", "id")
		b.Compare(title, b.localRedis,
			b.newPreheatCandidate("in ranges", b.getDatabaseURL(), b.localRedis, "TABLE numbers", smallValues, "run"),
			withoutFlush(b.newPreheatCandidate("through the spool, a second run", b.getDatabaseURL(), b.localRedis, "TABLE numbers LIMIT 5000000", smallValues, "run")))
	}
	if title := "memory, 150 MB of lists"; b.IsSelected(title) {
		query := "SELECT id % 20000 AS id, description || name || sku AS member FROM " + b.createProducts(1_000_000)
		b.Compare(title, b.localRedis,
			b.newPreheatCandidate("preheat", b.getDatabaseURL(), b.localRedis, query, `warmup: {key: "product:{id}", ttl: 1h, type: list, member: member}`, "run"))
	}
}
