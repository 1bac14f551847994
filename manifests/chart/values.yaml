# Required: the API server's real address, such as https://192.0.2.1:6443.
apiServer: ""
# The pods' address range, or one for each family with a comma between them.
clusterCIDR: ""
# More flags, such as --xdp=native or --metrics-bind-address=0.0.0.0:10249.
extraArgs: []
# Allow watching Pods, for weights on Pods and for `ebpf-proxy/entry-nodes: schedulable`.
podAccess: false

image:
  repository: localhost/ebpf-proxy
  # By default, the chart's appVersion.
  tag: ""
imagePullSecrets: []

# The port of the probes. It must match a --healthz-bind-address in extraArgs.
healthPort: 10256
maxUnavailable: 10%
nodeSelector: {}
podAnnotations: {}
# The kernel charges the maps to the pod that made them.
resources:
  requests: {cpu: 50m, memory: 80Mi}
tolerations:
  - operator: Exists
