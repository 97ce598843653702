apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: consumer
spec:
  scaleTargetRef:
    name: consumer
  # A group has no lag until it has run once.
  minReplicaCount: 1
  maxReplicaCount: 12
  triggers:
    - type: prometheus
      metadata:
        # Your Prometheus, which must scrape the coordinators. With authentication on it must log in, or it gets no lag.
        serverAddress: http://prometheus-server.monitoring.svc
        # While a group moves, two coordinators report it.
        query: sum(max by (topic, partition) (anabranch_group_lag_records{group="demo"}))
        # One consumer for each 10 records.
        threshold: "10"
        # While no coordinator answers, the lag is unknown, not zero.
        ignoreNullValues: "false"
