# A dual-stack Service with a backend on each node.
# With no cluster there is no controller, so the addresses and the EndpointSlices are written out.
apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: default
spec:
  type: NodePort
  ipFamilies: [IPv4, IPv6]
  clusterIPs: ["10.112.0.80", "fd70::80"]
  ports:
    - { name: http, protocol: TCP, port: 80, targetPort: 8000, nodePort: 30080 }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-ipv4
  namespace: default
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
  - { name: http, protocol: TCP, port: 8000 }
endpoints:
  - { addresses: ["10.32.1.11"], nodeName: node1 }
  - { addresses: ["10.32.2.10"], nodeName: node2 }
  - { addresses: ["10.32.3.10"], nodeName: node3 }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-ipv6
  namespace: default
  labels:
    kubernetes.io/service-name: web
addressType: IPv6
ports:
  - { name: http, protocol: TCP, port: 8000 }
endpoints:
  - { addresses: ["fd32:0:0:1::b"], nodeName: node1 }
  - { addresses: ["fd32:0:0:2::a"], nodeName: node2 }
  - { addresses: ["fd32:0:0:3::a"], nodeName: node3 }
