# The Job and the servers read the same flags, so that they agree on the build.
apiVersion: v1
kind: ConfigMap
metadata:
  name: vllm-neuron-flags
data:
  flags.yaml: |
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    tensor-parallel-size: 2
    max-model-len: 4096
    max-num-seqs: 8
    # The hosts from which a request's image may be fetched. No host matches n/a, which leaves
    # data: URLs. Without this line, a client could make the pod request any address.
    allowed-media-domains: n/a
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: vllm-neuron-environment
data:
  VLLM_NEURON_SHARED_CACHE: s3://your-bucket/vllm-neuron
---
# The weights, and the builds that were made or fetched.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-neuron-cache
spec:
  accessModes: [ReadWriteMany]  # The Job and the servers run on different nodes.
  storageClassName: your-efs-class
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vllm-neuron
  annotations:
    # A role that may list, read and write that prefix.
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/vllm-neuron
