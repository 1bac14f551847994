apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# Only the other node can reach it.
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
evictionHard: {memory.available: 10Mi}
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
runtimeRequestTimeout: 10m
