apiVersion: v1
kind: ServiceAccount
metadata:
  name: ebpf-proxy
  namespace: {{ .Release.Namespace }}
  {{- with .Values.extraLabels }}
  labels: {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebpf-proxy
  {{- with .Values.extraLabels }}
  labels: {{ toJson . }}
  {{- end }}
rules:
  - apiGroups: [""]
    resources: [services, nodes]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebpf-proxy
  {{- with .Values.extraLabels }}
  labels: {{ toJson . }}
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: ebpf-proxy
subjects:
  - kind: ServiceAccount
    name: ebpf-proxy
    namespace: {{ .Release.Namespace }}
