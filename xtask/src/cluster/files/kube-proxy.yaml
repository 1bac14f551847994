# A patch for kubeadm's DaemonSet. No image can be pulled, so kube-proxy and iptables are the node's.
spec:
  template:
    spec:
      containers:
        - name: kube-proxy
          image: localhost/workload:lab
          command: [/kube-proxy, --config=/var/lib/kube-proxy/config.conf, --hostname-override=$(NODE_NAME)]
          resources:
            requests: {cpu: 100m}
          env:
            - {name: PATH, value: "/usr/sbin:/usr/bin"}
          volumeMounts:
            - {name: program, mountPath: /kube-proxy}
            - {name: usr, mountPath: /usr}
            - {name: lib, mountPath: /lib}
            - {name: lib64, mountPath: /lib64}
            - {name: alternatives, mountPath: /etc/alternatives}
      volumes:
        - {name: program, hostPath: {path: /opt/kube-proxy}}
        - {name: usr, hostPath: {path: /usr}}
        - {name: lib, hostPath: {path: /lib}}
        - {name: lib64, hostPath: {path: /lib64}}
        - {name: alternatives, hostPath: {path: /etc/alternatives}}
