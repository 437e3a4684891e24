# Needs prometheus-adapter, with the rule in docs/containers.md.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: vllm-neuron
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: vllm-neuron}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: vllm_requests_waiting}
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 900}  # A replica takes minutes to load.
