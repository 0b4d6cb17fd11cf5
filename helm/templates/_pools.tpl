{{/* A JSON list of every model's pools, each with `nodes` merged in, and checked for what the schema can't say. */}}
{{- define "baton.pools" -}}
{{- $smol := "HuggingFaceTB/SmolLM2-135M-Instruct" -}}
{{- $small := dict "flags" (dict "kv-blocks" 1024) -}}
{{- $sample := dict "source" $smol "name" $smol "pools" (dict "prefill" $small "decode" $small) -}}
{{- $pools := dict -}}
{{- range $key, $model := .Values.models | default (dict "smollm" $sample) -}}
  {{- range $name, $given := $model.pools | default (dict "mixed" dict) -}}
    {{- $path := printf "models.%s.pools.%s" $key $name -}}
    {{- $id := printf "%s-%s" $key $name -}}
    {{- $given = deepCopy ($given | default dict) -}}
    {{- $pool := mergeOverwrite (deepCopy $.Values.nodes) (pick (deepCopy $model) "flags") $given -}}
    {{- $_ := set $pool "cache" ($given.cache | default $.Values.nodes.cache | default (dict "emptyDir" dict)) -}}
    {{- $_ = set $pool "kvVolume" (hasKey $given "kvVolume" | ternary $given.kvVolume $.Values.nodes.kvVolume) -}}
    {{- /* A digest names one image, so a pool that asks for another must not inherit it. */ -}}
    {{- $image := $given.image | default dict -}}
    {{- if and (or $image.repository $image.tag) (not $image.digest) }}{{ $_ = unset $pool.image "digest" }}{{ end -}}
    {{- range $lora, $source := $model.loras -}}
      {{- $earlier := $pool.flags.lora | default list -}}
      {{- $earlier = kindIs "slice" $earlier | ternary $earlier (list $earlier) -}}
      {{- $_ = set $pool.flags "lora" (append $earlier (printf "%s=%s" $lora $source)) -}}
    {{- end -}}

    {{- if not (or $pool.ranks (has $name (list "prefill" "decode" "mixed" "encode" "denoise" "vae"))) -}}
      {{- fail (printf "%s is not named after a role, so it needs `ranks`, such as {prefill: 1, decode: 1}." $path) -}}
    {{- end -}}
    {{- if hasKey $pools $id -}}
      {{- fail (printf "%s and %s would both be named %s. Rename one." $path (get $pools $id).path $id) -}}
    {{- end -}}
    {{- if $pool.autoscaling.maxReplicas -}}
      {{- if not $.Values.monitoring.prometheusUrl -}}
        {{- fail (printf "%s autoscales, so set monitoring.prometheusUrl." $path) -}}
      {{- else if gt (int $pool.hosts) 1 -}}
        {{- fail (printf "%s spans hosts, and such a pool can't autoscale. Set its autoscaling.maxReplicas to 0." $path) -}}
      {{- else if not (and (ge (int $pool.replicas) 1) (le (int $pool.replicas) (int $pool.autoscaling.maxReplicas))) -}}
        {{- fail (printf "%s.replicas is %v. Make it from 1 to autoscaling.maxReplicas." $path $pool.replicas) -}}
      {{- end -}}
    {{- end -}}

    {{- $known := dict "id" $id "path" $path "source" $model.source "version" $key "model" ($model.name | default $key) -}}
    {{- $_ = set $known "name" (include "baton.name" (list $ $id)) -}}
    {{- $_ = set $known "ranks" ($pool.ranks | default (dict $name 1)) -}}
    {{- $_ = set $pools $id (mergeOverwrite $pool $known) -}}
    {{- include "baton.checkGpus" (list $ $pool) -}}
  {{- end -}}
{{- end -}}
{{- $sorted := list -}}
{{- range $pools }}{{ $sorted = append $sorted . }}{{ end -}}
{{ toJson $sorted }}
{{- end }}
