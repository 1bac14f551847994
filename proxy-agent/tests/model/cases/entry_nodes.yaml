#= service: with no backend here, only the ClusterIP is open
kind: Service
metadata:
  name: web
  annotations:
    ebpf-proxy/entry-nodes: with-backends
spec: {type: NodePort, clusterIP: 10.96.0.1, ports: [{port: 80, nodePort: 30080}]}
#> default/web closed: it has no backend
#>   /TCP V4
#>     NodePort 0.0.0.0:30080 closed
#>     ClusterIp 10.96.0.1:80

#= a: a terminating backend does not count while others are ready
kind: EndpointSlice
metadata: {name: a, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.0.0.1], nodeName: here, conditions: {ready: false, terminating: true}}
  - {addresses: [10.0.0.2]}
#> default/web closed: it has no backend
#>   /TCP V4
#>     NodePort 0.0.0.0:30080 closed
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.2:8080
#>     only serving: 10.0.0.1:8080

#= a: it does as the last resort
kind: EndpointSlice
metadata: {name: a, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.0.0.1], nodeName: here, conditions: {ready: false, terminating: true}}
#> default/web
#>   /TCP V4
#>     NodePort 0.0.0.0:30080
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.1:8080

#= service: a selector that does not match
kind: Service
metadata:
  name: web
  annotations:
    ebpf-proxy/entry-nodes: selector
    ebpf-proxy/entry-node-selector: pool in (edge),!batch
spec: {type: NodePort, clusterIP: 10.96.0.1, ports: [{port: 80, nodePort: 30080}]}
#> default/web closed: it does not match the entry node selector
#>   /TCP V4
#>     NodePort 0.0.0.0:30080 closed
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.1:8080

#= node: it matches, and a cordon waits for the last backend
kind: Node
metadata: {name: here, labels: {pool: edge}}
spec: {unschedulable: true}
#> default/web
#>   /TCP V4
#>     NodePort 0.0.0.0:30080
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.1:8080

#= a: the last backend goes
#> default/web closed: it is cordoned and has no backend
#>   /TCP V4
#>     NodePort 0.0.0.0:30080 closed
#>     ClusterIp 10.96.0.1:80

#= node: the exclusion label closes
kind: Node
metadata: {name: here, labels: {pool: edge, node.kubernetes.io/exclude-from-external-load-balancers: ''}}
#> default/web closed: it is excluded from external load balancers
#>   /TCP V4
#>     NodePort 0.0.0.0:30080 closed
#>     ClusterIp 10.96.0.1:80

#= service: but not under all
kind: Service
metadata:
  name: web
  annotations:
    ebpf-proxy/entry-nodes: all
spec: {type: NodePort, clusterIP: 10.96.0.1, ports: [{port: 80, nodePort: 30080}]}
#> default/web
#>   /TCP V4
#>     NodePort 0.0.0.0:30080
#>     ClusterIp 10.96.0.1:80
