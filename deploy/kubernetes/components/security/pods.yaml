apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: anabranch-metadata
spec:
  template:
    spec:
      containers:
        - name: metadata
          volumeMounts:
            - { name: internal-tls, mountPath: /secrets/internal, readOnly: true }
      volumes:
        - { name: internal-tls, secret: { secretName: anabranch-internal-tls } }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: anabranch-broker
spec:
  template:
    spec:
      containers:
        - name: broker
          volumeMounts:
            - { name: internal-tls, mountPath: /secrets/internal, readOnly: true }
            - { name: tls, mountPath: /secrets/tls, readOnly: true }
            - { name: admin, mountPath: /secrets/admin, readOnly: true }
      volumes:
        - { name: internal-tls, secret: { secretName: anabranch-internal-tls } }
        - { name: tls, secret: { secretName: anabranch-tls } }
        - { name: admin, secret: { secretName: anabranch-admin } }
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
          volumeMounts:
            - { name: internal-tls, mountPath: /secrets/internal, readOnly: true }
      volumes:
        - { name: internal-tls, secret: { secretName: anabranch-internal-tls } }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: anabranch-rollout
spec:
  template:
    spec:
      containers:
        - name: rollout
          volumeMounts:
            - { name: internal-tls, mountPath: /secrets/internal, readOnly: true }
      volumes:
        - { name: internal-tls, secret: { secretName: anabranch-internal-tls } }
---
# The console gets the authority's certificate, and no key or password.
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
            - { name: tls, mountPath: /secrets/tls, readOnly: true }
      volumes:
        - { name: tls, secret: { secretName: anabranch-tls, items: [{ key: ca.crt, path: ca.crt }] } }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: anabranch-registry
spec:
  template:
    spec:
      containers:
        - name: registry
          volumeMounts:
            - { name: tls, mountPath: /secrets/tls, readOnly: true }
            - { name: registry-tls, mountPath: /secrets/registry-tls, readOnly: true }
            - { name: registry, mountPath: /secrets/registry, readOnly: true }
      volumes:
        - { name: tls, secret: { secretName: anabranch-tls, items: [{ key: ca.crt, path: ca.crt }] } }
        - { name: registry-tls, secret: { secretName: anabranch-registry-tls } }
        - { name: registry, secret: { secretName: anabranch-registry-login } }
