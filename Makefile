# README.md says what each target needs.

CARGO ?= cargo
# Flags for `make run` and `make bench`, as in: make run ARGS="--topic orders:3"
ARGS ?=

BUF_VERSION := 1.76.0
GRPCURL_VERSION := 1.9.4

BUF := target/tools/buf-$(BUF_VERSION)/node_modules/.bin/buf
VENV := target/examples/venv
JAVAC := javac -Xlint:all,-path -Werror -proc:none
COPY_JARS = mvn --batch-mode --quiet --file $< -DoutputDirectory=$(CURDIR)/$@.part \
	org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies
PROTOS := $(wildcard proto/anabranch/v1/*.proto)
GO_SOURCES := $(wildcard $(addprefix docs/examples/go/,go.mod go.sum buf.gen.yaml */*.go))

# The drivers of Kafka's clients. Each is installed in a folder of target/clients.
CLIENTS := crates/e2e/clients
JAVA_CLIENTS := $(foreach client,java-3 java-4 spring,target/clients/$(client)/.done)
JAVA_PROGRAMS := target/clients/streams/.done target/clients/connect/libs target/clients/apicurio/.done
OTHER_CLIENTS := $(foreach client,python python-old js js/serializers go kcat schemas,target/clients/$(client)/.done)

# With SHORT=1 each slow suite runs a small fixed part of itself, as in CI. `make test-all` runs all of every suite.
SHORT ?=
# Most tests wait for timers and disks, so more of them run at once than there are cores.
TEST_THREADS ?= $(shell echo $$((2 * $$(getconf _NPROCESSORS_ONLN))))

# The tests of crates/e2e that `make test-compat` runs, and what they need installed. With TEST_AGAINST=kafka, those
# under compat:: run against Apache Kafka. The short part has every client write and read, and each feature once.
SHORT_COMPAT_TESTS := examples:: compat::crossing::records_cross compat::first_day::a_program_with_no_waits \
	compat::transactions::only_what_commits compat::tools::keys_lag compat::group_lanes::grows_shrinks_and_is_rewound::java3 \
	compat::mirrors::trying compat::single_sign_on:: compat::serializers::each_reads_what_the_next_writes \
	compat::zones::a_group_reads_in_its_members_own_zones::franz_go_kip848 \
	$(addsuffix ::java4,compat::admin::manages_topics_and_reads_groups compat::groups::members_share_and_take_over \
		compat::lanes::gaps_and_retention_trouble_no_client compat::group_lanes::a_lane_that_began_at_the_end_skips_nothing_later \
		compat::security::works_over_sasl_ssl compat::queues::delivery::released_records_return_until_the_limit)
COMPAT_TESTS ?= $(if $(SHORT),$(SHORT_COMPAT_TESTS),examples:: compat:: replica_tools::)
COMPAT_TOOLS := target/examples/python/.done target/examples/go/.done target/tools/bin/grpcurl \
	target/kafka/libs $(JAVA_CLIENTS) $(JAVA_PROGRAMS) $(OTHER_CLIENTS)
COMPAT_THREADS ?= 6

# For `make test-faults`: how many faults to inject into real processes (by default as many as fit in four minutes),
# the seed that chooses them (by default a new one), and how many seeds the simulator runs. `make test-differential`
# runs as many seeds, from that one.
FAULTS ?= $(if $(SHORT),8)
SEED ?= $(if $(SHORT),1)
SEEDS ?= $(if $(SHORT),20,1000)
FAULT_TESTS := $(if $(SHORT),faults::a_long_run faults::bucket::,faults::) full_disk::

# For `make test-upgrade`, which needs the repository's history.
FIRST_RELEASE := 4b626d51d8a04e86f3139c43422d5f70a86e4184

