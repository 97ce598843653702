apiVersion: apps/v1
kind: Deployment
metadata:
  name: producer
spec:
  # Two at once would send the same numbers.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: anabranch-demo
      app.kubernetes.io/component: producer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: anabranch-demo
        app.kubernetes.io/component: producer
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
        - name: producer
          image: anabranch:local
          command: [anabranch-demo, producer]
          env:
            - { name: BROKER, value: "anabranch:9092" }
            - { name: ANABRANCH_BOOTSTRAP_SERVER, value: "anabranch:9092" }
            - { name: TOPIC, value: "numbers" }
            - { name: RATE, value: "1" }
            - { name: KEYS, value: "0" }
          resources:
            requests: { cpu: 10m, memory: 32Mi }
            limits: { memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: consumer
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: anabranch-demo
      app.kubernetes.io/component: consumer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: anabranch-demo
        app.kubernetes.io/component: consumer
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
        - name: consumer
          image: anabranch:local
          command: [anabranch-demo, consumer]
          env:
            - { name: BROKER, value: "anabranch:9092" }
            - { name: ANABRANCH_BOOTSTRAP_SERVER, value: "anabranch:9092" }
            - { name: TOPIC, value: "numbers" }
            - { name: MESSAGE_PROCESSING_TIME, value: "2000" }
            - { name: LANES, value: "true" }
          resources:
            requests: { cpu: 10m, memory: 32Mi }
            limits: { memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
