#!/bin/sh
# Installs the last commit from a git URL, as a user would, and uses it away from the checkout.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
dir=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; wait; rm -rf "$dir"' EXIT
cd "$dir"

# Optimising would prove nothing more, and takes several times as long.
cargo install --locked --debug --root . --git "file://$checkout" --rev "$(git -C "$checkout" rev-parse HEAD)" anabranch-cli

mkfifo ready
bin/anabranch dev --listen 127.0.0.1:0 --http-listen 127.0.0.1:0 --topic orders:2 >ready &
server=$!
read -r line <ready
clients=${line#*clients=}
export ANABRANCH_BOOTSTRAP_SERVER="${clients%% *}"
echo apples | bin/anabranch produce --topic orders
[ "$(bin/anabranch consume --topic orders --group billing --from-beginning --max-messages 1)" = apples ]
echo "the installed anabranch stored a record and gave it back"
