# `make help` lists the targets. .ci/with installs the servers that one needs.

VERSION   ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
# The slowest packages start first.
PACKAGES  ?= ./internal/test/scenarios ./internal/follow ./...
FUZZTIME  ?= 10s

LDFLAGS = -s -w -X github.com/preheat/preheat/internal/cli.release=$(VERSION)
RELEASE = -trimpath -ldflags '$(LDFLAGS)'
# The race detector needs a C compiler.
RACE    = $(if $(filter 1,$(shell go env CGO_ENABLED)),-race)
# The binary that tests start needs five times the CPU time with the race detector, so only test-all and CI add it there.
BINARY_FLAGS ?=
SERVERS = .ci/with postgres redis --

# With -o, go test links only the binaries that changed. Two packages with tests therefore cannot have the same base name.
# The tests are CPU-bound on two cores, where a higher -p only makes timed ones fail. `make lint` runs go vet.
TEST_FLAGS = $(RACE) -ldflags=-w -o .tools/tests/ -vet=off -count=1 -parallel=4 -timeout=15m

.PHONY: build install test test-all lint demo bench drill chaos fuzz vulncheck dist clean help

build: ## Build ./preheat
	CGO_ENABLED=0 go build $(RELEASE) -o preheat .

install: ## Install preheat into Go's bin directory
	CGO_ENABLED=0 go install $(RELEASE) .

demo: ## Show preheat on throwaway servers; ARGS=-stay leaves them up
	@$(SERVERS) go run ./examples/demo $(ARGS)

test: ## Run all tests on throwaway servers
	go build $(BINARY_FLAGS) -ldflags=-w -o .tools/preheat-test .
	packages=$$(go list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}' $(PACKAGES)) && \
		PREHEAT_BINARY='$(CURDIR)/.tools/preheat-test' PREHEAT_INITDB_CACHE='$(CURDIR)/.tools/initdb' GORACE=atexit_sleep_ms=0 \
		.ci/with postgres redis 'pgbouncer?' 'kvrocks?' -- go test $(TEST_FLAGS) $(ARGS) $$packages

test-all: export PREHEAT_REQUIRE_SERVERS = 1
test-all: export BINARY_FLAGS = $(RACE)
test-all: ## Run them with nothing skipped, also on Redis 8.8, Valkey 9 and PostgreSQL 18
	.ci/with promtool chromium kvrocks django laravel rails keyv -- $(MAKE) test
	.ci/with promtool chromium redis8 postgres18 -- $(MAKE) test
	.ci/with promtool chromium valkey -- $(MAKE) test

# golangci-lint's cache holds absolute paths, so one that is shared with another checkout reports that checkout's files.
lint: export GOLANGCI_LINT_CACHE = $(CURDIR)/.tools/lint-cache
lint: ## Run go vet and golangci-lint
	go vet ./...
	.ci/with golangci-lint -- sh -c '"$$GOLANGCI_LINT" run ./...'

BENCHES ?= $(notdir $(shell go list -f '{{if eq .Name "main"}}{{.ImportPath}}{{end}}' ./bench/...))
bench: ## Time preheat beside its baselines; BENCHES=warm picks one
	@for name in $(BENCHES); do .ci/with postgres $(if $(shell command -v micromamba),redis8,redis) -- \
		go run ./bench/$$name $(ARGS) || exit; done

drill: ## Run the example shop against the three cache failures
	@$(SERVERS) go run ./examples/drill $(ARGS)

chaos: ## Check the promises under random faults
	@$(SERVERS) go run ./internal/test/chaos $(ARGS)

fuzz: ## Fuzz each parser for FUZZTIME
	@git grep -o '^func Fuzz[A-Za-z]*' -- '*_test.go' | while IFS=': ' read -r file _ name; do \
		echo "$$file: $$name"; go test "./$$(dirname $$file)" -run '^$$' -fuzz "^$$name\$$" -fuzztime $(FUZZTIME) || exit; done

vulncheck: ## Look for known vulnerabilities in the dependencies
	go run golang.org/x/vuln/cmd/govulncheck@latest ./...

dist: ## Build an archive for each of PLATFORMS in dist/
	rm -rf dist
	@set -e; for platform in $(PLATFORMS); do \
		os=$${platform%/*} arch=$${platform#*/}; name=preheat_$(VERSION)_$${os}_$$arch; echo "dist/$$name.tar.gz"; \
		mkdir -p dist/$$name; CGO_ENABLED=0 GOOS=$$os GOARCH=$$arch go build $(RELEASE) -o dist/$$name/preheat .; \
		cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE jobs.yaml docs deploy dist/$$name; rm dist/$$name/deploy/*.go; \
		tar -C dist -czf dist/$$name.tar.gz $$name; rm -r dist/$$name; \
	done
	cd dist && $(if $(shell command -v sha256sum),sha256sum,shasum -a 256) *.tar.gz > SHA256SUMS

clean: ## Remove what make built and installed in the checkout
	rm -rf preheat dist .tools

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-10s %s\n", $$1, $$2 }' Makefile
