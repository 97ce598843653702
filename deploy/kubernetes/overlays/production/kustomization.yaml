# For three nodes or more. The size of a volume cannot be changed here once it is applied.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: anabranch
resources:
  - ../../base
configMapGenerator:
  - name: anabranch
    behavior: merge
    literals:
      - ANABRANCH_LOG_FORMAT=json
      - ANABRANCH_MIN_FREE_BYTES=2147483648
  - name: anabranch-console
    behavior: merge
    literals:
      - ANABRANCH_LOG_FORMAT=json
  - name: anabranch-registry
    behavior: merge
    literals:
      - ANABRANCH_LOG_FORMAT=json
patches:
  - path: pods.yaml
  - target: { kind: StatefulSet, name: anabranch-metadata }
    patch: |-
      - { op: replace, path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage, value: 10Gi }
  - target: { kind: StatefulSet, name: anabranch-broker }
    patch: |-
      - { op: replace, path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage, value: 200Gi }
