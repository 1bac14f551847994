# Reads the ConfigMap that kubeadm made for kube-proxy, whose kubeconfig has the API server's real address.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ebpf-proxy
  namespace: kube-system
spec:
  template:
    spec:
      containers:
        - name: proxy-agent
          args:
            - --config=/var/lib/kube-proxy/config.conf
          env:
            - {name: API_SERVER, $patch: delete}
            - {name: CLUSTER_CIDR, $patch: delete}
          volumeMounts:
            - {name: kube-proxy, mountPath: /var/lib/kube-proxy, readOnly: true}
      volumes:
        - name: kube-proxy
          configMap: {name: kube-proxy}
