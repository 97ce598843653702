# Gives the console its secret as a client of the OIDC provider, from the key `client-secret` of the Secret `anabranch-oidc`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: anabranch-console
    behavior: merge
    literals:
      - ANABRANCH_OIDC_CLIENT_SECRET_FILE=/secrets/oidc/client-secret
patches:
  - path: pods.yaml
