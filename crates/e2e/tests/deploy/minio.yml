# MinIO for deploy/compose/bucket.yml. Its data outlives `down --volumes`.
services:
  minio:
    image: ${ANABRANCH_IMAGE}
    pull_policy: never
    user: "0"
    entrypoint: [/minio, server, /objects, --quiet, --certs-dir, /objects/.certs]
    environment:
      HOME: /objects/.home
      MINIO_ROOT_USER: anabranch-test
      MINIO_ROOT_PASSWORD: not-a-secret
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
      MINIO_CI_CD: "on"
    healthcheck:
      disable: true
    volumes:
      - ../../target/tools/minio/bin/minio:/minio:ro
      - ${MINIO_DATA}:/objects
