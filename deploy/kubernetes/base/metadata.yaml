apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: anabranch-metadata
spec:
  serviceName: anabranch-metadata
  replicas: 3
  # In a cold start the first pod may need the others to become ready.
  podManagementPolicy: Parallel
  # rollout.yaml replaces the pods. A RollingUpdate of Parallel pods would stop one while another is down.
  updateStrategy:
    type: OnDelete
    rollingUpdate: null
  # The cluster's DNS may give a pod's old address for 30 seconds.
  minReadySeconds: 35
  selector:
    matchLabels:
      app.kubernetes.io/name: anabranch
      app.kubernetes.io/component: metadata
  template:
    metadata:
      labels:
        app.kubernetes.io/name: anabranch
        app.kubernetes.io/component: metadata
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9080"
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: anabranch
              app.kubernetes.io/component: metadata
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: anabranch
              app.kubernetes.io/component: metadata
      containers:
        - name: metadata
          image: anabranch:local
          args:
            - metadata
            - --id=$(POD_NAME)
            - --data-dir=/data
            - --internal-listen=0.0.0.0:9100
            - --http-listen=0.0.0.0:9080
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
          envFrom:
            - configMapRef:
                name: anabranch
          ports:
            - { name: internal, containerPort: 9100 }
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
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 2Gi
---
apiVersion: v1
kind: Service
metadata:
  name: anabranch-metadata
spec:
  clusterIP: None
  # A pod becomes ready only by talking to its peers, so their names must resolve before then.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: anabranch
    app.kubernetes.io/component: metadata
  ports:
    - { name: internal, port: 9100 }
    - { name: http, port: 9080 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: anabranch-metadata
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: anabranch
      app.kubernetes.io/component: metadata
