apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: anabranch-broker
spec:
  serviceName: anabranch-broker
  replicas: 3
  # In a cold start the first pod may need the others to become ready.
  podManagementPolicy: Parallel
  # rollout.yaml replaces the pods. A RollingUpdate of Parallel pods would stop one while another is down.
  updateStrategy:
    type: OnDelete
    rollingUpdate: null
  # Time for a broker to get its leaderships back, and for DNS to forget its old address, before the next one goes.
  minReadySeconds: 35
  selector:
    matchLabels:
      app.kubernetes.io/name: anabranch
      app.kubernetes.io/component: broker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: anabranch
        app.kubernetes.io/component: broker
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9080"
    spec:
      terminationGracePeriodSeconds: 60
      serviceAccountName: anabranch-broker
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
              app.kubernetes.io/component: broker
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: anabranch
              app.kubernetes.io/component: broker
      containers:
        - name: broker
          image: anabranch:local
          args:
            - broker
            - --id=$(POD_NAME)
            - --data-dir=/data
            - --listen=cluster=0.0.0.0:9092
            - --advertise=cluster=$(POD_NAME).anabranch-broker.$(POD_NAMESPACE).svc:9092
            - --internal-advertise=$(POD_NAME).anabranch-broker.$(POD_NAMESPACE).svc:9100
            - --internal-listen=0.0.0.0:9100
            - --http-listen=0.0.0.0:9080
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            # Its rack is this node's zone, unless ANABRANCH_RACK is set.
            - name: ANABRANCH_RACK_FROM_NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          envFrom:
            - configMapRef:
                name: anabranch
          ports:
            - { name: client, containerPort: 9092 }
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
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 2Gi }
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
            storage: 20Gi
---
apiVersion: v1
kind: Service
metadata:
  name: anabranch-broker
spec:
  clusterIP: None
  # A pod becomes ready only by talking to its peers, so their names must resolve before then.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: anabranch
    app.kubernetes.io/component: broker
  ports:
    - { name: client, port: 9092 }
    - { name: internal, port: 9100 }
    - { name: http, port: 9080 }
---
# Where clients make first contact.
apiVersion: v1
kind: Service
metadata:
  name: anabranch
spec:
  selector:
    app.kubernetes.io/name: anabranch
    app.kubernetes.io/component: broker
  ports:
    - { name: client, port: 9092 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: anabranch-broker
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: anabranch
      app.kubernetes.io/component: broker
