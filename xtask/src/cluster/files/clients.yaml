apiVersion: apps/v1
kind: DaemonSet
metadata: {name: pod-client}
spec:
  selector:
    matchLabels: {app: pod-client}
  template:
    metadata:
      labels: {app: pod-client}
    spec:
      containers:
        - name: client
          image: localhost/workload:lab
          args:
            - ask
            - /log/requests
            - pod
            - tcp/10.96.0.80:80
            - udp/10.96.0.80:80
            - kept-tcp/10.96.0.80:80
            - kept-udp/10.96.0.80:80
            - tcp/192.0.2.1:30080
            - tcp/192.0.2.2:30080
          resources:
            requests: {cpu: 100m}
          volumeMounts:
            - {name: log, mountPath: /log}
      volumes:
        - name: log
          hostPath: {path: /var/log}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: host-client}
spec:
  selector:
    matchLabels: {app: host-client}
  template:
    metadata:
      labels: {app: host-client}
    spec:
      hostNetwork: true
      containers:
        - name: client
          image: localhost/workload:lab
          args:
            - ask
            - /log/requests
            - host
            - tcp/10.96.0.80:80
            - udp/10.96.0.80:80
            - kept-tcp/10.96.0.80:80
            - kept-udp/10.96.0.80:80
            - tcp/192.0.2.1:30080
            - tcp/192.0.2.2:30080
            - kept-tcp/192.0.2.1:30080
            - kept-tcp/192.0.2.2:30080
          resources:
            requests: {cpu: 100m}
          volumeMounts:
            - {name: log, mountPath: /log}
      volumes:
        - name: log
          hostPath: {path: /var/log}
