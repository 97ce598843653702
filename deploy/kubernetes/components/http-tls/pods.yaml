apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: anabranch-metadata
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scheme: https
    spec:
      containers:
        - name: metadata
          volumeMounts:
            - { name: http-tls, mountPath: /secrets/http, readOnly: true }
      volumes:
        - { name: http-tls, secret: { secretName: anabranch-http-tls } }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: anabranch-broker
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scheme: https
    spec:
      containers:
        - name: broker
          volumeMounts:
            - { name: http-tls, mountPath: /secrets/http, readOnly: true }
      volumes:
        - { name: http-tls, secret: { secretName: anabranch-http-tls } }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: anabranch-coordinator
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scheme: https
    spec:
      containers:
        - name: coordinator
          volumeMounts:
            - { name: http-tls, mountPath: /secrets/http, readOnly: true }
      volumes:
        - { name: http-tls, secret: { secretName: anabranch-http-tls } }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: anabranch-console
spec:
  template:
    spec:
      containers:
        - name: console
          volumeMounts:
            - { name: http-tls, mountPath: /secrets/http, readOnly: true }
      volumes:
        - { name: http-tls, secret: { secretName: anabranch-http-tls } }
