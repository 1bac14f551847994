# Optional: for weights on Pods and for `ebpf-proxy/entry-nodes: schedulable`. The agent watches only
# its own node's Pods, and those of Services that ask for one of these. To allow the latter in some
# namespaces alone, replace the ClusterRoleBinding with a RoleBinding in each.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebpf-proxy-pods
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebpf-proxy-pods
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: ebpf-proxy-pods
subjects:
  - kind: ServiceAccount
    name: ebpf-proxy
    namespace: kube-system
