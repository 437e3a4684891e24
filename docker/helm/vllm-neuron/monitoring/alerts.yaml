# Alerting rules for Prometheus, which must scrape the servers as the job vllm-neuron.
# The chart puts its release's name and namespace in the place of that job.
groups:
  - name: vllm-neuron
    rules:
      - alert: NeuronNoServer
        expr: max by (job, namespace) (up{job="vllm-neuron"}) == 0 or absent(up{job="vllm-neuron"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No server of {{ $labels.job }} answers.
          description: Read the servers' logs. A first start may still be compiling.

      - alert: NeuronServerDown
        expr: up{job="vllm-neuron"} == 0
        for: 90m  # As long as the probes allow for a start.
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not answered for 90 minutes."
          description: Its log says whether it lacks a build, or fails in each start.

      - alert: NeuronFallback
        expr: neuron:fallbacks_total{job="vllm-neuron"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs under the fallback '{{ $labels.step }}'."
          description: Its answers are the same, but slower. Its start-up log gives the cause.

      - alert: NeuronDeviceRestarted
        expr: increase(neuron:device_restarts_total{job="vllm-neuron"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lost its device, and restarted it."
          description: Its requests were replayed. If this repeats on one host, replace the host.

      # A stream that fails has had status 200 already, so the rule for 5xx does not see it.
      - alert: NeuronRequestsFail
        expr: >-
          sum by (job, namespace, model_name)
          (rate(vllm:request_success_total{job="vllm-neuron", finished_reason="error"}[10m]))
          / sum by (job, namespace, model_name)
          (rate(vllm:request_success_total{job="vllm-neuron"}[10m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than 1% of the requests for {{ $labels.model_name }} fail while they run.
          description: Each reply gives the cause, such as an output that is not finite.

      - alert: NeuronServerErrors
        expr: >-
          sum by (job, namespace) (rate(http_requests_total{job="vllm-neuron", status="5xx"}[10m]))
          / sum by (job, namespace) (rate(http_requests_total{job="vllm-neuron"}[10m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 1% of the requests to {{ $labels.job }} get a status of 5xx.
          description: Read the servers' logs.

      - alert: NeuronRequestsWait
        expr: sum by (job, namespace, model_name) (vllm:num_requests_waiting{job="vllm-neuron"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The queue for {{ $labels.model_name }} has not been empty for 15 minutes.
          description: Add replicas, or raise --max-num-seqs if the cache has room.

      - alert: NeuronCacheTooSmall
        expr: rate(vllm:num_preemptions_total{job="vllm-neuron"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps preempting requests, which are computed again."
          description: Add replicas or cores, or lower --max-num-seqs.
