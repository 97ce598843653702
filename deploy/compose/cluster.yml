# An Anabranch cluster that survives the loss of any one container. docs/start/compose.md lists its variables.
#
#   docker compose -f deploy/compose/cluster.yml up --wait
#
# Clients on the host start at localhost:9092, and containers on the network `anabranch` at broker-1:9092.
# The console is at http://localhost:9080, and the schema registry at http://localhost:8081 or http://registry:8081.
# Without secured.yml, they and the brokers give anybody full control, so their ports are published on 127.0.0.1 only.

x-server: &server
  image: ${ANABRANCH_IMAGE:-anabranch:local}
  pull_policy: ${ANABRANCH_PULL_POLICY:-never}
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 1m
  healthcheck:
    test: [CMD, anabranch, probe]
    interval: 3s
    timeout: 5s
    start_period: 5m
  environment: &environment
    ANABRANCH_DATA_DIR: /data
    ANABRANCH_INTERNAL_LISTEN: 0.0.0.0:9100
    ANABRANCH_PEERS: 1=metadata-1:9100,2=metadata-2:9100,3=metadata-3:9100
    ANABRANCH_METADATA: metadata-1:9100,metadata-2:9100,metadata-3:9100
    ANABRANCH_MIN_BROKERS: "3"
    ANABRANCH_LISTEN: containers=0.0.0.0:9092,host=0.0.0.0:19092
    ANABRANCH_LOG_LEVEL: ${ANABRANCH_LOG_LEVEL:-info}
    ANABRANCH_LOG_FORMAT: ${ANABRANCH_LOG_FORMAT:-text}
    # For the CLI, under `docker compose exec`.
    ANABRANCH_BOOTSTRAP_SERVER: broker-1:9092,broker-2:9092,broker-3:9092

services:
  metadata-1:
    <<: *server
    # One service builds the image for all.
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      target: ${ANABRANCH_BUILD:-source}
      args:
        BUILD_IMAGE: ${ANABRANCH_BUILD_IMAGE:-rust:1.95-bookworm}
        RUN_IMAGE: ${ANABRANCH_RUN_IMAGE:-gcr.io/distroless/cc-debian12:nonroot}
    command: metadata --id 1
    volumes: ["metadata-1:/data"]

  metadata-2:
    <<: *server
    command: metadata --id 2
    volumes: ["metadata-2:/data"]

  metadata-3:
    <<: *server
    command: metadata --id 3
    volumes: ["metadata-3:/data"]

  # The host's clients are told 127.0.0.1, since some would take `localhost` for ::1, where nothing is published.
  broker-1:
    <<: *server
    command: >-
      broker --id 1 --internal-advertise broker-1:9100
      --advertise containers=broker-1:9092,host=127.0.0.1:${ANABRANCH_PORT_1:-9092}
    ports: ["127.0.0.1:${ANABRANCH_PORT_1:-9092}:19092"]
    volumes: ["broker-1:/data"]

  broker-2:
    <<: *server
    command: >-
      broker --id 2 --internal-advertise broker-2:9100
      --advertise containers=broker-2:9092,host=127.0.0.1:${ANABRANCH_PORT_2:-9093}
    ports: ["127.0.0.1:${ANABRANCH_PORT_2:-9093}:19092"]
    volumes: ["broker-2:/data"]

  broker-3:
    <<: *server
    command: >-
      broker --id 3 --internal-advertise broker-3:9100
      --advertise containers=broker-3:9092,host=127.0.0.1:${ANABRANCH_PORT_3:-9094}
    ports: ["127.0.0.1:${ANABRANCH_PORT_3:-9094}:19092"]
    volumes: ["broker-3:/data"]

  coordinator:
    <<: *server
    command: coordinator
    deploy:
      replicas: 2

  console:
    <<: *server
    command: console
    ports: ["127.0.0.1:${ANABRANCH_CONSOLE_PORT:-9080}:9080"]

  registry:
    <<: *server
    command: registry
    environment:
      <<: *environment
      ANABRANCH_HTTP_LISTEN: 0.0.0.0:8081
      ANABRANCH_ALLOWED_HOST: registry
    ports: ["127.0.0.1:${ANABRANCH_REGISTRY_PORT:-8081}:8081"]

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
