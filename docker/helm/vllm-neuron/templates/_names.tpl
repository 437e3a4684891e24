{{/* The labels that select a release's pods. */}}
{{- define "neuron.selector" -}}
app.kubernetes.io/name: vllm-neuron
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "neuron.labels" -}}
{{ include "neuron.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}

{{/* The start of the metadata of an object that is named after the release. */}}
{{- define "neuron.metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "neuron.labels" . | nindent 2 }}
{{- end }}

{{/* The same with more labels. Takes a list: the chart's context, and those labels. */}}
{{- define "neuron.labelledMetadata" -}}
name: {{ (first .).Release.Name | quote }}
labels:
  {{- merge (include "neuron.labels" (first .) | fromYaml) (last .) | toYaml | nindent 2 }}
{{- end }}

{{/* The pods that hold chips. The Job's pod is not among them. */}}
{{- define "neuron.serving" -}}
matchLabels:
  {{- include "neuron.selector" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [server, follower]}
{{- end }}

{{/* A LeaderWorkerSet makes a Service of its own name, so that name must differ from ours. */}}
{{- define "neuron.groupName" -}}
{{ .Release.Name }}-group
{{- end }}

{{/* Not empty if the Job runs as a hook, before Helm changes anything else. */}}
{{- define "neuron.isHook" -}}
{{- if and .Release.IsUpgrade .Values.compile.beforeUpgrade }}true{{ end -}}
{{- end }}

{{/*
Takes a list: the chart's context, and hubToken or apiKey. Gives the revision of the release in which
that value last changed, which says nothing about the value. The chart's Secret remembers it.
*/}}
{{- define "neuron.secretRevision" -}}
{{- $root := first . }}
{{- $name := last . }}
{{- $kept := lookup "v1" "Secret" $root.Release.Namespace $root.Release.Name }}
{{- $old := dig "data" (ternary "HF_TOKEN" "VLLM_API_KEY" (eq $name "hubToken")) "" $kept }}
{{- if eq $old (b64enc (index $root.Values $name).value) }}
{{- dig "metadata" "annotations" (printf "revision/%s" $name) $root.Release.Revision $kept }}
{{- else }}
{{- $root.Release.Revision }}
{{- end }}
{{- end }}
