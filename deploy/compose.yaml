# The demo's shop and jobs, with the daemon's status page at http://127.0.0.1:9188.
#   docker compose -f deploy/compose.yaml up --build
name: preheat

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: demo
    volumes:
      - ./shop.sql:/docker-entrypoint-initdb.d/shop.sql:ro
    healthcheck:
      # Over TCP, which opens only once shop.sql has run.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]
      interval: 2s
      retries: 30

  redis:
    image: redis:8
    command: [redis-server, --save, ""]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s

  preheat:
    build: ..
    environment:
      DATABASE_URL: postgres://postgres:demo@postgres/shop?sslmode=disable
      REDIS_URL: redis://redis:6379
    volumes:
      - ../jobs.yaml:/etc/preheat/jobs.yaml:ro
    ports:
      - 127.0.0.1:9188:9188
    read_only: true
    stop_grace_period: 30s
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
