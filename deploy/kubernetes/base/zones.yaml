# Lets a broker read its node's zone. A second cluster, in another namespace, must give the binding another name.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: anabranch-broker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: anabranch-zones
rules:
  - { apiGroups: [""], resources: [nodes], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: anabranch-zones
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: anabranch-zones }
subjects:
  - { kind: ServiceAccount, name: anabranch-broker }
