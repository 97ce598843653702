# The web console. It is a client, so it has neither the servers' variables nor the label that opens their internal port.
# Logins are kept in its memory, so there is one pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: anabranch-console
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: anabranch-console
  template:
    metadata:
      labels:
        app.kubernetes.io/name: anabranch-console
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: console
          image: anabranch:local
          args: [console, --http-listen=0.0.0.0:9080]
          envFrom:
            - configMapRef:
                name: anabranch-console
          ports:
            - { name: http, containerPort: 9080 }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: { cpu: 50m, memory: 64Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: anabranch-console
spec:
  selector:
    app.kubernetes.io/name: anabranch-console
  ports:
    - { name: http, port: 9080, targetPort: http }
---
# No pod reaches it until a policy of your own lets one in, such as an ingress controller's. A port-forward needs none.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: anabranch-console
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: anabranch-console
  policyTypes: [Ingress]
