apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - name: web
          image: localhost/busybox:lab
          args: [httpd, -f, -p, "8080", -h, /etc]
          readinessProbe:
            tcpSocket: {port: 8080}
            timeoutSeconds: 30
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  clusterIP: 10.96.0.80
  selector: {app: web}
  ports:
    - {port: 80, targetPort: 8080}
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  restartPolicy: Never
  containers:
    - name: client
      image: localhost/busybox:lab
      args:
        - sh
        - -c
        - for i in $(busybox seq 20000); do busybox timeout 30 busybox wget -qO- http://10.96.0.80/hostname || echo FAILED; busybox usleep 200000; done
