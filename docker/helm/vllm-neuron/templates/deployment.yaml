{{- if eq (int .Values.pipeline.hosts) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "neuron.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.probes.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ include "neuron.rollout" . }}
  selector:
    matchLabels:
      {{- include "neuron.selector" . | nindent 6 }}
      app.kubernetes.io/component: server
  template:
    {{- include "neuron.server" (dict "root" . "role" "server") | nindent 4 }}
{{- end }}
