apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  strategy:
    rollingUpdate: {maxSurge: 2, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: web}
    spec:
      # It serves until it is killed, by when its clients have closed their connections.
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: web}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: web
          image: localhost/workload:lab
          args: [serve]
          # Or a pod that is starting could starve it.
          resources:
            requests: {cpu: 200m}
          readinessProbe:
            tcpSocket: {port: 8081}
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: 1
          lifecycle:
            preStop:
              httpGet: {port: 8081}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  clusterIP: 10.96.0.80
  selector: {app: web}
  ports:
    - {name: tcp, port: 80, targetPort: 8080, nodePort: 30080}
    - {name: udp, port: 80, targetPort: 8080, nodePort: 30080, protocol: UDP}
