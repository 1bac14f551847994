#= service: no Pods, so no node
kind: Service
metadata:
  name: web
  annotations:
    ebpf-proxy/entry-nodes: schedulable
spec: {clusterIP: 10.96.0.1, ports: [{port: 80}], selector: {app: web}}
---
kind: Node
metadata: {name: here, labels: {disk: ssd, cores: 8}}
spec:
  taints:
    - {key: dedicated, value: web, effect: NoSchedule}
    - {key: soft, effect: PreferNoSchedule}
#> default/web closed: none of the Service's Pods could run on it
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80

#= pods: a taint that is not tolerated
kind: Pod
metadata: {name: one, labels: {app: web}}
spec: {tolerations: [{key: dedicated, value: db}]}
#> default/web closed: none of the Service's Pods could run on it
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80

#= pods: any one Pod is enough
kind: Pod
metadata: {name: one, labels: {app: web}}
---
kind: Pod
metadata: {name: two, labels: {app: web}}
spec: {nodeSelector: {disk: ssd}, tolerations: [{key: dedicated, value: web, effect: NoSchedule}]}
#> default/web
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80

#= pods: another node selector, and a Pod that has ended
kind: Pod
metadata: {name: one, labels: {app: web}}
spec: {nodeSelector: {disk: hdd}, tolerations: [{operator: Exists}]}
---
kind: Pod
metadata: {name: two, labels: {app: web}}
spec: {tolerations: [{operator: Exists}]}
status: {phase: Succeeded}
#> default/web closed: none of the Service's Pods could run on it
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80

#= pods: one term of the affinity must match
kind: Pod
metadata: {name: one, labels: {app: web}}
spec:
  tolerations: [{operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: disk, operator: DoesNotExist}]
          - matchExpressions: [{key: cores, operator: Gt, values: ['4']}]
#> default/web
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80

#= pods: an empty term and another node's name do not
kind: Pod
metadata: {name: one, labels: {app: web}}
spec:
  tolerations: [{operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - {}
          - matchFields: [{key: metadata.name, operator: In, values: [other]}]
#> default/web closed: none of the Service's Pods could run on it
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80
