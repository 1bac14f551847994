#= young: alone, it holds the address
kind: Service
metadata: {name: a-young, creationTimestamp: '2024-01-01T00:00:00Z'}
spec: {clusterIP: 10.96.0.1, externalIPs: [198.51.100.1], ports: [{port: 80}]}
#> default/a-young
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80
#>     ExternalIp 198.51.100.1:80

#= old: the older Service takes it
kind: Service
metadata: {name: b-old, creationTimestamp: '2020-01-01T00:00:00Z'}
spec: {clusterIP: 10.96.0.2, externalIPs: [198.51.100.1], ports: [{port: 80}]}
#> default/a-young
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80
#>   FrontendConflict: 198.51.100.1:80/TCP is held by Service default/b-old
#> default/b-old
#>   /TCP V4
#>     ClusterIp 10.96.0.2:80
#>     ExternalIp 198.51.100.1:80

#= owner: a ClusterIP beats both
kind: Service
metadata: {name: owner}
spec: {clusterIP: 198.51.100.1, ports: [{port: 80}]}
#> default/a-young
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80
#>   FrontendConflict: 198.51.100.1:80/TCP is held by Service default/owner
#> default/b-old
#>   /TCP V4
#>     ClusterIp 10.96.0.2:80
#>   FrontendConflict: 198.51.100.1:80/TCP is held by Service default/owner
#> default/owner
#>   /TCP V4
#>     ClusterIp 198.51.100.1:80

#= owner: another protocol is another frontend
kind: Service
metadata: {name: owner}
spec: {clusterIP: 198.51.100.1, ports: [{port: 80, protocol: UDP}]}
#> default/a-young
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80
#>   FrontendConflict: 198.51.100.1:80/TCP is held by Service default/b-old
#> default/b-old
#>   /TCP V4
#>     ClusterIp 10.96.0.2:80
#>     ExternalIp 198.51.100.1:80
#> default/owner
#>   /UDP V4
#>     ClusterIp 198.51.100.1:80

#= old: the loser takes over
#> default/a-young
#>   /TCP V4
#>     ClusterIp 10.96.0.1:80
#>     ExternalIp 198.51.100.1:80
#> default/b-old: no such Service
