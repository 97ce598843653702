# With `security`, metrics that name a topic or a group need a login. This has `monitoring` use the `username` and
# `password` in the Secret `anabranch-monitoring`. docs/operate/monitoring.md says how to make that user.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: { kind: PodMonitor, name: anabranch }
    patch: |-
      - op: add
        path: /spec/podMetricsEndpoints/0/basicAuth
        value:
          username: { name: anabranch-monitoring, key: username }
          password: { name: anabranch-monitoring, key: password }
