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
The salt of the secrets' checksum. It is made at the first install and kept in the chart's Secret,
so that an upgrade with the same secrets restarts nothing. It goes into .Values, so that every
template gets the same one.
*/}}
{{- define "neuron.salt" -}}
{{- if not .Values.secretSalt }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace .Release.Name | dig "data" "salt" "" | b64dec }}
{{- $_ := set .Values "secretSalt" ($kept | default (randAlphaNum 32)) }}
{{- end }}
{{- .Values.secretSalt }}
{{- end }}
