# Keeps kube-proxy off the nodes that have opted in, and on all others. Uninstalling takes it out again.
#   kubectl -n kube-system patch daemonset kube-proxy --patch-file=manifests/opt-in/kube-proxy.yaml
# It replaces the DaemonSet's own node affinity. Where there is one, as on EKS, add its expressions to both terms.
spec:
  template:
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: ebpf-proxy/enabled, operator: NotIn, values: ["true"]}
              - matchExpressions:
                  - {key: ebpf-proxy/disabled, operator: Exists}
