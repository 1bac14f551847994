{{/* `helm upgrade --reuse-values` leaves out the defaults of newer values, hence `(.Values.x).y`. */}}

{{/* Takes a name and then maps of labels, of which the first wins. */}}
{{- define "ebpf-proxy.labels" -}}
{{- $labels := dict "app.kubernetes.io/name" (first .) }}
{{- range rest . }}
{{- $labels = merge $labels (. | default dict) }}
{{- end }}
{{- toJson $labels }}
{{- end }}

{{/* A tag such as 20270102 comes from a file as a float, which would print as 2.0270102e+07. */}}
{{- define "ebpf-proxy.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
image: {{ .Values.image.repository }}:{{ kindIs "float64" $tag | ternary (toJson $tag) $tag }}
{{- with .Values.image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
{{- end }}

{{/* Fargate has no DaemonSets, and Auto Mode's nodes have a proxy of their own. */}}
{{- define "ebpf-proxy.notManagedByEks" -}}
{key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, auto]}
{{- end }}

{{/* A node needs to match only one term, so each gets our expressions. */}}
{{- define "ebpf-proxy.affinity" -}}
{{- $ours := list
  (dict "key" "kubernetes.io/os" "operator" "In" "values" (list "linux"))
  (dict "key" "ebpf-proxy/disabled" "operator" "DoesNotExist")
  (include "ebpf-proxy.notManagedByEks" . | fromYaml) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" list $affinity | default (list dict) }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (concat $ours (.matchExpressions | default list)) }}
{{- end }}
{{- $nodeAffinity := set ($affinity.nodeAffinity | default dict) $required (dict "nodeSelectorTerms" $terms) }}
{{- toYaml (set $affinity "nodeAffinity" $nodeAffinity) }}
{{- end }}

{{/* A node takes one agent at a time, and its datapath serves between the two. */}}
{{- define "ebpf-proxy.updateStrategy" -}}
{{- $given := .Values.updateStrategy | default dict }}
{{- if eq ($given.type | default "RollingUpdate") "RollingUpdate" -}}
type: RollingUpdate
rollingUpdate:
  maxSurge: 0
  maxUnavailable: {{ ($given.rollingUpdate).maxUnavailable | default .Values.maxUnavailable }}
{{- else -}}
type: {{ $given.type }}
{{- end }}
{{- end }}

{{- define "ebpf-proxy.metricsPort" -}}
{{ .Values.podMonitor.port | default 10249 }}
{{- end }}

{{/* The file wins over flags, so it gets what would have been flags. */}}
{{- define "ebpf-proxy.config" -}}
{{- $defaults := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" }}
{{- $_ := set $defaults "healthzBindAddress" (print "0.0.0.0:" .Values.healthPort) }}
{{- with .Values.clusterCIDR }}
{{- $_ := set $defaults "clusterCIDR" . }}
{{- end }}
{{- if (.Values.podMonitor).enabled }}
{{- $_ := set $defaults "metricsBindAddress" (print "0.0.0.0:" (include "ebpf-proxy.metricsPort" .)) }}
{{- end }}
{{- toYaml (merge (deepCopy .Values.config) $defaults) }}
{{- end }}

{{- define "ebpf-proxy.args" -}}
{{- if (.Values.kubeProxy).configMap }}
{{- if or .Values.config .Values.clusterCIDR }}
{{- fail "kubeProxy.configMap holds all of kube-proxy's settings: leave config and clusterCIDR empty" }}
{{- end }}
- --config=/var/lib/kube-proxy/{{ .Values.kubeProxy.key | default "config.conf" }}
{{- with .Values.apiServer }}
- --master={{ join "," . }}
{{- end }}
{{- else }}
- --master={{ required "set apiServer to the API server's real address, such as https://192.0.2.1:6443, or kubeProxy.configMap to kube-proxy" (join "," .Values.apiServer) }}
{{- if .Values.config }}
- --config=/etc/ebpf-proxy/config.yaml
{{- else }}
- {{ print "--cluster-cidr=" .Values.clusterCIDR | quote }}
{{- if (.Values.podMonitor).enabled }}
- --metrics-bind-address=0.0.0.0:{{ include "ebpf-proxy.metricsPort" . }}
{{- end }}
{{- end }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "ebpf-proxy.volumeMounts" -}}
{{- if (.Values.kubeProxy).configMap }}
- {name: config, mountPath: /var/lib/kube-proxy, readOnly: true}
{{- else if .Values.config }}
- {name: config, mountPath: /etc/ebpf-proxy, readOnly: true}
{{- end }}
{{- range .Values.extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "ebpf-proxy.volumes" -}}
{{- if (.Values.kubeProxy).configMap }}
- name: config
  projected:
    sources:
      {{- range list .Values.kubeProxy.configMap .Values.kubeProxy.kubeconfigConfigMap | compact | uniq }}
      - configMap: {name: {{ quote . }} }
      {{- end }}
{{- else if .Values.config }}
- name: config
  configMap: {name: ebpf-proxy-config}
{{- end }}
{{- range .Values.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
