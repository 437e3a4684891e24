{{/* The sizes that follow from the flags, unless a value gives them. */}}

{{- define "neuron.degree" -}}
{{- index .Values.flags "tensor-parallel-size" | default 1 | int }}
{{- end }}

{{/* A chip has two cores, and each stage of each data-parallel replica has cores of its own. */}}
{{- define "neuron.chips" -}}
{{- $replicas := int (index .Values.flags "data-parallel-size" | default 1) }}
{{- $cores := mul (include "neuron.degree" .) $replicas (div .Values.pipeline.stages .Values.pipeline.hosts) }}
{{- $needed := div (add $cores 1) 2 }}
{{- if and .Values.chips (lt (int .Values.chips) (int $needed)) }}
{{- fail (printf "chips is %d, but each pod needs %d cores, which is %d chips." (int .Values.chips) $cores $needed) }}
{{- end }}
{{- .Values.chips | default $needed | int }}
{{- end }}

{{/*
A core holds 16 GiB, and a build may have a second copy of the weights. A claim that exists keeps
its size, because many storage classes cannot change it.
*/}}
{{- define "neuron.cacheSize" -}}
{{- $size := printf "%dGi" (max 100 (mul 32 (include "neuron.degree" .) .Values.pipeline.stages)) }}
{{- if and .Values.cache.persistent (not .Values.cache.size) }}
{{- $claim := lookup "v1" "PersistentVolumeClaim" .Release.Namespace .Release.Name }}
{{- $size = dig "spec" "resources" "requests" "storage" $size $claim }}
{{- end }}
{{- .Values.cache.size | default $size }}
{{- end }}

{{/* Takes a dict with the chart's context as "root", and a "role". */}}
{{- define "neuron.resources" -}}
{{- $values := .root.Values }}
{{- $resources := deepCopy $values.compile.resources }}
{{- $requests := dict "cpu" "16" "memory" (printf "%dGi" (max 64 (mul 8 (include "neuron.degree" .root)))) }}
{{- if ne .role "compile" }}
{{- /* An inf2.xlarge has no more than this to spare, and every other instance has more for a chip. */}}
{{- $chips := include "neuron.chips" .root | int }}
{{- $requests = dict "cpu" (toString (mul 3 $chips)) "memory" (printf "%dGi" (mul 12 $chips)) }}
{{- $resources = mergeOverwrite (deepCopy $values.resources) (dict "limits" (dict "aws.amazon.com/neuron" $chips)) }}
{{- end }}
{{- if not $values.cache.persistent }}
{{- $_ := set $requests "ephemeral-storage" (include "neuron.cacheSize" .root) }}
{{- end }}
{{- /* Kubernetes refuses a request above its limit, and takes a limit alone for the request too. */}}
{{- range $name, $_ := $resources.limits }}
{{- $_ := unset $requests $name }}
{{- end }}
{{- merge $resources (dict "requests" $requests) | toYaml }}
{{- end }}

{{/*
A single replica needs its successor first, and so spare chips. Several can take turns without any.
If the user gives one of the two numbers, the other is the least that lets a rollout go on.
*/}}
{{- define "neuron.rollout" -}}
{{- $fewest := ternary .Values.autoscaling.minReplicas .Values.replicas .Values.autoscaling.enabled }}
{{- $given := dict }}
{{- range $name, $count := .Values.rollout }}
{{- if ne (toString $count) "auto" }}{{ $_ := set $given $name $count }}{{ end }}
{{- end }}
{{- $surges := ternary (empty $given.maxUnavailable) (le (int $fewest) 1) (hasKey $given "maxUnavailable") }}
{{- $surge := dig "maxSurge" (ternary 1 0 $surges) $given }}
{{- dict "maxSurge" $surge "maxUnavailable" (dig "maxUnavailable" (ternary 1 0 (empty $surge)) $given) | toJson }}
{{- end }}
