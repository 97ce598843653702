# No two metadata nodes, and no two brokers, share a node. A broker's memory is mostly page cache.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: anabranch-metadata
spec:
  template:
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: anabranch
                  app.kubernetes.io/component: metadata
      containers:
        - name: metadata
          resources:
            requests: { cpu: 500m, memory: 2Gi }
            limits: { memory: 2Gi }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: anabranch-broker
spec:
  template:
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: anabranch
                  app.kubernetes.io/component: broker
      containers:
        - name: broker
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { memory: 8Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: anabranch-coordinator
spec:
  template:
    spec:
      containers:
        - name: coordinator
          resources:
            requests: { cpu: 500m, memory: 2Gi }
            limits: { memory: 2Gi }
