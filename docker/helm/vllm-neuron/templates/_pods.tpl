{{/*
These templates take a dict with the chart's context as "root", and a "role". The role is compile,
server (which answers HTTP, and leads a pipeline) or follower.
*/}}

{{- define "neuron.podMetadata" -}}
{{- $values := .root.Values -}}
{{- $labels := include "neuron.selector" .root | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/component" .role -}}
labels:
  {{- merge $labels $values.podLabels | toYaml | nindent 2 }}
{{- $annotations := deepCopy $values.podAnnotations }}
{{- /* A pod reads its variables once, so a new secret needs new pods. */}}
{{- range $name := ternary (list "hubToken") (list "hubToken" "apiKey") (eq .role "compile") }}
{{- if (index $values $name).value }}
{{- $_ := set $annotations (printf "revision/%s" $name) (include "neuron.secretRevision" (list $.root $name)) }}
{{- end }}
{{- end }}
{{- with $annotations }}
{{ include "neuron.annotations" . }}
{{- end }}
{{- end }}

{{/* The fields of a pod's spec that every role has. */}}
{{- define "neuron.pod" -}}
{{- $values := .root.Values -}}
{{- /* vLLM would read a Service's variables, such as VLLM_PORT, as its own. */ -}}
enableServiceLinks: false
serviceAccountName: {{ $values.serviceAccount.existing | default .root.Release.Name | quote }}
automountServiceAccountToken: false
securityContext:
  {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
volumes:
  - name: cache
    {{- if $values.cache.persistent }}
    persistentVolumeClaim:
      claimName: {{ $values.cache.existingClaim | default .root.Release.Name | quote }}
    {{- else }}
    emptyDir:
      sizeLimit: {{ include "neuron.cacheSize" .root | quote }}
    {{- end }}
  - name: shm
    emptyDir:
      medium: Memory
      sizeLimit: {{ quote $values.sharedMemory }}
  {{- with $values.volumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* The fields of a container that every role has. */}}
{{- define "neuron.container" -}}
{{- $values := .root.Values -}}
{{- $isJob := eq .role "compile" -}}
image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
securityContext:
  {{- toYaml $values.securityContext | nindent 2 }}
volumeMounts:
  - {name: cache, mountPath: /cache}
  - {name: shm, mountPath: /dev/shm}
  {{- with $values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
resources:
  {{- include "neuron.resources" . | nindent 2 }}
{{- with $values.envFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
{{- end }}
env:
  - name: VLLM_HOST_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- if not (or $isJob $values.compile.inServers) }}
  - {name: VLLM_NEURON_DISABLE_WARMUP_COMPILE, value: "1"}
  {{- end }}
  {{- with $values.cache.sharedUrl }}
  - name: VLLM_NEURON_SHARED_CACHE
    value: {{ include "neuron.literal" . }}
  {{- end }}
  {{- $own := .root.Release.Name }}
  {{- if and $isJob (include "neuron.isHook" .root) }}
  {{- $own = printf "%s-compile" $own }}
  {{- end }}
  {{- include "neuron.secretVariable" (list "HF_TOKEN" $values.hubToken $own) }}
  {{- if eq .role "server" }}
  {{- include "neuron.secretVariable" (list "VLLM_API_KEY" $values.apiKey $own) }}
  {{- end }}
  {{- if and (not $isJob) (not (has "*" $values.mediaDomains)) }}
  {{- /* vLLM checks only the first address, so an allowed site could send it anywhere. */}}
  - {name: VLLM_MEDIA_URL_ALLOW_REDIRECTS, value: "0"}
  {{- end }}
  {{- range $name, $value := $values.env }}
  - name: {{ quote $name }}
    value: {{ include "neuron.literal" $value }}
  {{- end }}
{{- end }}

{{/* Takes a list: the variable's name, the secret's values, and the name of the chart's Secret. */}}
{{- define "neuron.secretVariable" -}}
{{- $variable := first . }}
{{- $secret := index . 1 }}
{{- if or $secret.existingSecret $secret.value }}
  - name: {{ $variable }}
    valueFrom:
      secretKeyRef:
        name: {{ $secret.existingSecret | default (last .) | quote }}
        key: {{ ternary $variable $secret.key (empty $secret.existingSecret) | quote }}
{{- end }}
{{- end }}

{{/* The pod template of a server or a follower. */}}
{{- define "neuron.server" -}}
{{- $values := .root.Values -}}
{{- $isFollower := eq .role "follower" -}}
{{- $drain := add $values.drain.pauseSeconds $values.drain.finishSeconds -}}
metadata:
  {{- include "neuron.podMetadata" . | nindent 2 }}
spec:
  {{- include "neuron.pod" . | nindent 2 }}
  {{- /* The 30 s are for the server to release its cores. */}}
  terminationGracePeriodSeconds: {{ add $drain 30 }}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - key: node.kubernetes.io/instance-type
                operator: In
                values: {{ toJson $values.instanceTypes }}
  {{- range $field := list "nodeSelector" "tolerations" "topologySpreadConstraints" "schedulerName" "priorityClassName" }}
  {{- with index $values $field }}
  {{- dict $field . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  containers:
    - name: {{ .role }}
      {{- include "neuron.container" . | nindent 6 }}
      args:
        {{- include "neuron.flags" .root | nindent 8 }}
        {{- if not (has "*" $values.mediaDomains) }}
        {{- /* To vLLM, an empty list allows every domain. No URL's host can have a slash. */}}
        - "--allowed-media-domains"
        {{- range $values.mediaDomains | default (list "n/a") }}
        - {{ quote . }}
        {{- end }}
        {{- end }}
        {{- with $values.drain.finishSeconds }}
        - "--shutdown-timeout={{ int . }}"
        {{- end }}
        {{- if gt (int $values.pipeline.hosts) 1 }}
        {{- /* The LeaderWorkerSet gives each pod these variables. */}}
        - "--nnodes={{ int $values.pipeline.hosts }}"
        - "--node-rank=$(LWS_WORKER_INDEX)"
        - "--master-addr=$(LWS_LEADER_ADDRESS)"
        {{- end }}
        {{- if $isFollower }}
        - "--headless"
        {{- end }}
      {{- /* A follower must go on for as long as its leader finishes requests. */}}
      {{- with ternary $drain (int $values.drain.pauseSeconds) $isFollower }}
      lifecycle:
        preStop:
          exec:
            command: [sleep, {{ quote . }}]
      {{- end }}
      {{- if not $isFollower }}
      ports:
        - {name: http, containerPort: 8000}
      startupProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: {{ div (add $values.probes.startupSeconds 9) 10 }}
      {{- /* /health_generate takes up to 20 s to give its answer. */}}
      readinessProbe:
        httpGet: {path: {{ $values.probes.readinessPath }}, port: http}
        timeoutSeconds: {{ ternary 5 25 (eq $values.probes.readinessPath "/health") }}
      livenessProbe:
        httpGet: {path: {{ $values.probes.livenessPath }}, port: http}
        timeoutSeconds: {{ ternary 10 25 (eq $values.probes.livenessPath "/health") }}
        failureThreshold: 6
      {{- end }}
{{- end }}
