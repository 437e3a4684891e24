{{- if and .Values.cache.persistent (not .Values.cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "neuron.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep  # Its builds took hours to make.
spec:
  accessModes: [ReadWriteMany]  # The Job and the servers run on different nodes.
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ include "neuron.cacheSize" . | quote }}
{{- end }}
