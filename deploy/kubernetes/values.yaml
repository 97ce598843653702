# The chart reads the Kustomize files beside it, and changes them as these values say. What is empty here stays as it is
# in base/. A namespace holds one release. docs/start/helm.md has examples.

image:
  repository: anabranch
  tag: local
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Variables for every server, such as ANABRANCH_LOG_FORMAT: json
env: {}

metadata:
  # 1, 3 or 5. In a running cluster, follow docs/operate/quorum.md.
  replicas: 3
  # Neither can be changed once it is installed.
  storage: { size: 2Gi, className: "" }
  # Never put two on one node.
  onePerNode: false
  resources: {}
  nodeSelector: {}
  tolerations: []

broker:
  # Drain a broker before you lower it.
  replicas: 3
  storage: { size: 20Gi, className: "" }
  onePerNode: false
  # Take the rack from the node's zone. It needs a ClusterRole, to read the node.
  rackFromZone: true
  resources: {}
  nodeSelector: {}
  tolerations: []

coordinator:
  replicas: 2
  resources: {}
  nodeSelector: {}
  tolerations: []

console:
  enabled: true
  # The address that browsers use, such as https://events.example.com
  publicUrl: ""
  env: {}
  resources: {}
  nodeSelector: {}
  tolerations: []

# The schema registry.
registry:
  enabled: true
  replicas: 2
  # The names that it is reached by besides its Service's.
  hosts: []
  env: {}
  resources: {}
  nodeSelector: {}
  tolerations: []

rollout:
  resources: {}
  nodeSelector: {}
  tolerations: []

security:
  # TLS for clients, mutual TLS between the services, and authentication.
  enabled: false
  # These have tls.crt, tls.key and ca.crt, as deploy/make-secrets.sh and cert-manager write them.
  tlsSecret: anabranch-tls
  internalTlsSecret: anabranch-internal-tls
  registryTlsSecret: anabranch-registry-tls
  # It has admin's first password, as `password`.
  adminSecret: anabranch-admin
  # It has the `password` of the user `registry`.
  registryLoginSecret: anabranch-registry-login
  httpTls:
    # TLS for the console and the metrics.
    enabled: false
    secret: anabranch-http-tls
    # A name in that certificate, for Prometheus to expect.
    serverName: anabranch
  # Single sign-on is on once there is an issuer.
  oidc:
    issuer: ""
    audience: ""
    jwksUrl: ""
    principalClaim: ""
    groupsClaim: ""
    clockSkewSeconds: 30
    # A Secret with the provider's CA as ca.crt, unless that is a public one.
    caSecret: ""
    # With it, the console logs people in through the provider. It needs console.publicUrl.
    consoleClientId: ""
    # It has the console's secret, as `client-secret`. Empty it for a public client.
    consoleSecret: anabranch-oidc

# A load balancer for each broker. Broker N is anabranch-broker-N.DOMAIN:9094.
external:
  enabled: false
  domain: ""
  # If empty, private networks.
  sourceRanges: []
  # For each Service. {broker} stands for the pod's name.
  annotations: {}

bucket:
  # A Job sets it as remote.storage.url, after each install and upgrade.
  url: ""
  # A Secret whose keys are variables, such as AWS_ACCESS_KEY_ID.
  credentialsSecret: ""
  # For the brokers' ServiceAccount, where the cloud gives credentials through that.
  serviceAccountAnnotations: {}

# Both need the Prometheus Operator.
monitoring:
  podMonitor: false
  alerts: false
  # For both objects, so that your Prometheus selects them.
  labels: {}
  # With security, the `username` and `password` of a user who may describe the cluster.
  loginSecret: anabranch-monitoring

# For all else. Each has a kind and a metadata.name, and is merged into that object.
patches: []
