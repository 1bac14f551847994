# Applying this uninstalls ebpf-proxy: it hands each node back to kube-proxy, and then deletes itself.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../uninstall
patches:
  - path: job.yaml
