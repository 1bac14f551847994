# Applying this uninstalls ebpf-proxy: it hands each node back to kube-proxy, and then deletes itself.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
  - job.yaml
