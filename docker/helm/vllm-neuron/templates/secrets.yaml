{{- if or .Values.hubToken.value .Values.apiKey.value }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "neuron.metadata" . | nindent 2 }}
  annotations:
    {{- range $name := list "hubToken" "apiKey" }}
    {{- if (index $.Values $name).value }}
    revision/{{ $name }}: {{ include "neuron.secretRevision" (list $ $name) | quote }}
    {{- end }}
    {{- end }}
data:
  {{- with .Values.hubToken.value }}
  HF_TOKEN: {{ b64enc . | quote }}
  {{- end }}
  {{- with .Values.apiKey.value }}
  VLLM_API_KEY: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
{{- /* The hook runs before the Secret above is made or changed, so it gets a copy of the token. */}}
{{- if and .Values.hubToken.value .Values.compile.enabled (include "neuron.isHook" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: "{{ .Release.Name }}-compile"
  labels:
    {{- include "neuron.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  HF_TOKEN: {{ b64enc .Values.hubToken.value | quote }}
{{- end }}