# For `make test-deploy`: a command that runs its arguments beside a Docker engine, and which tests to run.
DOCKER_WRAPPER ?=
DEPLOY_TESTS ?= $(if $(SHORT),rules:: image:: compose::the_cluster_alone kubernetes::each_overlay helm::the_)
KUBERNETES_VERSION ?= 1.34
DEPLOY_TOOLS := target/tools/kubernetes-$(KUBERNETES_VERSION)/.done target/tools/containerd/.done \
	target/tools/prometheus/.done target/tools/minio/.done target/clients/kcat/.done
PUBLISHED := $(addprefix --package anabranch-,record api transport client producer consumer)

# Selecting the workspace, not the one package, gives dependencies the features that they have in `make test`,
# so they are compiled once.
WORKSPACE := --locked --workspace
# The slow suites share one build, and their tests are chosen by name.
SLOW := $(WORKSPACE) --features anabranch-e2e/faults,anabranch-e2e/deploy

# The simulator and the benchmark are release builds. With UNOPTIMISED=1 they are the binaries of `make test`, which
# saves a build and is good only for checking that they work.
UNOPTIMISED ?= $(SHORT)
MEASURING := $(if $(UNOPTIMISED),$(SLOW) --test e2e,--locked --release)
MEASURING_DIR := target/$(if $(UNOPTIMISED),debug,release)

# For `make dist`: Rust's name for the machine that the archive is for. With UNOPTIMISED=1 it has a debug build.
HOST = $(shell rustc --print host-tuple)
DIST_TARGET ?= $(HOST)
CROSS_TARGET = $(filter-out $(HOST),$(DIST_TARGET))
AARCH64 := aarch64-unknown-linux-gnu
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER ?= aarch64-linux-gnu-gcc

.PHONY: build run tools test-build test test-wire test-all test-compat test-differential test-console test-faults
.PHONY: test-upgrade bench
.PHONY: test-deploy test-package test-install dist test-dist check-aarch64
.PHONY: lint lint-rust lint-proto lint-python lint-go lint-java lint-js lint-console lint-shell

build:
	$(CARGO) build --locked --release --bin anabranch

run: build
	@target/release/anabranch dev $(ARGS)

dist: $(if $(filter $(AARCH64),$(CROSS_TARGET)),target/tools/aarch64/.done)
	$(CARGO) build $(if $(UNOPTIMISED),$(WORKSPACE),--locked --release) --bin anabranch $(CROSS_TARGET:%=--target %)
	$(if $(CROSS_TARGET),STRIP=$(subst -unknown,,$(CROSS_TARGET))-strip) \
		deploy/dist.sh target/$(CROSS_TARGET:%=%/)$(notdir $(MEASURING_DIR))/anabranch $(DIST_TARGET)

# Installs all that the linters and the slow suites need. Each of them also installs its own part.
tools: $(COMPAT_TOOLS) $(DEPLOY_TOOLS) $(BUF) target/console/.done target/tools/shellcheck/.done \
	target/kafka/classes/Load.class

test-build:
	$(CARGO) build $(WORKSPACE) --all-targets

test: test-build
	$(CARGO) test $(WORKSPACE) -- --test-threads $(TEST_THREADS)

# The quick loop for Kafka's protocol, as in: make test-wire ARGS=fetch::
test-wire:
	$(CARGO) test --locked --package anabranch-kafka --test wire -- --test-threads $(TEST_THREADS) $(ARGS)

# One after another, even with -j, since they would compete for the cores.
test-all:
	for suite in test test-console test-compat test-upgrade test-faults test-deploy test-package test-install \
		test-dist check-aarch64; do \
		$(MAKE) $$suite || exit; done

# The second line runs the tests that race against real time, and so need the cores to themselves.
test-compat: $(COMPAT_TOOLS)
	$(CARGO) test $(SLOW) --test e2e -- --test-threads $(COMPAT_THREADS) $(COMPAT_TESTS)
	$(CARGO) test $(SLOW) --test e2e -- --test-threads 1 --ignored $(COMPAT_TESTS)
	$(MAKE) test-differential

test-differential: target/kafka/libs
	SEED=$(SEED) SEEDS=$(SEEDS) $(CARGO) test $(WORKSPACE) --test wire -- --ignored --nocapture differential::

