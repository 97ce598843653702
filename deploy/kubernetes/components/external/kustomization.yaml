# A load balancer and an advertised address for each broker. Set EXTERNAL_DOMAIN in the ConfigMap `anabranch`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - services.yaml
patches:
  - target: { kind: StatefulSet, name: anabranch-broker }
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --listen=external=0.0.0.0:9094
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --advertise=external=$(POD_NAME).$(EXTERNAL_DOMAIN):9094
      - op: add
        path: /spec/template/spec/containers/0/ports/-
        value: { name: external, containerPort: 9094 }
  - target: { kind: NetworkPolicy, name: anabranch }
    patch: |-
      - { op: add, path: /spec/ingress/1/ports/-, value: { port: 9094 } }
