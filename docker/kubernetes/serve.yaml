apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-neuron
spec:
  selector:
    matchLabels: {app: vllm-neuron}
  progressDeadlineSeconds: 6000
  template:
    metadata:
      labels: {app: vllm-neuron}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # vLLM would read the Service's variables, such as VLLM_NEURON_PORT, as its own.
      enableServiceLinks: false
      tolerations: [{key: aws.amazon.com/neuron, operator: Exists, effect: NoSchedule}]
      serviceAccountName: vllm-neuron
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      volumes:
        - {name: flags, configMap: {name: vllm-neuron-flags}}
        - {name: cache, emptyDir: {}}
      containers:
        - name: server
          args: [--config, /etc/vllm/flags.yaml]
          image: your-registry/vllm-neuron:0.1.0
          envFrom: [{configMapRef: {name: vllm-neuron-environment}}]
          volumeMounts:
            - {name: flags, mountPath: /etc/vllm}
            - {name: cache, mountPath: /cache}
          ports: [{name: http, containerPort: 8000}]
          resources:
            requests: {cpu: "3", memory: 12Gi}
            limits: {aws.amazon.com/neuron: 1}  # One chip has two cores.
          startupProbe:  # 90 minutes, for a start that finds no build and compiles.
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 540
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-neuron
spec:
  selector: {app: vllm-neuron}
  ports: [{name: http, port: 80, targetPort: http}]
