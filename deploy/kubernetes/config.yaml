# The daemon reloads by itself when this changes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: preheat
data:
  jobs.yaml: |
    postgres: {url_file: secrets/database-url}
    redis: {url_file: secrets/redis-url}

    jobs:
      - name: bestsellers
        query: SELECT id, name, price FROM products ORDER BY sales DESC, id LIMIT 50000
        schedule: "*/30 * * * *"
        peak: {start: "0 18 * * *", duration: 4h, lead: 15m}
        warmup: {key: "product:{id}", ttl: 1h}
---
# Replace these, or create the Secret some other way and remove it here.
apiVersion: v1
kind: Secret
metadata:
  name: preheat
stringData:
  database-url: postgres://preheat:change-me@postgres:5432/shop
  redis-url: redis://preheat:change-me@redis:6379
