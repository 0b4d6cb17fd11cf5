{{- if .Values.monitoring.dashboard }}
{{- $name := include "baton.name" (list . "dashboard") }}
{{- $series := include "baton.series" . }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- $y := 0 }}
{{- range $row := .Files.Get "files/panels.yaml" | fromYamlArray }}
  {{- $place := dict "x" 0 "y" $y "w" 24 "h" 1 }}
  {{- $panels = append $panels (dict "id" (len $panels | add1) "type" "row" "title" $row.row "gridPos" $place) }}
  {{- $width := div 24 (len $row.panels) }}
  {{- range $column, $panel := $row.panels }}
    {{- $targets := list }}
    {{- range $legend, $query := $panel.queries }}
      {{- $expr := replace "$ours" (print $series `,model=~"$model"`) $query }}
      {{- $targets = append $targets (dict "refId" (printf "%c" (len $targets | add 65)) "expr" $expr "legendFormat" $legend) }}
    {{- end }}
    {{- $panels = append $panels (dict
      "id" (len $panels | add1) "type" "timeseries" "title" $panel.title "datasource" $source "targets" $targets
      "gridPos" (dict "x" (mul $column $width) "y" (add1 $y) "w" $width "h" 8)
      "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list)
    ) }}
  {{- end }}
  {{- $y = add $y 9 }}
{{- end }}
{{- $variables := list
  (dict "name" "datasource" "label" "Prometheus" "type" "datasource" "query" "prometheus")
  (dict "name" "model" "label" "Model" "type" "query" "datasource" $source "refresh" 2 "multi" true "includeAll" true
    "current" (dict "text" "All" "value" "$__all") "query" (printf "label_values(baton_model_ready{%s}, model)" $series))
}}
{{- $dashboard := dict
  "uid" (printf "baton-%s" (sha256sum $series | trunc 12)) "title" (printf "Baton: %s/%s" .Release.Namespace .Release.Name)
  "schemaVersion" 39 "tags" (list "baton") "refresh" "30s" "time" (dict "from" "now-1h" "to" "now") "graphTooltip" 1
  "templating" (dict "list" $variables) "panels" $panels
}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list . $name (merge (dict "grafana_dashboard" "1") .Values.monitoring.labels)) | nindent 2 }}
data:
  {{ .Release.Namespace }}-{{ $name }}.json: |
    {{- toPrettyJson $dashboard | nindent 4 }}
{{- end }}
