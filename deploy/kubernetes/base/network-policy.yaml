# The internal port trusts its callers, so only Anabranch's own servers may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: anabranch
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: anabranch
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 9100
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: anabranch
    - ports:
        - port: 9092
        - port: 9080
