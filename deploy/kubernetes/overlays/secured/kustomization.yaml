# A cluster with TLS, authentication and ACLs. It needs five secrets, which docs/operate/security.md says how to make.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: anabranch
resources:
  - ../../base
components:
  - ../../components/security
