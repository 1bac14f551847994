{{- if .Values.podAccess }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebpf-proxy-pods
  {{- with .Values.extraLabels }}
  labels: {{ toJson . }}
  {{- end }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebpf-proxy-pods
  {{- with .Values.extraLabels }}
  labels: {{ toJson . }}
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: ebpf-proxy-pods
subjects:
  - kind: ServiceAccount
    name: ebpf-proxy
    namespace: {{ .Release.Namespace }}
{{- end }}
