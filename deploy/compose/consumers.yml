# Services in a project of their own, beside a cluster that is running. Put your image in place of the demo's.
#
#   docker compose -f deploy/compose/consumers.yml -p my-app up --scale worker=3

services:
  worker:
    image: ${ANABRANCH_IMAGE:-anabranch:local}
    pull_policy: ${ANABRANCH_PULL_POLICY:-never}
    entrypoint: [anabranch-demo, consumer]
    healthcheck:
      disable: true
    environment:
      BROKER: broker-1:9092,broker-2:9092,broker-3:9092
      GROUP: workers
      MESSAGE_PROCESSING_TIME: "0"
    networks: [anabranch]

networks:
  anabranch:
    name: ${ANABRANCH_NETWORK:-anabranch}
    external: true
