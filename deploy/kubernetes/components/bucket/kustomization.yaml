# Gives the brokers a bucket's credentials, from the Secret `anabranch-bucket`. Its keys are variables, such as AWS_REGION.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: { kind: StatefulSet, name: anabranch-broker }
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: { secretRef: { name: anabranch-bucket } }
