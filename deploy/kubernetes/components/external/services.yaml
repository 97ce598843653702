# One for each broker, open to private networks only. A broker leads partitions even while it catches up on others,
# so it must be reachable before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: anabranch-broker-0
spec:
  type: LoadBalancer
  loadBalancerSourceRanges: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16]
  externalTrafficPolicy: Local
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: anabranch-broker-0
  ports:
    - { name: external, port: 9094 }
---
apiVersion: v1
kind: Service
metadata:
  name: anabranch-broker-1
spec:
  type: LoadBalancer
  loadBalancerSourceRanges: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16]
  externalTrafficPolicy: Local
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: anabranch-broker-1
  ports:
    - { name: external, port: 9094 }
---
apiVersion: v1
kind: Service
metadata:
  name: anabranch-broker-2
spec:
  type: LoadBalancer
  loadBalancerSourceRanges: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16]
  externalTrafficPolicy: Local
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: anabranch-broker-2
  ports:
    - { name: external, port: 9094 }
