# Fills the shared cache. It needs memory and CPUs, and no Neuron device.
apiVersion: batch/v1
kind: Job
metadata:
  name: vllm-neuron-compile
spec:
  backoffLimit: 1
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: vllm-neuron
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      volumes:
        - {name: flags, configMap: {name: vllm-neuron-flags}}
        - {name: cache, emptyDir: {}}
      containers:
        - name: compile
          command: [vllm-neuron, compile, --config, /etc/vllm/flags.yaml]
          image: your-registry/vllm-neuron:0.1.0
          envFrom: [{configMapRef: {name: vllm-neuron-environment}}]
          volumeMounts:
            - {name: flags, mountPath: /etc/vllm}
            - {name: cache, mountPath: /cache}
          resources:
            requests: {cpu: "16", memory: 64Gi}
