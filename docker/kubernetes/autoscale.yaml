# Needs prometheus-adapter, with the values in docker/helm/vllm-neuron/monitoring/adapter.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: vllm-neuron
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: vllm-neuron}
  minReplicas: 2
  maxReplicas: 8
  metrics:  # Kubernetes takes the larger count, so a fleet that is full stays though no request waits.
    - type: Pods
      pods:
        metric: {name: vllm_load}
        target: {type: AverageValue, averageValue: "0.7"}
    - type: Pods
      pods:
        metric: {name: vllm_requests_waiting}
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 900}  # A replica takes minutes to load.
