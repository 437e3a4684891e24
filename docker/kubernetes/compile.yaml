# Downloads the weights and fills the caches. It needs memory and CPUs, and no Neuron device.
apiVersion: batch/v1
kind: Job
metadata:
  name: vllm-neuron-compile
spec:
  backoffLimit: 1
  template:
    spec:
      restartPolicy: Never
      # vLLM would read the Service's variables, such as VLLM_NEURON_PORT, as its own.
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/arch: amd64}
      serviceAccountName: vllm-neuron
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      volumes:
        - {name: flags, configMap: {name: vllm-neuron-flags}}
        - {name: cache, persistentVolumeClaim: {claimName: vllm-neuron-cache}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
      containers:
        - name: compile
          command: [vllm-neuron, compile, --config, /etc/vllm/flags.yaml]
          image: your-registry/vllm-neuron:0.2.0
          envFrom: [{configMapRef: {name: vllm-neuron-environment}}]
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: vllm-neuron, key: HF_TOKEN, optional: true}}
          volumeMounts:
            - {name: flags, mountPath: /etc/vllm}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
          resources:
            requests: {cpu: "16", memory: 64Gi}
