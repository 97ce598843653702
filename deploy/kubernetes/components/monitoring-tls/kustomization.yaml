# With `http-tls`, this has `monitoring` scrape over TLS. Pods are scraped by address, so it names whom to expect.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: { kind: PodMonitor, name: anabranch }
    patch: |-
      - { op: add, path: /spec/podMetricsEndpoints/0/scheme, value: https }
      - op: add
        path: /spec/podMetricsEndpoints/0/tlsConfig
        value:
          serverName: anabranch
          ca: { secret: { name: anabranch-http-tls, key: ca.crt } }
