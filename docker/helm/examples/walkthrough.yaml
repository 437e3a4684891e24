# The deployment of docs/walkthrough.md.
image:
  repository: your-registry/vllm-neuron
model: Qwen/Qwen3-8B
flags:
  tensor-parallel-size: 2
  max-model-len: 8192
  max-num-seqs: 8
  dtype: bfloat16
replicas: 5
instanceTypes: [inf2.8xlarge]
resources:
  requests: {cpu: "16", memory: 64Gi}
cache:
  storageClass: your-efs-class
