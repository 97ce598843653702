# README.md says what each target needs.

CARGO ?= cargo
# Flags for `make run` and `make bench`, as in: make run ARGS="--topic orders:3"
ARGS ?=

BUF_VERSION := 1.76.0
GRPCURL_VERSION := 1.9.4

BUF := target/tools/buf-$(BUF_VERSION)/node_modules/.bin/buf
VENV := target/examples/venv
PROTOS := $(wildcard proto/anabranch/v1/*.proto)
GO_SOURCES := $(wildcard $(addprefix docs/examples/go/,go.mod go.sum buf.gen.yaml */*.go))

# The modules of crates/e2e that `make test-compat` runs, and what they need installed.
COMPAT_TESTS := examples::
COMPAT_TOOLS := target/examples/python/.done target/examples/go/.done target/tools/bin/grpcurl

# Selecting the workspace, not the one package, gives dependencies the features that they have in `make test`,
# so they are compiled once.
E2E := --locked --workspace --test e2e

.PHONY: build run test test-compat test-faults bench
.PHONY: lint lint-rust lint-proto lint-python lint-go lint-java

build:
	$(CARGO) build --locked --release --bin anabranch

run: build
	@target/release/anabranch dev $(ARGS)

test:
	$(CARGO) build --locked --workspace --all-targets
	$(CARGO) test --locked --workspace

test-compat: $(COMPAT_TOOLS)
	$(CARGO) build $(E2E) --features anabranch-e2e/compat --bin anabranch
	$(CARGO) test $(E2E) --features anabranch-e2e/compat -- $(COMPAT_TESTS)

# The tests mount file systems, which a namespace of their own keeps from outliving them.
test-faults:
	$(CARGO) build $(E2E) --features anabranch-e2e/faults --bin anabranch
	unshare --mount $(CARGO) test $(E2E) --features anabranch-e2e/faults -- crashes:: full_disk::

lint: lint-rust lint-proto lint-python lint-go lint-java

# The last line builds the public crates as a user gets them, without api's `internal` feature.
lint-rust:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets --all-features -- --deny warnings
	RUSTDOCFLAGS="--deny warnings" $(CARGO) doc --locked --workspace --all-features --no-deps
	$(CARGO) check --locked $(addprefix --package anabranch-,api client producer consumer)

lint-proto: $(BUF)
	$(BUF) lint proto

lint-python: target/examples/python/.done
	$(VENV)/bin/ruff check --no-cache docs/examples/python
	$(VENV)/bin/ruff format --no-cache --diff docs/examples/python
	MYPYPATH=target/examples/python $(VENV)/bin/mypy --strict --cache-dir target/examples/mypy \
		docs/examples/python/*.py

lint-go: target/examples/go/.done
	! gofmt -d docs/examples/go | grep ''
	go -C target/examples/go vet ./...

lint-java: target/kafka/classes/Load.class

bench: target/kafka/classes/Load.class
	$(CARGO) build --locked --release --bin anabranch --bin anabranch-bench
	target/release/anabranch-bench $(ARGS)

target/kafka/libs: crates/bench/kafka/pom.xml
	rm -rf $@
	mvn --batch-mode --quiet --file $< -DoutputDirectory=$(CURDIR)/$@.part \
		org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies
	mv $@.part $@

target/kafka/classes/Load.class: crates/bench/kafka/Load.java target/kafka/libs
	javac -Xlint:all,-path -Werror -proc:none -cp 'target/kafka/libs/*' -d $(@D) $<

$(BUF):
	npm install --no-audit --no-fund --no-save --prefix target/tools/buf-$(BUF_VERSION) @bufbuild/buf@$(BUF_VERSION)

target/tools/grpcurl-$(GRPCURL_VERSION)/grpcurl:
	GOBIN="$(CURDIR)/$(@D)" go install github.com/fullstorydev/grpcurl/cmd/grpcurl@v$(GRPCURL_VERSION)

target/tools/bin/grpcurl: target/tools/grpcurl-$(GRPCURL_VERSION)/grpcurl
	mkdir -p $(@D)
	cp $< $@

$(VENV)/.done: $(wildcard docs/examples/python/requirements*.txt)
	python3 -m venv --clear $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r docs/examples/python/requirements-dev.txt
	touch $@

target/examples/python/.done: $(PROTOS) $(VENV)/.done
	rm -rf $(@D)
	mkdir -p $(@D)
	PATH="$(CURDIR)/$(VENV)/bin:$$PATH" python -m grpc_tools.protoc -I proto \
		$(foreach kind,python grpc_python mypy mypy_grpc,--$(kind)_out=$(@D)) $(PROTOS)
	touch $@

# Go wants the stubs inside the module, so the module is copied and they are generated there.
target/examples/go/.done: $(PROTOS) $(GO_SOURCES) $(BUF)
	rm -rf $(@D)
	mkdir -p $(dir $(@D))
	cp -R docs/examples/go $(@D)
	cd $(@D) && ../../../$(BUF) generate ../../../proto --path ../../../proto/anabranch/v1
	go -C $(@D) build -buildvcs=false -o bin/ ./producer ./consumer
	touch $@
