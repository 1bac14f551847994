apiVersion: batch/v1
kind: Job
metadata:
  name: ebpf-proxy-uninstall
  namespace: kube-system
spec:
  template:
    spec:
      containers:
        - name: uninstall
          args:
            - --kubeconfig=/var/lib/kube-proxy/kubeconfig
          env:
            - {name: API_SERVER, $patch: delete}
          volumeMounts:
            - {name: kube-proxy, mountPath: /var/lib/kube-proxy, readOnly: true}
      volumes:
        - name: kube-proxy
          configMap: {name: kube-proxy}
