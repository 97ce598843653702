# One pod of each service, for a laptop. Nothing is replicated.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: anabranch
resources:
  - ../../base
replicas:
  - { name: anabranch-metadata, count: 1 }
  - { name: anabranch-broker, count: 1 }
  - { name: anabranch-coordinator, count: 1 }
  - { name: anabranch-registry, count: 1 }
configMapGenerator:
  - name: anabranch
    behavior: merge
    literals:
      - ANABRANCH_PEERS=0=anabranch-metadata-0.anabranch-metadata:9100
      - ANABRANCH_METADATA=anabranch-metadata-0.anabranch-metadata:9100
      - ANABRANCH_MIN_BROKERS=1
patches:
  - target: { kind: StatefulSet, name: anabranch-broker }
    patch: |-
      - { op: replace, path: /spec/template/spec/containers/0/resources/requests, value: { cpu: 100m, memory: 128Mi } }
      - { op: replace, path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage, value: 2Gi }
