apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ebpf-proxy
  namespace: {{ .Release.Namespace }}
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
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ebpf-proxy
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: ebpf-proxy
      priorityClassName: system-node-critical
      hostNetwork: true
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
                  - {key: ebpf-proxy/disabled, operator: DoesNotExist}
      containers:
        - name: proxy-agent
          image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          command:
            - proxy-agent
            - --hostname-override=$(NODE_NAME)
            - --host-root=/host
            - --cgroup-root=/host/sys/fs/cgroup
            - --remove-kube-proxy-rules
          args:
            - --master={{ required "set apiServer to the API server's real address, such as https://192.0.2.1:6443" .Values.apiServer }}
            - {{ print "--cluster-cidr=" .Values.clusterCIDR | quote }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, PERFMON, SYS_ADMIN, SYS_RESOURCE]
            # The runtimes' default profiles forbid pinning under /sys/fs/bpf.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          {{- with .Values.resources }}
          resources: {{ toJson . }}
          {{- end }}
          # /livez passes after the first sync, which an outage of the API server can hold up.
          startupProbe:
            httpGet: {path: /livez, port: {{ .Values.healthPort }} }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /livez, port: {{ .Values.healthPort }} }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: {{ .Values.healthPort }} }
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bpf, mountPath: /sys/fs/bpf}
            - {name: cgroup, mountPath: /host/sys/fs/cgroup}
            - {name: sysctls, mountPath: /host/proc/sys/net}
            - {name: modules, mountPath: /host/sys/module}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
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
