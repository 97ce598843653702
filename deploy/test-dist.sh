#!/bin/sh
# Checks and unpacks an archive of `make dist` away from the checkout, and runs the README's first example with it.
#
#   deploy/test-dist.sh ARCHIVE
set -eu
archive=${1:?usage: deploy/test-dist.sh ARCHIVE}
dir=$(mktemp -d)
running='' pid=''
# The last to start stops first.
trap 'for pid in $running; do kill "$pid" && wait "$pid" || :; done; rm -rf "$dir"' EXIT
cp "$archive" "$archive.sha256" "$dir"
cd "$dir"
sha256sum --check ./*.sha256
tar --extract --file ./*.tar.gz --strip-components 1

# Runs the command after the description until it succeeds, for up to a minute.
await() {
    what=$1
    shift
    for _ in $(seq 300); do
        "$@" && return
        sleep 0.2
    done
    echo "timed out waiting for $what" >&2
    exit 1
}

consume() {
    ./anabranch consume --topic orders --group billing --property print.key=true >"consumer-$1" &
    running="$! $running"
}

have_work() {
    [ "$(./anabranch groups --describe --group billing --members 2>/dev/null |
        awk '$1 == "billing" && $5 > 0' | wc -l)" = "$1" ]
}

has_read_all() { [ "$(cat consumer-* | wc -l)" = 3 ]; }

mkfifo ready
./anabranch dev --listen 127.0.0.1:0 --http-listen 127.0.0.1:0 --topic orders:2 >ready &
running=$!
read -r line <ready
clients=${line#*clients=}
export ANABRANCH_BOOTSTRAP_SERVER="${clients%% *}"

consume 1
consume 2
await "two consumers to have work" have_work 2
printf 'alice:2 apples\nbob:1 pear\nalice:3 plums\n' |
    ./anabranch produce --topic orders --property parse.key=true --property key.separator=:
await "the records" has_read_all
[ "$(cat "$(grep -l alice consumer-*)")" = "$(printf 'alice\t2 apples\nalice\t3 plums')" ]

consume 3
./anabranch configs --alter --group billing --add-config lanes=auto
await "three consumers of two partitions to have work" have_work 3
echo "the unpacked anabranch ran the README's first example"
