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

{{/* A chip has two cores, and each stage of each data-parallel replica has cores of its own. */}}
{{- define "neuron.chips" -}}
{{- $degree := int (index .Values.flags "tensor-parallel-size" | default 1) }}
{{- $replicas := int (index .Values.flags "data-parallel-size" | default 1) }}
{{- $cores := mul $degree $replicas (div .Values.pipeline.stages .Values.pipeline.hosts) }}
{{- $needed := div (add $cores 1) 2 }}
{{- if and .Values.chips (lt (int .Values.chips) (int $needed)) }}
{{- fail (printf "chips is %d, but each pod needs %d cores, which is %d chips." (int .Values.chips) $cores $needed) }}
{{- end }}
{{- .Values.chips | default $needed | int }}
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
