apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - demo.yaml
