# Clients use their own node's backend if it has one, and otherwise any.
apiVersion: v1
kind: Service
metadata:
  name: cache
  namespace: default
  annotations:
    ebpf-proxy/prefer-local: "true"
spec:
  ipFamilies: [IPv4]
  clusterIPs: ["10.112.0.63"]
  ports:
    - { name: redis, protocol: TCP, port: 6379, targetPort: 8000 }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: cache-ipv4
  namespace: default
  labels:
    kubernetes.io/service-name: cache
addressType: IPv4
ports:
  - { name: redis, protocol: TCP, port: 8000 }
endpoints:
  - { addresses: ["10.32.1.11"], nodeName: node1 }
  - { addresses: ["10.32.2.11"], nodeName: node2 }
