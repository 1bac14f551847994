apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ebpf-proxy
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ebpf-proxy
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ebpf-proxy
  # A node takes one agent at a time, and its datapath serves between the two.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ebpf-proxy
    spec:
      serviceAccountName: ebpf-proxy
      priorityClassName: system-node-critical
      hostNetwork: true
      enableServiceLinks: false
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
                  - {key: ebpf-proxy/disabled, operator: DoesNotExist}
                  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, auto]}
      containers:
        - name: proxy-agent
          image: localhost/ebpf-proxy:0.2.0
          command:
            - proxy-agent
            - --hostname-override=$(NODE_NAME)
            - --host-root=/host
            - --cgroup-root=/host/sys/fs/cgroup
            - --state-path=/var/lib/ebpf-proxy
            - --remove-kube-proxy-rules
          # The in-cluster address of the API server is a ClusterIP, which nobody serves yet:
          #   kubectl -n kube-system create configmap ebpf-proxy \
          #     --from-literal=apiServer=https://192.0.2.1:6443 --from-literal=clusterCIDR=10.244.0.0/16
          args:
            - --master=$(API_SERVER)
            - --cluster-cidr=$(CLUSTER_CIDR)
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: API_SERVER
              valueFrom:
                configMapKeyRef: {name: ebpf-proxy, key: apiServer}
            - name: CLUSTER_CIDR
              valueFrom:
                configMapKeyRef: {name: ebpf-proxy, key: clusterCIDR}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, PERFMON, SYS_ADMIN, SYS_RESOURCE, SYSLOG]
            # The runtimes' default profiles forbid pinning under /sys/fs/bpf.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          resources:
            # The kernel charges the maps to the pod that made them.
            requests: {cpu: 50m, memory: 80Mi}
          # /livez passes after the first sync, which an outage of the API server can hold up.
          startupProbe:
            httpGet: {path: /livez, port: 10256}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /livez, port: 10256}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: 10256}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bpf, mountPath: /sys/fs/bpf}
            - {name: cgroup, mountPath: /host/sys/fs/cgroup}
            - {name: sysctls, mountPath: /host/proc/sys/net}
            - {name: modules, mountPath: /host/sys/module}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: state, mountPath: /var/lib/ebpf-proxy}
      volumes:
        - name: bpf
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: sysctls
          hostPath: {path: /proc/sys/net, type: Directory}
        - name: modules
          hostPath: {path: /sys/module, type: Directory}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: state
          hostPath: {path: /var/lib/ebpf-proxy, type: DirectoryOrCreate}
