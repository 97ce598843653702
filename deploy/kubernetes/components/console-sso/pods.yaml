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
            - { name: oidc, mountPath: /secrets/oidc, readOnly: true }
      volumes:
        - { name: oidc, secret: { secretName: anabranch-oidc } }
