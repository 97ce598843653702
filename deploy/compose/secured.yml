# Adds TLS, authentication and ACLs to cluster.yml. docs/operate/security.md has the rest.
#
#   deploy/make-secrets.sh deploy/secrets
#   docker compose -f deploy/compose/cluster.yml -f deploy/compose/secured.yml up --wait

# Folders are mounted, and not files, so that renewed certificates show inside.
x-service: &service
  environment: &internal-tls
    ANABRANCH_INTERNAL_TLS_CERT: /secrets/internal/tls.crt
    ANABRANCH_INTERNAL_TLS_KEY: /secrets/internal/tls.key
    ANABRANCH_INTERNAL_TLS_CA: /secrets/internal/ca.crt
  volumes:
    - &internal-volume ${ANABRANCH_SECRETS:-../secrets}/anabranch-internal-tls:/secrets/internal:ro

x-broker: &broker
  environment:
    <<: *internal-tls
    ANABRANCH_TLS_CERT: /secrets/tls/tls.crt
    ANABRANCH_TLS_KEY: /secrets/tls/tls.key
    ANABRANCH_AUTH: "true"
    ANABRANCH_ADMIN_PASSWORD_FILE: /secrets/admin/password
    # For the CLI, under `docker compose exec`.
    ANABRANCH_TLS_CA: /secrets/tls/ca.crt
    ANABRANCH_USER: admin
    ANABRANCH_PASSWORD_FILE: /secrets/admin/password
  volumes:
    - *internal-volume
    - ${ANABRANCH_SECRETS:-../secrets}/anabranch-tls:/secrets/tls:ro
    - ${ANABRANCH_SECRETS:-../secrets}/anabranch-admin:/secrets/admin:ro

services:
  metadata-1: *service
  metadata-2: *service
  metadata-3: *service
  broker-1: *broker
  broker-2: *broker
  broker-3: *broker
  coordinator: *service
  # It gets the authority's certificate, which a renewal keeps, and no key or password.
  console:
    environment:
      ANABRANCH_TLS_CA: /secrets/ca.crt
    volumes:
      - ${ANABRANCH_SECRETS:-../secrets}/anabranch-tls/ca.crt:/secrets/ca.crt:ro
  # Its callers send their passwords, so it has TLS. Its user must be created: see docs/use/schemas.md.
  registry:
    environment:
      ANABRANCH_HTTP_TLS_CERT: /secrets/tls/tls.crt
      ANABRANCH_HTTP_TLS_KEY: /secrets/tls/tls.key
      ANABRANCH_TLS_CA: /secrets/tls/ca.crt
      ANABRANCH_USER: registry
      ANABRANCH_PASSWORD_FILE: /secrets/registry/password
    volumes:
      - ${ANABRANCH_SECRETS:-../secrets}/anabranch-registry-tls:/secrets/tls:ro
      - ${ANABRANCH_SECRETS:-../secrets}/anabranch-registry-login:/secrets/registry:ro
