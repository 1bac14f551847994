apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ebpf-proxy
  namespace: kube-system
spec:
  template:
    spec:
      nodeSelector: {ebpf-proxy/enabled: "true"}