# It takes Chromium from PATH, or from CHROMIUM.
test-console: target/console/.done target/kafka/libs target/clients/js/.done
	$(CARGO) build $(SLOW) --test e2e --bin anabranch --example handler
	BUILD="$(CURDIR)/target/debug" KAFKA_LIBS="$(CURDIR)/target/kafka/libs" \
		PROVIDER="$(CURDIR)/target/clients/js/provider.js" node --test --test-concurrency=2 \
		--test-reporter=spec $(addprefix $(<D)/,$(notdir $(wildcard crates/console/browser/*.test.js)))

# The tests mount file systems, which a namespace of their own keeps from outliving them. They run one at a time,
# since one of them takes every core.
test-faults: target/clients/go/.done target/tools/minio/.done
	FAULTS=$(FAULTS) SEED=$(SEED) unshare --mount $(CARGO) test $(SLOW) --test e2e -- \
		--test-threads 1 --nocapture --skip faults::upgrade:: $(FAULT_TESTS)
	$(CARGO) build $(MEASURING) --bin anabranch-sim
	$(MEASURING_DIR)/anabranch-sim --seeds $(SEEDS)

test-upgrade: target/first-release/anabranch target/clients/go/.done
	$(CARGO) test $(SLOW) --test e2e -- --nocapture faults::upgrade::

# The wrapper may have no network, so all is fetched and built first.
test-deploy: $(DEPLOY_TOOLS)
	$(CARGO) test $(SLOW) --test deploy --no-run
	KUBERNETES_VERSION=$(KUBERNETES_VERSION) $(DOCKER_WRAPPER) \
		$(CARGO) test --offline $(SLOW) --test deploy -- --test-threads 1 $(DEPLOY_TESTS)

# It builds the public crates as a user gets them, without api's `internal` feature.
# Cargo keeps the crates that it unpacked for a target directory, and would verify against those of an earlier run.
test-package:
	dir=$$(mktemp -d) && trap 'rm -rf "$$dir"' EXIT && CARGO_PROFILE_DEV_DEBUG=false \
		$(CARGO) package --locked --allow-dirty --target-dir "$$dir" $(PUBLISHED)

# It installs the last commit, and compiles all of it again.
test-install:
	deploy/test-install.sh

test-dist: dist
	deploy/test-dist.sh "$$(ls -t target/dist/*-$(DIST_TARGET).tar.gz | head -n 1)"

# It runs nothing, and links nothing.
check-aarch64: target/tools/aarch64/.done
	$(CARGO) check $(WORKSPACE) --target $(AARCH64)

lint: lint-rust lint-proto lint-python lint-go lint-java lint-js lint-console lint-shell

lint-rust:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets --all-features -- --deny warnings
	RUSTDOCFLAGS="--deny warnings" $(CARGO) doc --locked --workspace --all-features --no-deps

lint-proto: $(BUF)
	$(BUF) lint proto

lint-python: target/examples/python/.done target/clients/python/.done
	$(VENV)/bin/ruff check --no-cache docs/examples/python $(CLIENTS)/python
	$(VENV)/bin/ruff format --no-cache --diff docs/examples/python $(CLIENTS)/python
	$(VENV)/bin/mypy --strict --cache-dir target/clients/mypy --config-file $(CLIENTS)/python/pyproject.toml \
		--python-executable target/clients/python/bin/python $(CLIENTS)/python
	MYPYPATH=target/examples/python $(VENV)/bin/mypy --strict --cache-dir target/examples/mypy \
		docs/examples/python/*.py

lint-go: target/examples/go/.done
	! gofmt -d docs/examples/go $(CLIENTS)/go | grep ''
	go -C $(CLIENTS)/go vet ./...
	go -C target/examples/go vet ./...

lint-java: target/kafka/classes/Load.class $(JAVA_CLIENTS) $(filter %.done,$(JAVA_PROGRAMS))

lint-js: target/clients/js/.done target/clients/js/serializers/.done
	cd $(<D) && node_modules/.bin/eslint --max-warnings 0 . && node_modules/.bin/tsc
	cd $(<D) && node_modules/.bin/prettier --print-width 110 --check *.js serializers/*.js

lint-console: target/console/.done
	cd $(<D) && node_modules/.bin/eslint --max-warnings 0 . && node_modules/.bin/tsc
	cd $(<D) && node_modules/.bin/prettier --print-width 110 --check *.js *.css

lint-shell: target/tools/shellcheck/.done
	$(<D)/usr/bin/shellcheck deploy/*.sh crates/e2e/tests/deploy/*.sh

bench: target/kafka/classes/Load.class target/clients/kcat/.done target/clients/connect/libs target/tools/minio/.done
	$(CARGO) build $(MEASURING) --bin anabranch --bin anabranch-sim --bin anabranch-bench
	$(MEASURING_DIR)/anabranch-bench $(ARGS)

# It starts from a copy of the dependencies that are already built, and of none of our own crates. Building the examples
# gives the dependencies the features that they have in `make test`.
target/first-release/anabranch:
	rm -rf $(@D)
	mkdir -p $(@D)/source/target target/debug
	git archive --output $(@D)/source.tar $(FIRST_RELEASE)
	tar --extract --file $(@D)/source.tar --directory $(@D)/source
	tar --create --format=posix --directory target --exclude='*anabranch*' --exclude='*base2histogram*' \
		--exclude=debug/incremental --exclude=debug/examples debug | tar --extract --directory $(@D)/source/target
	cd $(@D)/source && $(CARGO) build $(WORKSPACE) --bin anabranch --examples --target-dir target
	mv $(@D)/source/target/debug/anabranch $@
	rm -rf $(@D)/source $(@D)/source.tar

target/kafka/libs: crates/bench/kafka/pom.xml
	rm -rf $@
	$(COPY_JARS)
	mv $@.part $@

target/kafka/classes/Load.class: $(wildcard crates/bench/kafka/*.java) target/kafka/libs
	$(JAVAC) -cp 'target/kafka/libs/*' -d $(@D) $(filter %.java,$^)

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

target/clients/python/.done: $(CLIENTS)/python/requirements.txt
target/clients/python-old/.done: $(CLIENTS)/python/requirements-old.txt
target/clients/python/.done target/clients/python-old/.done:
	python3 -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check -r $^
	touch $@

# The serializers are a package of their own, since they are large and the console's tests do without them.
target/clients/js/node_modules target/clients/js/serializers/node_modules: target/clients/%/node_modules: \
		$(CLIENTS)/%/package.json $(CLIENTS)/%/package-lock.json
	mkdir -p $(@D)
	cp $^ $(@D)
	npm ci --no-audit --no-fund --ignore-scripts --prefix $(@D)
	touch $@

# Node looks for packages beside the script, so the script is copied to them.
target/clients/js/.done: $(wildcard $(CLIENTS)/js/*.js*) target/clients/js/node_modules
target/clients/js/serializers/.done: $(wildcard $(CLIENTS)/js/serializers/*.js) target/clients/js/serializers/node_modules
target/clients/js/.done target/clients/js/serializers/.done:
	cp $(filter $(CLIENTS)/%,$^) $(@D)
	touch $@

target/console/node_modules: $(wildcard crates/console/browser/package*.json)
	mkdir -p $(@D)
	cp $^ $(@D)
	npm ci --no-audit --no-fund --ignore-scripts --prefix $(@D)
	touch $@

target/console/.done: $(wildcard crates/console/browser/*.js* crates/console/assets/console.*) target/console/node_modules
	rm -f $(@D)/*.js
	cp $(filter crates/%,$^) $(@D)
	touch $@

target/clients/go/.done: $(wildcard $(addprefix $(CLIENTS)/go/,go.mod go.sum */*.go))
	go -C $(CLIENTS)/go build -buildvcs=false -o $(CURDIR)/$(@D)/ ./franz ./sarama ./sr
	go -C $(CLIENTS)/go test -c -vet=off -o $(CURDIR)/$(@D)/ github.com/twmb/franz-go/pkg/kgo
	touch $@

$(JAVA_CLIENTS:.done=libs) $(JAVA_PROGRAMS:.done=libs): target/clients/%/libs: $(CLIENTS)/java/pom.xml
	rm -rf $@
	$(COPY_JARS) --activate-profiles $*
	mv $@.part $@

target/clients/java-4/.done: $(CLIENTS)/java/ShareDriver.java
target/clients/spring/.done: $(addprefix $(CLIENTS)/java/,ShareDriver.java SpringDriver.java SpringShareMember.java)
$(JAVA_CLIENTS): %/.done: %/libs $(CLIENTS)/java/Lines.java $(CLIENTS)/java/JavaDriver.java
	$(JAVAC) -cp '$</*' -d $(@D)/classes $(filter %.java,$^)
	touch $@

target/clients/streams/.done: $(CLIENTS)/java/WordCount.java
target/clients/apicurio/.done: $(CLIENTS)/java/ApicurioDriver.java $(CLIENTS)/java/ConfluentApi.java
$(filter %.done,$(JAVA_PROGRAMS)): %/.done: %/libs
	$(JAVAC) -cp '$</*' -d $(@D)/classes $(filter %.java,$^)
	touch $@

target/clients/schemas/.done: $(CLIENTS)/python/compile_protos.py $(wildcard $(CLIENTS)/schemas/*.proto) \
		target/clients/python/.done $(VENV)/.done
	mkdir -p $(@D)
	target/clients/python/bin/python $< $(@D) $(VENV)/bin/python -m grpc_tools.protoc
	touch $@

# kcat is the system's if it has one. Otherwise the distribution's packages are unpacked here, which needs no root.
target/clients/kcat/.done:
	rm -rf $(@D)
	mkdir -p $(@D)/usr/bin
	if command -v kcat; then ln -s "$$(command -v kcat)" $(@D)/usr/bin; else \
		cd $(@D) && apt-get download kcat librdkafka1 libyajl2 libsasl2-2 && \
		for package in *.deb; do dpkg-deb --extract $$package .; done && \
		ln -s usr/lib/*-linux-* lib; fi
	LD_LIBRARY_PATH=$(@D)/lib $(@D)/usr/bin/kcat -V
	touch $@

target/tools/kubernetes-%/.done:
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge \
		kubernetes-server=$* kubernetes-client=$* kubernetes-helm=4 etcd coredns
	touch $@

# They are unpacked, so that no service is set up.
target/tools/containerd/.done:
	rm -rf $(@D)
	mkdir -p $(@D)
	cd $(@D) && apt-get download containerd runc containernetworking-plugins && \
		for package in *.deb; do dpkg-deb --extract $$package .; done
	touch $@

# Some dependencies have parts in C. Installing their compiler needs root.
target/tools/aarch64/.done:
	rustup target add $(AARCH64)
	command -v aarch64-linux-gnu-gcc || \
		apt-get install --yes --no-install-recommends gcc-aarch64-linux-gnu libc6-dev-arm64-cross
	mkdir -p $(@D)
	touch $@

target/tools/minio/.done:
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge minio-server
	touch $@

# shellcheck and promtool come as kcat does.
target/tools/shellcheck/.done:
	rm -rf $(@D)
	mkdir -p $(@D)/usr/bin
	if command -v shellcheck; then ln -s "$$(command -v shellcheck)" $(@D)/usr/bin; else \
		cd $(@D) && apt-get download shellcheck && dpkg-deb --extract *.deb .; fi
	touch $@

target/tools/prometheus/.done:
	rm -rf $(@D)
	mkdir -p $(@D)/usr/bin
	if command -v promtool; then ln -s "$$(command -v promtool)" $(@D)/usr/bin; else \
		cd $(@D) && (apt-get download promtool || apt-get download prometheus) && dpkg-deb --extract *.deb .; fi
	$(@D)/usr/bin/promtool --version
	touch $@
