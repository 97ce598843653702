# README.md says what each target needs.

CARGO ?= cargo
# Flags for `make run` and `make bench`, as in: make run ARGS="--topic orders:3"
ARGS ?=

.PHONY: build run test lint lint-rust lint-proto lint-java test-compat test-faults bench

build:
	$(CARGO) build --locked --release --bin anabranch

run: build
	@target/release/anabranch dev $(ARGS)

test:
	$(CARGO) build --locked --workspace --all-targets
	$(CARGO) test --locked --workspace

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
