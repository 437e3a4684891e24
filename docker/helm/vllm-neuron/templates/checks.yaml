{{- /* What values.schema.json cannot say, or cannot say with a remedy. This file renders nothing. */}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,33}[a-z0-9])?$" .Release.Name) }}
{{- fail "The release names a Service and pods. Use at most 35 letters, digits and dashes, and begin with a letter." }}
{{- end }}
{{- if not .Values.image.repository }}
{{- fail "Set image.repository to an image that was built from docker/Dockerfile." }}
{{- end }}
{{- if not .Values.model }}
{{- fail "Set model to an id of the Hub, or to a folder of a volume." }}
{{- end }}

{{- $flags := dict
  "model" "model" "config" "flags" "port" "service.port" "host" "service" "uds" "service"
  "api-key" "apiKey" "hf-token" "hubToken" "shutdown-timeout" "drain.finishSeconds"
  "pipeline-parallel-size" "pipeline.stages" "nnodes" "pipeline.hosts" "node-rank" "pipeline.hosts"
  "master-addr" "pipeline.hosts" "headless" "pipeline.hosts" }}
{{- range $name, $instead := $flags }}
{{- if hasKey $.Values.flags $name }}
{{- fail (printf "The chart decides on --%s. Remove flags.%s, and see the value %s." $name $name $instead) }}
{{- end }}
{{- end }}
{{- $variables := dict
  "HF_TOKEN" "hubToken" "VLLM_API_KEY" "apiKey" "VLLM_NEURON_SHARED_CACHE" "cache.sharedUrl"
  "VLLM_NEURON_DISABLE_WARMUP_COMPILE" "compile.inServers" "VLLM_HOST_IP" "pipeline" }}
{{- range $name, $instead := $variables }}
{{- if hasKey $.Values.env $name }}
{{- fail (printf "The chart decides on %s. Remove env.%s, and see the value %s." $name $name $instead) }}
{{- end }}
{{- end }}

{{- range $name := list "hubToken" "apiKey" }}
{{- $secret := index $.Values $name }}
{{- if and $secret.value $secret.existingSecret }}
{{- fail (printf "Set %s.value or %s.existingSecret, but not both." $name $name) }}
{{- end }}
{{- end }}

{{- if mod .Values.pipeline.stages .Values.pipeline.hosts }}
{{- fail "pipeline.stages must be a multiple of pipeline.hosts." }}
{{- end }}
{{- if and (gt (int .Values.pipeline.hosts) 1) (gt (int (index .Values.flags "data-parallel-size")) 1) }}
{{- fail "For several pipelines across hosts, set replicas and not flags.data-parallel-size." }}
{{- end }}

{{- /* The numbers of chips that AWS's scheduler extension gives a pod. The last is the whole node. */}}
{{- $torus := list 1 4 8 16 }}
{{- $offers := dict
  "inf2.xlarge" (list 1) "inf2.8xlarge" (list 1) "trn1.2xlarge" (list 1)
  "inf2.24xlarge" (untilStep 1 7 1) "inf2.48xlarge" (untilStep 1 13 1)
  "trn1.32xlarge" $torus "trn1n.32xlarge" $torus }}
{{- $chips := include "neuron.chips" . | int }}
{{- $fits := false }}
{{- $sharesNode := false }}
{{- $offered := list }}
{{- range .Values.instanceTypes }}
{{- $counts := index $offers . | default list }}
{{- $offered = concat $offered $counts }}
{{- if has $chips $counts }}
{{- $fits = true }}
{{- $sharesNode = or $sharesNode (lt $chips (last $counts)) }}
{{- end }}
{{- end }}
{{- if not $fits }}
{{- fail (printf "Each pod asks for %d chips, and on %s a pod can have only %s. Raise chips to one of those, or change instanceTypes or the flags." $chips (join " or " .Values.instanceTypes) (uniq $offered | join ", ")) }}
{{- end }}
{{- if and (gt $chips 1) $sharesNode (not .Values.schedulerName) }}
{{- fail (printf "Each pod asks for %d of a node's chips, and only AWS's scheduler extension makes sure that they are neighbours. Set schedulerName to the scheduler that has it, which may be default-scheduler." $chips) }}
{{- end }}

{{- if not (has "*" .Values.mediaDomains) }}
{{- if or (hasKey .Values.flags "allowed-media-domains") (hasKey .Values.env "VLLM_MEDIA_URL_ALLOW_REDIRECTS") }}
{{- fail "mediaDomains decides on flags.allowed-media-domains and env.VLLM_MEDIA_URL_ALLOW_REDIRECTS. Remove those, and list the hosts in mediaDomains." }}
{{- end }}
{{- else if gt (len .Values.mediaDomains) 1 }}
{{- fail "A * in mediaDomains allows every domain. Remove it, or the others." }}
{{- end }}

{{- if and .Values.cache.existingClaim (not .Values.cache.persistent) }}
{{- fail "cache.existingClaim needs cache.persistent." }}
{{- end }}
{{- $isKept := or .Values.cache.persistent .Values.cache.sharedUrl .Values.env.NEURON_COMPILED_ARTIFACTS }}
{{- if and (not $isKept) (or .Values.compile.enabled (not .Values.compile.inServers)) }}
{{- fail "No build could reach the servers. Set cache.persistent or cache.sharedUrl, or turn compile.enabled off and compile.inServers on." }}
{{- end }}

{{- if not (or .Values.rollout.maxSurge .Values.rollout.maxUnavailable) }}
{{- fail "rollout.maxSurge and rollout.maxUnavailable cannot both be 0." }}
{{- end }}
{{- if and .Values.alerts.enabled (not .Values.serviceMonitor.enabled) }}
{{- fail "The alerts read the series that serviceMonitor.enabled collects. Set that too." }}
{{- end }}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas." }}
{{- end }}
