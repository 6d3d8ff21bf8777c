version: "2"
linters:
  default: standard
  enable: [bodyclose, depguard, errorlint, misspell, nilerr, revive, unconvert, unparam, usestdlibvars, wastedassign]
  settings:
    depguard:
      rules:
        # Applications link these, so they import no SQL driver, CLI or scheduler.
        reader:
          files: ["**/reader/*.go", "**/internal/format/**", "**/internal/filter/**", "**/internal/invalidate/**", "**/internal/retry/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/preheat/preheat/internal/format
            - github.com/preheat/preheat/internal/filter
            - github.com/preheat/preheat/internal/invalidate
            - github.com/preheat/preheat/internal/retry
            - github.com/redis/go-redis/v9
            - github.com/maypok86/otter/v2
            - github.com/sony/gobreaker/v2
            - github.com/twmb/murmur3
            - github.com/zeebo/xxh3
            - github.com/cenkalti/backoff/v5
            - golang.org/x/sync
            - golang.org/x/time
        # The jobs file and the calendar use no server.
        config:
          files: ["**/jobs/*.go", "**/internal/schedule/**", "**/internal/human/**", "**/internal/sqltext/**", "!$test"]
          deny:
            - pkg: github.com/preheat/preheat/internal/redisconn
            - pkg: github.com/preheat/preheat/internal/cache
            - pkg: github.com/preheat/preheat/internal/source$
            - pkg: github.com/preheat/preheat/internal/state
            - pkg: github.com/preheat/preheat/internal/runner
            - pkg: github.com/preheat/preheat/internal/load$
            - pkg: github.com/preheat/preheat/internal/estimate
            - pkg: github.com/preheat/preheat/internal/ttl
            - pkg: github.com/preheat/preheat/internal/request
            - pkg: github.com/preheat/preheat/internal/counter
            - pkg: github.com/preheat/preheat/internal/follow
            - pkg: github.com/preheat/preheat/internal/switchover
            - pkg: github.com/preheat/preheat/internal/hotkeys
            - pkg: github.com/preheat/preheat/warmup
            - pkg: github.com/preheat/preheat/refresh
            - pkg: github.com/preheat/preheat/bloomrebuild
            - pkg: github.com/preheat/preheat/internal/cli
            - pkg: github.com/preheat/preheat/internal/daemon
            - pkg: github.com/preheat/preheat/internal/web
            - pkg: github.com/preheat/preheat/internal/metrics
            - pkg: github.com/preheat/preheat/internal/notify
            - pkg: github.com/preheat/preheat/internal/querycheck
            - pkg: github.com/preheat/preheat/internal/readiness
        # Access to the servers does not depend on runs.
        servers:
          files: ["**/lock/*.go", "**/internal/source/**", "**/internal/redisconn/**", "**/internal/cache/**", "**/internal/encode/**", "**/internal/state/**", "**/internal/ratelimit/**", "!$test"]
          deny:
            - pkg: github.com/preheat/preheat/internal/runner
            - pkg: github.com/preheat/preheat/internal/load$
            - pkg: github.com/preheat/preheat/internal/estimate
            - pkg: github.com/preheat/preheat/internal/ttl
            - pkg: github.com/preheat/preheat/internal/request
            - pkg: github.com/preheat/preheat/internal/counter
            - pkg: github.com/preheat/preheat/internal/follow
            - pkg: github.com/preheat/preheat/internal/switchover
            - pkg: github.com/preheat/preheat/internal/hotkeys
            - pkg: github.com/preheat/preheat/warmup
            - pkg: github.com/preheat/preheat/refresh
            - pkg: github.com/preheat/preheat/bloomrebuild
            - pkg: github.com/preheat/preheat/internal/cli
            - pkg: github.com/preheat/preheat/internal/daemon
            - pkg: github.com/preheat/preheat/internal/web
            - pkg: github.com/preheat/preheat/internal/metrics
            - pkg: github.com/preheat/preheat/internal/notify
            - pkg: github.com/preheat/preheat/internal/querycheck
            - pkg: github.com/preheat/preheat/internal/readiness
        # The runner knows kinds only through its interfaces.
        runner:
          files: ["**/internal/runner/**", "!$test"]
          deny:
            - pkg: github.com/preheat/preheat/internal/load$
            - pkg: github.com/preheat/preheat/internal/estimate
            - pkg: github.com/preheat/preheat/internal/ttl
            - pkg: github.com/preheat/preheat/internal/request
            - pkg: github.com/preheat/preheat/internal/counter
            - pkg: github.com/preheat/preheat/internal/follow
            - pkg: github.com/preheat/preheat/internal/switchover
            - pkg: github.com/preheat/preheat/internal/hotkeys
            - pkg: github.com/preheat/preheat/warmup
            - pkg: github.com/preheat/preheat/refresh
            - pkg: github.com/preheat/preheat/bloomrebuild
            - pkg: github.com/preheat/preheat/internal/cli
            - pkg: github.com/preheat/preheat/internal/daemon
            - pkg: github.com/preheat/preheat/internal/web
            - pkg: github.com/preheat/preheat/internal/metrics
            - pkg: github.com/preheat/preheat/internal/notify
            - pkg: github.com/preheat/preheat/internal/querycheck
            - pkg: github.com/preheat/preheat/internal/readiness
        # A kind imports no other kind, and nothing that presents or schedules it.
        kinds:
          files: ["**/warmup/*.go", "**/refresh/*.go", "**/bloomrebuild/*.go", "**/internal/load/**", "**/internal/counter/**", "**/internal/estimate/**", "**/internal/ttl/**", "**/internal/request/**", "**/internal/follow/**", "**/internal/switchover/**", "**/internal/hotkeys/**", "**/internal/scaffold/**", "!$test"]
          deny:
            - pkg: github.com/preheat/preheat/warmup
            - pkg: github.com/preheat/preheat/refresh
            - pkg: github.com/preheat/preheat/bloomrebuild
            - pkg: github.com/preheat/preheat/internal/cli
            - pkg: github.com/preheat/preheat/internal/daemon
            - pkg: github.com/preheat/preheat/internal/web
            - pkg: github.com/preheat/preheat/internal/metrics
            - pkg: github.com/preheat/preheat/internal/notify
            - pkg: github.com/preheat/preheat/internal/querycheck
            - pkg: github.com/preheat/preheat/internal/readiness
        # Only internal/cli lists the kinds.
        daemon:
          files: ["**/internal/daemon/**", "**/internal/readiness/**", "**/internal/web/**", "**/internal/metrics/**", "**/internal/notify/**", "**/internal/querycheck/**", "!$test"]
          deny:
            - pkg: github.com/preheat/preheat/warmup
            - pkg: github.com/preheat/preheat/refresh
            - pkg: github.com/preheat/preheat/bloomrebuild
            - pkg: github.com/preheat/preheat/internal/cli
            - pkg: github.com/preheat/preheat/internal/ttl
            - pkg: github.com/preheat/preheat/internal/request
            - pkg: github.com/preheat/preheat/internal/counter
            - pkg: github.com/preheat/preheat/internal/follow
            - pkg: github.com/preheat/preheat/internal/switchover
            - pkg: github.com/preheat/preheat/internal/load$
        # SQL runs only in internal/source and internal/counter, and the product imports no fixture.
        sql:
          files: ["$all", "!$test", "!**/internal/source/**", "!**/internal/counter/**", "!**/internal/test/**", "!**/bench/**", "!**/examples/**"]
          deny:
            - pkg: github.com/lib/pq$
            - pkg: github.com/jmoiron/sqlx
            - pkg: github.com/preheat/preheat/internal/test
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
