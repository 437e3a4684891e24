# A gated model behind an API key. Builds are in S3, and each pod downloads the weights.
image:
  repository: your-registry/vllm-neuron
model: meta-llama/Llama-3.1-8B-Instruct
flags:
  tensor-parallel-size: 8
  max-model-len: 8192
  max-num-seqs: 16
hubToken: {existingSecret: hub}
apiKey: {existingSecret: api}
cache:
  persistent: false
  size: 60Gi
  sharedUrl: s3://your-bucket/vllm-neuron
serviceAccount:
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/vllm-neuron
instanceTypes: [inf2.24xlarge, inf2.48xlarge]
schedulerName: my-scheduler
resources:
  requests: {cpu: "16", memory: 64Gi}
autoscaling: {enabled: true, minReplicas: 2}
serviceMonitor: {enabled: true}
alerts: {enabled: true}
dashboard: {enabled: true}
