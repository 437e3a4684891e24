{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "neuron.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow  # A pod that cannot start must not block a node's drain.
  selector:
    {{- include "neuron.serving" . | nindent 4 }}
{{- end }}
{{- if .Values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "neuron.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    {{- if eq (int .Values.pipeline.hosts) 1 }}
    apiVersion: apps/v1
    kind: Deployment
    name: {{ quote .Release.Name }}
    {{- else }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "neuron.groupName" . | quote }}
    {{- end }}
  {{- with .Values.autoscaling }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  {{- /* Kubernetes takes the larger count, so a fleet that is full stays though no request waits. */}}
  metrics:
    {{- range $name, $target := dict .metric .target .loadMetric .loadTarget }}
    - type: Pods
      pods:
        metric:
          name: {{ quote $name }}
        target: {type: AverageValue, averageValue: {{ toJson $target | quote }}}
    {{- end }}
  behavior:
    scaleDown: {stabilizationWindowSeconds: {{ int .scaleDownSeconds }}}
  {{- end }}
{{- end }}
