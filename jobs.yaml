# The jobs of a small shop. `make demo` runs them; docs/jobs.md has every setting.
postgres: {url: "${DATABASE_URL}"}
redis: {url: "${REDIS_URL}"}
timezone: Europe/Berlin

jobs:
  # Each product as JSON. Expiry is spread out, and kept away from the evening peak.
  - name: bestsellers
    query: SELECT id, name, price, tags, updated_at FROM products ORDER BY sales DESC, id LIMIT 50000
    schedule: "*/30 * * * *"
    peak: {start: "0 18 * * *", duration: 4h, lead: 15m}
    verify: {before: 5m}
    warmup:
      key: "product:{id}"
      ttl: 1h
      jitter: 20%

  # Stock for one sale. The shop counts it down in Redis, so a rerun must not reset it.
  - name: black-friday
    query: SELECT sku, stock FROM deals WHERE campaign = $1
    params: {campaign: bf-2027}
    event: {start: "2027-11-26 00:00", duration: 6h, lead: 30m}
    priority: 10
    warmup: {key: "stock:{sku}", value: stock, ttl: 1h, overwrite: false}

  # A sorted set for each category, replaced atomically.
  - name: ranking
    query: SELECT category, id, sales FROM products
    schedule: "*/10 * * * *"
    refresh: {key: "ranking:{category}", type: zset, member: id, score: sales}

  # Hot keys that never expire.
  - name: rates
    query: SELECT currency, rate FROM exchange_rates
    schedule: "*/5 * * * *"
    refresh: {key: "fx:{currency}", value: rate}

  # Which IDs exist. A bitmap filter needs no Redis module.
  - name: known-products
    query: SELECT id FROM products
    schedule: "30 3 * * *"
    bloom: {key: "bf:products", format: bitmap, error_rate: 0.01}
