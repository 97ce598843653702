# TLS for clients, mutual TLS between the services, and authentication. The keys in the TLS secrets are those that
# cert-manager writes, and a renewed certificate is taken up without a restart.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: anabranch
    behavior: merge
    literals:
      - ANABRANCH_INTERNAL_TLS_CERT=/secrets/internal/tls.crt
      - ANABRANCH_INTERNAL_TLS_KEY=/secrets/internal/tls.key
      - ANABRANCH_INTERNAL_TLS_CA=/secrets/internal/ca.crt
      - ANABRANCH_TLS_CERT=/secrets/tls/tls.crt
      - ANABRANCH_TLS_KEY=/secrets/tls/tls.key
      - ANABRANCH_AUTH=true
      - ANABRANCH_ADMIN_PASSWORD_FILE=/secrets/admin/password
      # For the CLI, under `kubectl exec` in a broker's pod.
      - ANABRANCH_TLS_CA=/secrets/tls/ca.crt
      - ANABRANCH_USER=admin
      - ANABRANCH_PASSWORD_FILE=/secrets/admin/password
  - name: anabranch-console
    behavior: merge
    literals:
      - ANABRANCH_TLS_CA=/secrets/tls/ca.crt
  # Its callers send their passwords, so it has TLS. Its user must be created: see docs/use/schemas.md.
  - name: anabranch-registry
    behavior: merge
    literals:
      - ANABRANCH_HTTP_TLS_CERT=/secrets/registry-tls/tls.crt
      - ANABRANCH_HTTP_TLS_KEY=/secrets/registry-tls/tls.key
      - ANABRANCH_TLS_CA=/secrets/tls/ca.crt
      - ANABRANCH_USER=registry
      - ANABRANCH_PASSWORD_FILE=/secrets/registry/password
patches:
  - path: pods.yaml
