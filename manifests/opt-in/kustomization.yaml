# Under `components`, this runs the agent only on the nodes that are labelled ebpf-proxy/enabled=true.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: daemonset.yaml
    target: {kind: DaemonSet, name: ebpf-proxy}
