# TLS for the console and the metrics. The certificate is in the Secret `anabranch-http-tls`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: anabranch
    behavior: merge
    literals:
      - ANABRANCH_HTTP_TLS_CERT=/secrets/http/tls.crt
      - ANABRANCH_HTTP_TLS_KEY=/secrets/http/tls.key
  - name: anabranch-console
    behavior: merge
    literals:
      - ANABRANCH_HTTP_TLS_CERT=/secrets/http/tls.crt
      - ANABRANCH_HTTP_TLS_KEY=/secrets/http/tls.key
patches:
  - path: pods.yaml
