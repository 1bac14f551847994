apiVersion: v1
kind: ServiceAccount
metadata:
  name: ebpf-proxy-uninstall
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebpf-proxy-uninstall
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [create]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [ebpf-proxy, ebpf-proxy-cleanup]
    verbs: [get, delete]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [kube-proxy, ebpf-proxy-cleanup]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # The rest is for what Helm would delete.
  - apiGroups: ["", rbac.authorization.k8s.io]
    resources: [serviceaccounts, clusterroles, clusterrolebindings]
    resourceNames: [ebpf-proxy, ebpf-proxy-pods]
    verbs: [get, delete]
  - apiGroups: ["", batch, rbac.authorization.k8s.io]
    resources: [serviceaccounts, jobs, clusterroles, clusterrolebindings]
    resourceNames: [ebpf-proxy-uninstall]
    verbs: [get, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebpf-proxy-uninstall
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: ebpf-proxy-uninstall
subjects:
  - kind: ServiceAccount
    name: ebpf-proxy-uninstall
    namespace: kube-system
