apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: anabranch
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: anabranch
  podMetricsEndpoints:
    - port: http
