# A cluster, a producer that sends a counter, and a group of slow consumers. docs/start/compose.md walks through it.
#
#   docker compose up --scale consumer=12
#   LANES=false docker compose up --scale consumer=4
#
# The console is at http://localhost:9080, and the schema registry at http://localhost:8081.

x-demo: &demo
  image: ${ANABRANCH_IMAGE:-anabranch:local}
  pull_policy: ${ANABRANCH_PULL_POLICY:-never}
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # The image's check is for servers.
  healthcheck:
    disable: true
  # This is for the order of stopping: the demo waits for the cluster by itself.
  depends_on: [metadata-1, metadata-2, metadata-3, broker-1, broker-2, broker-3, coordinator]

x-demo-environment: &demo-environment
  BROKER: &brokers broker-1:9092,broker-2:9092,broker-3:9092
  ANABRANCH_BOOTSTRAP_SERVER: *brokers
  TOPIC: ${TOPIC:-numbers}

services:
  metadata-1:
    extends: { file: deploy/compose/cluster.yml, service: metadata-1 }
  metadata-2:
    extends: { file: deploy/compose/cluster.yml, service: metadata-2 }
  metadata-3:
    extends: { file: deploy/compose/cluster.yml, service: metadata-3 }
  broker-1:
    extends: { file: deploy/compose/cluster.yml, service: broker-1 }
  broker-2:
    extends: { file: deploy/compose/cluster.yml, service: broker-2 }
  broker-3:
    extends: { file: deploy/compose/cluster.yml, service: broker-3 }
  coordinator:
    extends: { file: deploy/compose/cluster.yml, service: coordinator }
  console:
    extends: { file: deploy/compose/cluster.yml, service: console }
  registry:
    extends: { file: deploy/compose/cluster.yml, service: registry }

  producer:
    <<: *demo
    entrypoint: [anabranch-demo, producer]
    environment:
      <<: *demo-environment
      RATE: ${RATE:-1}
      KEYS: ${KEYS:-0}

  consumer:
    <<: *demo
    entrypoint: [anabranch-demo, consumer]
    environment:
      <<: *demo-environment
      MESSAGE_PROCESSING_TIME: ${MESSAGE_PROCESSING_TIME:-2000}
      LANES: ${LANES:-true}

networks:
  default:
    name: ${ANABRANCH_NETWORK:-anabranch}

volumes:
  metadata-1:
  metadata-2:
  metadata-3:
  broker-1:
  broker-2:
  broker-3:
