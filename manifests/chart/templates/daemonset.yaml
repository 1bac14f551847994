apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ebpf-proxy
  namespace: {{ .Release.Namespace }}
  labels: {{ include "ebpf-proxy.labels" (list "ebpf-proxy" .Values.extraLabels) }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ebpf-proxy
  updateStrategy:
    {{- include "ebpf-proxy.updateStrategy" . | nindent 4 }}
  {{- with .Values.minReadySeconds }}
  minReadySeconds: {{ int . }}
  {{- end }}
  template:
    metadata:
      labels: {{ include "ebpf-proxy.labels" (list "ebpf-proxy" .Values.podLabels .Values.extraLabels) }}
      {{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
      {{- if .Values.config }}
      {{- $_ := set $annotations "checksum/config" (include "ebpf-proxy.config" . | sha256sum) }}
      {{- end }}
      {{- with $annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: ebpf-proxy
      {{- with dig "priorityClassName" "system-node-critical" .Values.AsMap }}
      priorityClassName: {{ quote . }}
      {{- end }}
      hostNetwork: true
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- $nodeSelector := deepCopy (.Values.nodeSelector | default dict) }}
      {{- if .Values.optIn }}
      {{- $_ := set $nodeSelector "ebpf-proxy/enabled" "true" }}
      {{- end }}
      {{- with $nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      affinity:
        {{- include "ebpf-proxy.affinity" . | nindent 8 }}
      containers:
        - name: proxy-agent
          {{- include "ebpf-proxy.image" . | nindent 10 }}
          command:
            - proxy-agent
            - --hostname-override=$(NODE_NAME)
            - --host-root=/host
            - --cgroup-root=/host/sys/fs/cgroup
            - --state-path=/var/lib/ebpf-proxy
            - --remove-kube-proxy-rules
          args:
            {{- include "ebpf-proxy.args" . | trim | nindent 12 }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- if (.Values.podMonitor).enabled }}
          ports:
            - {name: metrics, containerPort: {{ include "ebpf-proxy.metricsPort" . }} }
          {{- end }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, PERFMON, SYS_ADMIN, SYS_RESOURCE, SYSLOG]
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
            - {name: state, mountPath: /var/lib/ebpf-proxy}
            {{- with include "ebpf-proxy.volumeMounts" . | trim }}
            {{- nindent 12 . }}
            {{- end }}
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
        {{- with include "ebpf-proxy.volumes" . | trim }}
        {{- nindent 8 . }}
        {{- end }}
