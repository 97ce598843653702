# Clients outside the cluster reach broker N at anabranch-broker-N.EXTERNAL_DOMAIN:9094.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: anabranch
resources:
  - ../../base
components:
  - ../../components/external
configMapGenerator:
  - name: anabranch
    behavior: merge
    literals:
      - EXTERNAL_DOMAIN=anabranch.example
