#!/bin/sh
# Packs a built `anabranch` with its manual into target/dist, beside a checksum. `make dist` runs it.
#
#   deploy/dist.sh BINARY TARGET
set -eu
cd "$(dirname "$0")/.."
binary=${1:?usage: deploy/dist.sh BINARY TARGET}
target=${2:?usage: deploy/dist.sh BINARY TARGET}
name=anabranch-$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)-$target

rm -rf "target/dist/$name"
mkdir -p "target/dist/$name"
"${STRIP:-strip}" -o "target/dist/$name/anabranch" "$binary"
cp -R README.md CHANGELOG.md docs proto "target/dist/$name"

cd target/dist
tar --create --gzip --owner 0 --group 0 --numeric-owner --file "$name.tar.gz" "$name"
rm -r "$name"
sha256sum "$name.tar.gz" >"$name.tar.gz.sha256"
echo "$PWD/$name.tar.gz"
