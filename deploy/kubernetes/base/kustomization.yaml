# Three metadata nodes, three brokers, two coordinators, two schema registries and the console.
# docs/start/kubernetes.md describes the overlays. The Helm chart in the folder above reads these files too.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: anabranch
resources:
  - namespace.yaml
  - metadata.yaml
  - broker.yaml
  - coordinator.yaml
  - console.yaml
  - registry.yaml
  - rollout.yaml
  - zones.yaml
  - network-policy.yaml
configMapGenerator:
  # Every server gets all of these, and reads those that are flags of its own.
  - name: anabranch
    literals:
      - ANABRANCH_PEERS=0=anabranch-metadata-0.anabranch-metadata:9100,1=anabranch-metadata-1.anabranch-metadata:9100,2=anabranch-metadata-2.anabranch-metadata:9100
      - ANABRANCH_METADATA=anabranch-metadata-0.anabranch-metadata:9100,anabranch-metadata-1.anabranch-metadata:9100,anabranch-metadata-2.anabranch-metadata:9100
      - ANABRANCH_MIN_BROKERS=3
      # For the CLI, under `kubectl exec`. This name resolves even when no broker is ready.
      - ANABRANCH_BOOTSTRAP_SERVER=anabranch-broker:9092
  - name: anabranch-console
    literals:
      - ANABRANCH_BOOTSTRAP_SERVER=anabranch:9092
  - name: anabranch-registry
    literals:
      - ANABRANCH_BOOTSTRAP_SERVER=anabranch:9092
      # The names that it is reached by besides its Service's, with commas between.
      - OTHER_HOSTS=localhost
