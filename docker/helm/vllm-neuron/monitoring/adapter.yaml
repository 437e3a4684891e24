# Values for the chart of prometheus-adapter, which give the autoscaler its two metrics.
rules:
  custom:
    - name: {as: vllm_requests_waiting}
      seriesQuery: 'vllm:num_requests_waiting{namespace!="",pod!=""}'
      resources: {overrides: {namespace: {resource: namespace}, pod: {resource: pod}}}
      metricsQuery: sum by (<<.GroupBy>>) (vllm:num_requests_waiting{<<.LabelMatchers>>})

    # The share that is in use of the batch or of the cache, whichever is fuller. The first gets a
    # label of its own, or else `or` would drop the second.
    - name: {as: vllm_load}
      seriesQuery: 'vllm:num_requests_running{namespace!="",pod!=""}'
      resources: {overrides: {namespace: {resource: namespace}, pod: {resource: pod}}}
      metricsQuery: >-
        max by (<<.GroupBy>>) (
        label_replace(
        sum by (<<.GroupBy>>) (avg_over_time(vllm:num_requests_running{<<.LabelMatchers>>}[2m]))
        / sum by (<<.GroupBy>>) (neuron:max_sequences{<<.LabelMatchers>>}),
        "of", "batch", "", "")
        or avg by (<<.GroupBy>>) (avg_over_time(vllm:kv_cache_usage_perc{<<.LabelMatchers>>}[2m])))
