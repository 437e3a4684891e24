# docs/containers.md explains the chart. No value passes through a shell or a template.

image:
  repository: ""  # Required. Build it from docker/Dockerfile.
  tag: ""  # The default is the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []  # Names of Secrets.

model: ""  # Required. An id of the Hub, or a folder of a volume.

# Flags of `vllm serve`, without their dashes, for both the Job and the servers.
# true gives --NAME, false gives --no-NAME, and null gives nothing.
# A list gives several values, and a map gives JSON.
flags:
  tensor-parallel-size: 2

# Variables for both the Job and the servers.
env: {}
envFrom: []

# For each, name a Secret of yours and its key, or give the value and the chart makes a Secret.
hubToken: {existingSecret: "", key: token, value: ""}
apiKey: {existingSecret: "", key: key, value: ""}

# The hosts from which a request's image may be fetched. With none, clients send data: URLs.
# ["*"] lets any client make the pod request any address that it reaches.
mediaDomains: []

# The weights and the builds.
cache:
  persistent: true  # If false, each pod has `size` of its node's disk.
  size: ""  # The default is 32Gi for each core of the model, and at least 100Gi.
  storageClass: ""  # It must offer ReadWriteMany. The default is the cluster's.
  existingClaim: ""
  sharedUrl: ""  # VLLM_NEURON_SHARED_CACHE, such as s3://bucket/vllm-neuron.

compile:
  enabled: true
  beforeUpgrade: true  # An upgrade leaves the servers alone until the Job has succeeded.
  inServers: false  # Whether a server that finds no build may compile one.
  resources: {}  # It requests 16 CPUs by default, and 8Gi for each core of a stage, at least 64Gi.
  nodeSelector: {kubernetes.io/arch: amd64}
  tolerations: []

replicas: 1  # Without autoscaling.

# With more than one host, a replica is a group of a LeaderWorkerSet.
pipeline:
  stages: 1
  hosts: 1
  networkPolicy: true  # Keeps other pods from the ports between stages, which have no password.

# For each server pod.
chips: 0  # With 0, as many as the flags and the pipeline need.
resources: {}  # It requests 3 CPUs and 12Gi for each chip by default.
sharedMemory: 1Gi

# Inf1 and Trn2 offer the same resource, so the chart names the instances that it can use.
instanceTypes:
  - inf2.xlarge
  - inf2.8xlarge
  - inf2.24xlarge
  - inf2.48xlarge
  - trn1.2xlarge
  - trn1.32xlarge
  - trn1n.32xlarge
nodeSelector: {}
tolerations:
  - {key: aws.amazon.com/neuron, operator: Exists, effect: NoSchedule}
topologySpreadConstraints: []
# A pod with several of a node's chips needs the scheduler that has AWS's extension. That may be
# default-scheduler.
schedulerName: ""
priorityClassName: ""

drain:
  pauseSeconds: 15  # The server goes on while the Service and load balancers drop it.
  finishSeconds: 120  # Then open requests have this long. It needs vLLM 0.35; set 0 for others.

# With auto, several replicas are replaced in turn. A single one serves until its successor is ready,
# which needs spare chips. If there are none, set maxUnavailable to 1, and accept an outage.
rollout: {maxSurge: auto, maxUnavailable: auto}
disruptionBudget: {enabled: true, maxUnavailable: 1}

probes:
  startupSeconds: 5400
  # /health_generate runs a real step. It needs vLLM 0.35.
  readinessPath: /health
  livenessPath: /health

autoscaling:
  enabled: false  # It needs prometheus-adapter, with the values in monitoring/adapter.yaml.
  minReplicas: 1
  maxReplicas: 8
  metric: vllm_requests_waiting
  target: 4
  loadMetric: vllm_load  # The share that is in use of a replica's batch or cache.
  loadTarget: 0.7
  scaleDownSeconds: 900  # A replica takes minutes to load.

service: {type: ClusterIP, port: 80, annotations: {}}
serviceMonitor: {enabled: false, interval: 15s, labels: {}}
alerts: {enabled: false, labels: {}}  # A PrometheusRule with monitoring/alerts.yaml.
# A ConfigMap with monitoring/dashboard.json, which Grafana's sidecar finds by its label.
dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}
serviceAccount:
  existing: ""
  annotations: {}  # Such as eks.amazonaws.com/role-arn, for a shared cache in S3.

# For both the Job and the servers.
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch  # Or every start would walk through all the weights.
securityContext:
  allowPrivilegeEscalation: false
volumes: []
volumeMounts: []
