#= slices: two slices with weights
kind: EndpointSlice
metadata: {name: a, labels: {kubernetes.io/service-name: web}, annotations: {ebpf-proxy/weight: 4}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.0.0.1], targetRef: {name: one}}
  - {addresses: [10.0.0.2]}
  - {addresses: [10.0.0.3]}
---
kind: EndpointSlice
metadata: {name: b, labels: {kubernetes.io/service-name: web}, annotations: {ebpf-proxy/weight: 0}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.0.0.4], nodeName: here}
#> default/web: no such Service

#= service: weights do nothing under rr
kind: Service
metadata:
  name: web
  annotations:
    ebpf-proxy/scheduler: rr
spec: {clusterIP: 10.96.0.1, ports: [{port: 80}], selector: {app: web}}
#> default/web local-endpoints=1
#>   /TCP V4 rr
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.1:8080 10.0.0.2:8080 10.0.0.3:8080 10.0.0.4:8080
#>   InvalidAnnotation: ignoring ebpf-proxy/weight of EndpointSlice default/a "4": the scheduler rr uses no weights

#= service: weight 0 is in no set, is not preferred, and still serves
kind: Service
metadata:
  name: web
  annotations:
    ebpf-proxy/scheduler: wrr
    ebpf-proxy/prefer-local: true
spec: {clusterIP: 10.96.0.1, ports: [{port: 80}], selector: {app: web}}
#> default/web
#>   /TCP V4 wrr
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.1:8080*4 10.0.0.2:8080*4 10.0.0.3:8080*4
#>     only serving: 10.0.0.4:8080

#= pods: a Pod's weight wins, by name or by address, if the Service selects it
kind: Pod
metadata: {name: one, labels: {app: web}, annotations: {ebpf-proxy/weight: 1000}}
---
kind: Pod
metadata: {name: two, labels: {app: web}, annotations: {ebpf-proxy/weight: 0}}
status: {podIP: 10.0.0.2}
---
kind: Pod
metadata: {name: stranger, labels: {app: db}, annotations: {ebpf-proxy/weight: 7}}
status: {podIP: 10.0.0.3}
#> default/web
#>   /TCP V4 wrr
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.1:8080*1000 10.0.0.3:8080*4
#>     only serving: 10.0.0.2:8080 10.0.0.4:8080

#= pods: a bad weight leaves the slice's
kind: Pod
metadata: {name: one, labels: {app: web}, annotations: {ebpf-proxy/weight: 1001}}
#> default/web
#>   /TCP V4 wrr
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.1:8080*4 10.0.0.2:8080*4 10.0.0.3:8080*4
#>     only serving: 10.0.0.4:8080
#>   InvalidAnnotation: ignoring ebpf-proxy/weight of Pod one "1001": use a whole number from 0 to 1000

#= slices: with no weights of their own
kind: EndpointSlice
metadata: {name: a, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.0.0.1], targetRef: {name: one}}
  - {addresses: [10.0.0.2]}
#> default/web
#>   /TCP V4 wrr
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.1:8080 10.0.0.2:8080
#>   InvalidAnnotation: ignoring ebpf-proxy/weight of Pod one "1001": use a whole number from 0 to 1000

#= service: a Pod's weight is reported where the scheduler ignores it
kind: Service
metadata: {name: web}
spec: {clusterIP: 10.96.0.1, ports: [{port: 80}], selector: {app: web}}
#> default/web
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.1:8080 10.0.0.2:8080
#>   InvalidAnnotation: ignoring ebpf-proxy/weight of its Pods: the scheduler random uses no weights

#= pods: but not that of another namespace's Pod
kind: Pod
metadata: {name: one, namespace: other, annotations: {ebpf-proxy/weight: 2}}
#> default/web
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.1:8080 10.0.0.2:8080

#= pods: it is found by its address too
kind: Pod
metadata: {name: two, labels: {app: web}, annotations: {ebpf-proxy/weight: 0}}
status: {podIP: 10.0.0.2}
#> default/web
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.1:8080 10.0.0.2:8080
#>   InvalidAnnotation: ignoring ebpf-proxy/weight of its Pods: the scheduler random uses no weights

#= service: one that selects no Pods reads none of their weights
kind: Service
metadata: {name: web, annotations: {ebpf-proxy/scheduler: wrr}}
spec: {clusterIP: 10.96.0.1, ports: [{port: 80}]}
#> default/web
#>   /TCP V4 wrr
#>     ClusterIp 10.96.0.1:80
#>     cluster: 10.0.0.1:8080 10.0.0.2:8080
#>   InvalidAnnotation: ignoring ebpf-proxy/weight of its Pods: that needs a selector, and ebpf-proxy/scheduler on the Service
