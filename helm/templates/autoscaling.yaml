{{- range $pool := include "baton.pools" . | fromJsonArray }}
{{- $scaling := $pool.autoscaling }}
{{- if $scaling.maxReplicas }}
{{- $series := printf "%s,baton_pool=%q" (include "baton.series" $) $pool.id }}
{{- /* Each query is the pool's total, and each target one pod's share of it. */}}
{{- $signals := dict
  "prefill" (list $scaling.promptTokens `sum(avg_over_time(baton_rank_backlog{%s,stage="prefill"}[1m]))`)
  "decode" (list $scaling.cacheUse `sum(avg by (pod) (avg_over_time(baton_rank_cache_usage_ratio{%s,role=~"decode|mixed"}[1m])))`)
  "denoise" (list $scaling.denoiseSteps `sum(avg_over_time(baton_rank_backlog{%s,stage="denoise"}[1m])) / 4096`)
}}
{{- $mixed := hasKey $pool.ranks "mixed" }}
{{- if not (or $mixed $pool.ranks.prefill $pool.ranks.decode $pool.ranks.denoise) }}
{{- fail (printf "%s has no prefill, decode, denoise or mixed rank to scale on. Set its autoscaling.maxReplicas to 0." $pool.path) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "baton.metadata" (list $ $pool.name) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $pool.name }}}
  minReplicaCount: {{ int $pool.replicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A pod takes minutes to come back, and its prefix cache is lost.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    {{- range $role, $signal := $signals }}
    {{- if or $mixed (hasKey $pool.ranks $role) }}
    - type: prometheus
      name: {{ $role }}
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.monitoring.prometheusUrl }}
        query: {{ printf (last $signal) $series | quote }}
        threshold: {{ first $signal | toJson | quote }}
        # Missing data must not read as no load. But a mixed rank has the stages of only one kind of model.
        ignoreNullValues: {{ and $mixed (ne $role "decode") | quote }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
