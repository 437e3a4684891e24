{{- if gt (int .Values.pipeline.hosts) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ include "neuron.groupName" . | quote }}
  labels:
    {{- include "neuron.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  startupPolicy: LeaderCreated  # A leader cannot become ready without its followers.
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ include "neuron.rollout" . }}
  leaderWorkerTemplate:
    size: {{ int .Values.pipeline.hosts }}
    restartPolicy: RecreateGroupOnPodRestart  # A stage cannot join a pipeline that has started.
    leaderTemplate:
      {{- include "neuron.server" (dict "root" . "role" "server") | nindent 6 }}
    workerTemplate:
      {{- include "neuron.server" (dict "root" . "role" "follower") | nindent 6 }}
{{- if .Values.pipeline.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "neuron.metadata" . | nindent 2 }}
spec:
  podSelector:
    {{- include "neuron.serving" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8000, protocol: TCP}
    - from:
        - podSelector:
            {{- include "neuron.serving" . | nindent 12 }}
{{- end }}
{{- end }}
