# A cluster, the demo's producer, and consumers to scale: kubectl -n anabranch scale deployment consumer --replicas 3
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: anabranch
resources:
  - ../../base
components:
  - ../../components/demo
  # With KEDA and Prometheus installed, this scales the consumers on their lag.
  # - ../../components/keda
