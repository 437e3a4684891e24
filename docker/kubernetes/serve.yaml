apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-neuron
spec:
  selector:
    matchLabels: {app: vllm-neuron}
  progressDeadlineSeconds: 6000
  # An old pod serves until its successor is ready, which needs a spare chip. With none, the new pod
  # stays Pending, so swap these two numbers. That is an outage only if there is a single replica.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: vllm-neuron}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # vLLM would read the Service's variables, such as VLLM_NEURON_PORT, as its own.
      enableServiceLinks: false
      tolerations: [{key: aws.amazon.com/neuron, operator: Exists, effect: NoSchedule}]
      # Inf1 and Trn2 offer the same resource, so the instances are named.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: node.kubernetes.io/instance-type
                    operator: In
                    values: [inf2.xlarge, inf2.8xlarge, inf2.24xlarge, inf2.48xlarge,
                             trn1.2xlarge, trn1.32xlarge, trn1n.32xlarge]
      # For more than one chip, add the schedulerName that has AWS's scheduler extension.
      terminationGracePeriodSeconds: 165  # The pause, the shutdown's timeout, and 30 s to exit.
      serviceAccountName: vllm-neuron
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      volumes:
        - {name: flags, configMap: {name: vllm-neuron-flags}}
        - {name: cache, persistentVolumeClaim: {claimName: vllm-neuron-cache}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
      containers:
        - name: server
          # Only vLLM 0.35 has --shutdown-timeout, so remove it for the tnx image.
          args: [--config, /etc/vllm/flags.yaml, --shutdown-timeout=120]
          image: your-registry/vllm-neuron:0.2.0
          envFrom: [{configMapRef: {name: vllm-neuron-environment}}]
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: vllm-neuron, key: HF_TOKEN, optional: true}}
            - name: VLLM_API_KEY  # Without it, the API is open.
              valueFrom: {secretKeyRef: {name: vllm-neuron, key: VLLM_API_KEY, optional: true}}
            - name: VLLM_HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # vLLM checks only an image's first address, so an allowed site could send it anywhere.
            - {name: VLLM_MEDIA_URL_ALLOW_REDIRECTS, value: "0"}
            # A server has too little memory to compile, so a missing build is an error.
            - {name: VLLM_NEURON_DISABLE_WARMUP_COMPILE, value: "1"}
          volumeMounts:
            - {name: flags, mountPath: /etc/vllm}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
          ports: [{name: http, containerPort: 8000}]
          resources:  # For a larger tensor-parallel-size, multiply all three by its chips.
            requests: {cpu: "3", memory: 12Gi}
            limits: {aws.amazon.com/neuron: 1}  # One chip has two cores.
          lifecycle:  # The server goes on while the Service and load balancers drop it.
            preStop: {exec: {command: [sleep, "15"]}}
          startupProbe:  # 90 minutes, for a start that downloads and loads a large model.
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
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
  labels: {app: vllm-neuron}
spec:
  selector: {app: vllm-neuron}
  ports: [{name: http, port: 80, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vllm-neuron
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # A pod that cannot start must not block a node's drain.
  selector:
    matchLabels: {app: vllm-neuron}
