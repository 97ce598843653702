# Replaces the outdated pods of the metadata nodes and brokers, one at a time and only while the cluster is healthy.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: anabranch-rollout
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: anabranch
      app.kubernetes.io/component: rollout
  template:
    metadata:
      labels:
        app.kubernetes.io/name: anabranch
        app.kubernetes.io/component: rollout
    spec:
      serviceAccountName: anabranch-rollout
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: rollout
          image: anabranch:local
          args: [rollout, --internal-brokers=anabranch-broker:9100]
          envFrom:
            - configMapRef:
                name: anabranch
          resources:
            requests: { cpu: 10m, memory: 32Mi }
            limits: { memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: anabranch-rollout
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: anabranch-rollout
rules:
  - { apiGroups: [apps], resources: [statefulsets], verbs: [list] }
  - { apiGroups: [""], resources: [pods], verbs: [list, delete] }
  - { apiGroups: [""], resources: [pods/eviction, events], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: anabranch-rollout
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: anabranch-rollout }
subjects:
  - { kind: ServiceAccount, name: anabranch-rollout }
