#= service: a local policy needs both sets
kind: Service
metadata: {name: web}
spec: {clusterIP: 10.96.0.1, ports: [{port: 80}], internalTrafficPolicy: Local}
#> default/web
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80 local

#= a: an absent condition is true, and each set falls back on its own
kind: EndpointSlice
metadata: {name: a, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.0.0.1]}
  - {addresses: [10.0.0.2], conditions: {ready: false}}
  - {addresses: [10.0.0.3], nodeName: here, conditions: {ready: false, terminating: true}}
  - {addresses: [10.0.0.4], conditions: {ready: false, serving: false, terminating: true}}
#> default/web
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80 local
#>     cluster: 10.0.0.1:8080
#>     local: 10.0.0.3:8080

#= a: terminating endpoints are the last resort
kind: EndpointSlice
metadata: {name: a, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.0.0.1], conditions: {ready: false, terminating: true}}
  - {addresses: [10.0.0.3], nodeName: here, conditions: {ready: false, terminating: true}}
#> default/web
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80 local
#>     cluster: 10.0.0.1:8080 10.0.0.3:8080
#>     local: 10.0.0.3:8080

#= b: a duplicate counts once, and the one that is not terminating wins
kind: EndpointSlice
metadata: {name: b, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.0.0.3], nodeName: here}
#> default/web local-endpoints=1
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80 local
#>     cluster: 10.0.0.3:8080
#>     local: 10.0.0.3:8080
#>     only serving: 10.0.0.1:8080

#= service: slices join on port name, protocol and family
kind: Service
metadata: {name: web}
spec:
  clusterIPs: ['fd00::1', 10.96.0.1]
  ports: [{name: dns, port: 53, protocol: UDP}, {name: sig, port: 53, protocol: SCTP}]
---
kind: EndpointSlice
metadata: {name: c, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{name: dns, port: 5353, protocol: UDP}, {name: sig, port: 99}]
endpoints:
  - {addresses: [10.0.0.5]}
---
kind: EndpointSlice
metadata: {name: d, labels: {kubernetes.io/service-name: web}}
addressType: IPv6
ports: [{name: sig, port: 99, protocol: SCTP}, {name: dns, protocol: UDP}]
endpoints:
  - {addresses: ['fd00:1::5']}
#> default/web
#>   dns/UDP V4
#>     ClusterIp 10.96.0.1:53
#>     cluster: 10.0.0.5:5353
#>   dns/UDP V6
#>     ClusterIp [fd00::1]:53
#>   sig/SCTP V4
#>     ClusterIp 10.96.0.1:53
#>   sig/SCTP V6
#>     ClusterIp [fd00::1]:53
#>     cluster: [fd00:1::5]:99

#= service: slices outlast their Service
#> default/web: no such Service
