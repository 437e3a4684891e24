apiVersion: v1
kind: Service
metadata:
  {{- include "neuron.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  {{- include "neuron.annotations" . | nindent 2 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "neuron.selector" . | nindent 4 }}
    app.kubernetes.io/component: server
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
