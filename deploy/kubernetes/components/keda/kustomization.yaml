# Scales the demo's consumers on their lag. They read the lanes, so that more than three have work.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - scaled-object.yaml
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: consumer
      spec:
        template:
          spec:
            containers:
              - name: consumer
                env:
                  - { name: LANES, value: "true" }
