{{/*
(list $ POOL). What `baton node` will make of the pool's flags and variables, as JSON, with the ranks, the parallel sizes
and the devices under Baton's own names. A flag overrides its variable, and the last of a repeated flag counts.
*/}}
{{- define "baton.nodeSettings" -}}
{{- $pool := last . -}}
{{- $spellings := (first .).Files.Get "files/spellings.yaml" | fromYaml -}}
{{- $given := dict -}}
{{- range $pool.env -}}
  {{- if hasPrefix "BATON_" .name }}{{ $_ := set $given (trimPrefix "BATON_" .name | lower | replace "_" "-") .value }}{{ end -}}
{{- end -}}
{{- /* Only Baton's own flags have variables. */ -}}
{{- $given = pick $given "tp" "pp" "ep" "cp" "cfg-parallel" "dp-attention" "devices" "launcher" -}}
{{- $_ := set $given "ranks" $pool.ranks -}}
{{- range $name, $value := $pool.flags -}}
  {{- range kindIs "slice" $value | ternary $value (list $value) | compact -}}
    {{- if eq $name "device-ids" -}}
      {{- $_ := set $given "devices" (regexReplaceAll "[0-9]+" (toString .) "cuda:$0") -}}
    {{- else -}}
      {{- $_ := set $given (eq $name "distributed-executor-backend" | ternary "launcher" (get $spellings $name | default $name)) . -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- /* As in baton/options/spelling/parallelism.py. */ -}}
{{- $replicas := max 1 (get $given "data-parallel-size") -}}
{{- if eq $replicas 1 -}}
{{- else if get $given "enable-dp-attention" -}}
  {{- $given = mergeOverwrite $given (dict "dp-attention" $replicas "tp" (div $given.tp $replicas | max 1) "ep" 1) -}}
{{- else if get $given "enable-expert-parallel" -}}
  {{- $_ := set $given "dp-attention" $replicas -}}
{{- else -}}
  {{- /* These replace the pool's ranks, which leave them a control port each. */ -}}
  {{- $ports := 0 -}}
  {{- range $pool.ranks }}{{ $ports = add $ports . }}{{ end -}}
  {{- if gt $replicas $ports -}}
    {{- fail (printf "%s has a data-parallel size in flags, which is more than its ranks. Give it ranks: {mixed: %d}, or more replicas, instead." $pool.path $replicas) -}}
  {{- end -}}
  {{- $_ := set $given "ranks" (dict "mixed" $replicas) -}}
{{- end -}}
{{ toJson $given }}
{{- end }}

{{/* (list $ POOL). Fails if its ranks need more GPUs than its pods have. */}}
{{- define "baton.checkGpus" -}}
{{- $given := include "baton.nodeSettings" . | fromJson -}}
{{- with $pool := last . -}}
{{- $gpus := get (.resources.limits | default dict) "nvidia.com/gpu" | default .gpus | int -}}
{{- $devices := $given.devices | default "cuda" | toString | lower -}}

{{- /* ep divides tp, and sets it when it is given alone. */ -}}
{{- $tp := gt (int $given.tp) 1 | ternary $given.tp $given.ep -}}
{{- $workers := mul (max 1 $tp) (max 1 $given.pp) (max 1 (get $given "cfg-parallel")) (max 1 $given.cp) (max 1 (get $given "dp-attention")) -}}
{{- $largest := 0 -}}
{{- $total := 0 -}}
{{- range $role, $count := $given.ranks -}}
  {{- $size := has $role (list "encode" "vae") | ternary 1 $workers -}}
  {{- $largest = max $largest $size -}}
  {{- $total = add $total (mul $count $size) -}}
{{- end -}}

{{- if not (and $gpus (contains "cuda" $devices)) -}}
  {{- /* It runs on CPUs, or on devices that the chart can't count. */ -}}
{{- else if gt (int .hosts) 1 -}}
  {{- if gt $total (mul .hosts $gpus) -}}
    {{- fail (printf "%s has %d workers in all, and Ray gives each a GPU of its own, but %d hosts with gpus: %d have %d. Raise hosts or gpus, or use fewer ranks or workers." .path $total (int .hosts) $gpus (mul .hosts $gpus)) -}}
  {{- end -}}
{{- else if ne ($given.launcher | toString | lower) "ray" -}}
  {{- /* Ranks may share a GPU, but the workers of one rank may not. */ -}}
  {{- if gt $largest $gpus -}}
    {{- fail (printf "%s shards a rank among %d workers, and each needs a GPU of its own, but its pod has %d. Set its gpus to %d, add hosts, or lower tp, pp, ep, dp-attention, cp or cfg-parallel in flags." .path $largest $gpus $largest) -}}
  {{- end -}}
  {{- range $device := regexFindAll "cuda:[0-9]+" $devices -1 -}}
    {{- if ge (trimPrefix "cuda:" $device | atoi) $gpus -}}
      {{- fail (printf "%s names %s in devices, but its pod's last GPU is cuda:%d. Raise its gpus." $pool.path $device (sub $gpus 1)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
{{- end }}
