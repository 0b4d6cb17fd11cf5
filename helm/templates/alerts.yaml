{{- if .Values.monitoring.alerts }}
{{- $s := include "baton.series" . }}
{{- $by := "by (namespace, job, model)" }}
{{- $flags := .Values.router.flags }}
{{- $models := dict }}
{{- range include "baton.pools" . | fromJsonArray }}
{{- /* An image's small handoffs always use TCP. */}}
{{- $_ := set $models .model (or (get $models .model) (and .rdmaDevices (or .ranks.prefill .ranks.decode))) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "baton.metadata" (list . (include "baton.name" (list .)) .Values.monitoring.labels) | nindent 2 }}
spec:
  groups:
    - name: baton
      rules:
        # By name, since a model that never came up has no series.
        - alert: BatonNoRoute
          expr: |
            {{- range $index, $model := keys $models | sortAlpha }}
            {{ if $index }}or {{ end }}absent(baton_model_ready{ {{- $s }},model={{ quote $model }}})
            or max {{ $by }} (baton_model_ready{ {{- $s }},model={{ quote $model }}}) == 0
            {{- end }}
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: {{`"No router has a whole route for {{ $labels.model }}."`}}

        - alert: BatonRequestsFailing
          expr: |
            sum {{ $by }} (rate(baton_requests_total{ {{- $s }},outcome=~"failed|no_route|overloaded"}[5m]))
            / sum {{ $by }} (rate(baton_requests_total{ {{- $s }}}[5m])) > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: {{`"{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail or are turned away."`}}

        - alert: BatonRankRestarted
          expr: |
            increase(baton_node_rank_restarts_total{ {{- $s }}}[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: {{`"The {{ $labels.role }} rank {{ $labels.rank }} was restarted. The log of {{ $labels.pod }} says why."`}}

        - alert: BatonCacheFull
          expr: |
            avg by (namespace, job, model, role) (avg_over_time(baton_rank_cache_usage_ratio{ {{- $s }}}[5m])) > 0.9
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{`"The {{ $labels.role }} caches of {{ $labels.model }} are full. Add pods to that role."`}}

        - alert: BatonHandoffsFailing
          expr: |
            sum {{ $by }} (increase(baton_retries_total{ {{- $s }},cause="handoff"}[10m])) > 2
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: {{`"Handoffs of {{ $labels.model }} keep failing. Check the network between its nodes."`}}

        # TCP is normal between pods, unless the model has RDMA devices or has lost a faster transport that it had.
        - alert: BatonSlowTransport
          expr: |
            sum {{ $by }} (rate(baton_handoff_bytes_total{ {{- $s }},transport="tcp"}[5m])) > 0
            and (
              sum {{ $by }} (increase(baton_handoff_bytes_total{ {{- $s }},transport!="tcp"}[6h])) > 0
              unless sum {{ $by }} (rate(baton_handoff_bytes_total{ {{- $s }},transport!="tcp"}[5m])) > 0
              {{- range $model, $rdma := $models }}
              {{- if $rdma }}
              or max {{ $by }} (baton_model_ready{ {{- $s }},model={{ quote $model }}})
              {{- end }}
              {{- end }}
            )
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{`"Handoffs of {{ $labels.model }} have fallen back to TCP."`}}

        - alert: BatonFirstTokenSlow
          expr: |
            histogram_quantile(0.95, sum by (namespace, job, model, le) (rate(baton_time_to_first_token_seconds_bucket{ {{- $s }}}[5m])))
            > {{ get $flags "first-token-target" | default 2 }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{`"The first token of {{ $labels.model }} misses its target. Add prefill pods."`}}

        - alert: BatonTokenGapSlow
          expr: |
            histogram_quantile(0.95, sum by (namespace, job, model, le) (rate(baton_inter_token_latency_seconds_bucket{ {{- $s }}}[5m])))
            > {{ get $flags "gap-target" | default 0.1 }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{`"The gap between tokens of {{ $labels.model }} misses its target. Add decode pods."`}}
{{- end }}
