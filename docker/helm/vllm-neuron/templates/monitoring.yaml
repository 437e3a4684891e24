{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "neuron.labelledMetadata" (list . .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "neuron.selector" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "neuron.labelledMetadata" (list . .Values.alerts.labels) | nindent 2 }}
spec:
  {{- /* The Operator names a job after its Service, which is named after the release. */}}
  {{- $ours := printf "job=%q, namespace=%q" .Release.Name .Release.Namespace }}
  {{- .Files.Get "monitoring/alerts.yaml" | replace `job="vllm-neuron"` $ours | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "neuron.labelledMetadata" (list . .Values.dashboard.labels) | nindent 2 }}
data:
  vllm-neuron.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
