# Adds metadata nodes 4 and 5 to cluster.yml. docs/operate/quorum.md says how a running cluster takes them in.
# The brokers and coordinators are left as they are: any of the first three nodes leads them to the others.

x-peers: &peers
  environment:
    ANABRANCH_PEERS: 1=metadata-1:9100,2=metadata-2:9100,3=metadata-3:9100,4=metadata-4:9100,5=metadata-5:9100

services:
  metadata-1: *peers
  metadata-2: *peers
  metadata-3: *peers

  metadata-4:
    <<: *peers
    extends: { file: cluster.yml, service: metadata-2 }
    command: metadata --id 4
    volumes: ["metadata-4:/data"]

  metadata-5:
    <<: *peers
    extends: { file: cluster.yml, service: metadata-2 }
    command: metadata --id 5
    volumes: ["metadata-5:/data"]

volumes:
  metadata-4:
  metadata-5:
