# The schema registry. It is a client, as the console is. Its state is in a topic, so any number of pods may run.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: anabranch-registry
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: anabranch-registry
  template:
    metadata:
      labels:
        app.kubernetes.io/name: anabranch-registry
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: anabranch-registry
      containers:
        - name: registry
          image: anabranch:local
          args: [registry, --http-listen=0.0.0.0:8081]
          envFrom:
            - configMapRef:
                name: anabranch-registry
          env:
            - { name: POD_NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
            - name: ANABRANCH_ALLOWED_HOST
              value: anabranch-registry,anabranch-registry.$(POD_NAMESPACE),anabranch-registry.$(POD_NAMESPACE).svc,anabranch-registry.$(POD_NAMESPACE).svc.cluster.local,$(OTHER_HOSTS)
          ports:
            - { name: http, containerPort: 8081 }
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
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: anabranch-registry
spec:
  selector:
    app.kubernetes.io/name: anabranch-registry
  ports:
    - { name: http, port: 8081, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: anabranch-registry
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: anabranch-registry
