# Scales the demo's consumers on their lag. Their group has lanes=auto, so more than three have work.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - scaled-object.yaml
