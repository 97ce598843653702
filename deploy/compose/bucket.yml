# Adds a bucket's credentials to cluster.yml. docs/start/compose.md says how to set its URL, and how to restore from it.
#
#   docker compose -f deploy/compose/cluster.yml -f deploy/compose/bucket.yml up --wait

x-credentials: &credentials
  env_file: ${ANABRANCH_BUCKET_ENV:-../secrets/bucket.env}

services:
  broker-1: *credentials
  broker-2: *credentials
  broker-3: *credentials
  # These need them only for `docker compose run metadata-1 cluster restore`.
  metadata-1: *credentials
  metadata-2: *credentials
  metadata-3: *credentials
