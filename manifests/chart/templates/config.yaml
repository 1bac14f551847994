{{- if .Values.config }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: ebpf-proxy-config
  namespace: {{ .Release.Namespace }}
  labels: {{ include "ebpf-proxy.labels" (list "ebpf-proxy" .Values.extraLabels) }}
data:
  config.yaml: |
    {{- include "ebpf-proxy.config" . | nindent 4 }}
{{- end }}
