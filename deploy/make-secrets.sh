#!/bin/sh
# Makes the certificates and the first passwords for a secured cluster. docs/operate/security.md says how to use them.
#
#   deploy/make-secrets.sh DIR [HOST]...
#
# The certificates bear the names of the Compose file and the Kubernetes manifests, and each HOST.
# Run again, it renews the certificates, and keeps the authorities and the passwords.
set -eu

dir=${1:?usage: deploy/make-secrets.sh DIR [HOST]...}
shift

# Prints each host as a certificate names it, after a comma.
as_names() {
    for host in "$@"; do
        case $host in
            *:*) kind=IP ;;
            *[!0-9.]*) kind=DNS ;;
            *) kind=IP ;;
        esac
        printf ,%s "$kind:$host"
    done
}

outside=IP:127.0.0.1,IP:::1$(as_names localhost "$@")
names=$outside$(as_names broker-1 broker-2 broker-3 anabranch anabranch-broker anabranch.anabranch.svc \
    '*.anabranch-broker.anabranch.svc')

# Containers run as another user, so what they mount is readable by all. DIR keeps everybody else out.
umask 022
mkdir -p "$dir"
chmod 700 "$dir"
cd "$dir"

# OpenSSL, which prints only if it fails.
quietly() {
    output=$(openssl "$@" 2>&1) || { echo "$output" >&2; exit 1; }
}

# Makes a certificate in the folder $1, for the names $2. Its authority is that of the folder $3, or else its own.
issue() {
    authority=${3:-$1}
    mkdir -p "$1"
    [ "$authority" = "$1" ] || cp "$authority/ca.crt" "$1"
    [ -f "$authority.ca.key" ] || quietly req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650 \
        -subj "/CN=$1 authority" -addext keyUsage=critical,keyCertSign -keyout "$1.ca.key" -out "$1/ca.crt"
    quietly req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj "/CN=$1" -keyout new.key -out new.csr
    printf 'subjectAltName=%s\nextendedKeyUsage=serverAuth,clientAuth\nauthorityKeyIdentifier=keyid\n' "$2" > new.ext
    quietly x509 -req -in new.csr -CA "$1/ca.crt" -CAkey "$authority.ca.key" -set_serial "0x$(openssl rand -hex 16)" \
        -days 365 -extfile new.ext -out new.crt
    chmod 644 new.key
    mv new.key "$1/tls.key"
    mv new.crt "$1/tls.crt"
    rm new.csr new.ext
}

issue anabranch-tls "$names"
issue anabranch-internal-tls DNS:anabranch
issue anabranch-http-tls "$names,DNS:console,DNS:anabranch-console,DNS:anabranch-console.anabranch.svc"
# Clients trust one authority for the brokers and the registry.
issue anabranch-registry-tls "$outside,DNS:registry,DNS:anabranch-registry,DNS:anabranch-registry.anabranch.svc" anabranch-tls
for user in admin monitoring registry-login; do
    mkdir -p anabranch-$user
    # With no line's end, which Prometheus would take for part of it.
    [ -f anabranch-$user/password ] || printf %s "$(openssl rand -hex 24)" > anabranch-$user/password
done
printf monitoring > anabranch-monitoring/username
echo "Clients trust $dir/anabranch-tls/ca.crt. The password for admin is in $dir/anabranch-admin/password."
