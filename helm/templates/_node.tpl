{{/* The parts of a node's pod. Each takes (list $ POOL). */}}

{{- define "baton.nodeEnv" -}}
{{- $ := first . -}}
{{- $pool := last . -}}
{{- $ranks := list -}}
{{- $count := 0 -}}
{{- range $role, $number := $pool.ranks -}}
  {{- $ranks = append $ranks (printf "%s=%d" $role (int $number)) -}}
  {{- $count = add $count $number -}}
{{- end -}}
{{ include "baton.env" $ }}
{{ include "baton.secretEnv" (list $ "HF_TOKEN" "hub-token") }}
- {name: HF_HOME, value: /var/cache/huggingface}
- {name: BATON_MODEL, value: {{ include "baton.literal" $pool.source }}}
- {name: BATON_SERVED_MODEL_NAME, value: {{ include "baton.literal" $pool.model }}}
- {name: BATON_MODEL_VERSION, value: {{ quote $pool.version }}}
- {name: BATON_RANKS, value: {{ join "," $ranks | quote }}}
- {name: BATON_METRICS_PORT, value: "8100"}
- {name: BATON_CONTROL_PORTS, value: {{ untilStep 8200 (add 8200 $count | int) 1 | join "," | quote }}}
- name: BATON_ADVERTISE_HOST
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- if $pool.gpus }}
{{/* A pod whose driver is broken should fail, and not serve from the CPU. */ -}}
- {name: BATON_DEVICES, value: cuda}
{{- end }}
{{- if $pool.kvVolume }}
- {name: BATON_KV_DIR, value: /var/cache/kv}
{{- end }}
{{- with $pool.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "baton.nodeContainer" -}}
{{- $pool := last . -}}
{{- $devices := deepCopy $pool.rdmaDevices -}}
{{- if $pool.gpus }}{{ $_ := set $devices "nvidia.com/gpu" $pool.gpus }}{{ end -}}
{{ include "baton.image" (list (first .) "node" $pool) }}
{{- with $pool.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
{{ include "baton.containerSecurity" $pool.rdmaDevices }}
resources: {{ merge (deepCopy $pool.resources) (dict "limits" $devices) | toJson }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
  - {name: cache, mountPath: /var/cache/huggingface}
  {{- if $pool.kvVolume }}
  - {name: kv-dir, mountPath: /var/cache/kv}
  {{- end }}
  {{- with $pool.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "baton.nodeProbes" -}}
ports:
  - {name: http, containerPort: 8100}
  - {name: control, containerPort: 8200}
startupProbe:
  httpGet: {path: /ready, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div (last .).startupSeconds 2 }}
readinessProbe:
  httpGet: {path: /ready, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{- define "baton.nodeSpec" -}}
{{- $ := first . -}}
{{- $pool := deepCopy (last .) -}}
{{- if $pool.gpus -}}
  {{- $gpu := dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule" -}}
  {{- $_ := set $pool "tolerations" (append $pool.tolerations $gpu | uniq) -}}
{{- end -}}
{{ include "baton.podSpec" (list $ $pool (include "baton.selector" (list $ "node" $pool))) }}
{{- with include "baton.initContainers" (list $ "node" $pool) }}
{{ . }}
{{- end }}
terminationGracePeriodSeconds: {{ add $.Values.graceSeconds 15 }}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $pool.sharedMemory }}}}
  - {{ merge (dict "name" "cache") $pool.cache | toJson }}
  {{- with $pool.kvVolume }}
  - {{ merge (dict "name" "kv-dir") . | toJson }}
  {{- end }}
  {{- with $pool.volumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
