{{/* (list $ SUFFIX...). At most 50 characters, since KEDA and KubeRay make longer names from it. */}}
{{- define "baton.name" -}}
{{- $release := (first .).Release.Name -}}
{{- $name := prepend (rest .) (contains "baton" $release | ternary $release (print $release "-baton")) | join "-" | replace "." "-" -}}
{{- if gt (len $name) 50 -}}
{{ trunc 43 $name | trimSuffix "-" }}-{{ sha256sum $name | trunc 6 }}
{{- else -}}
{{ $name }}
{{- end -}}
{{- end }}

{{- define "baton.secretName" -}}
{{ .Values.secrets.existing | default (include "baton.name" (list .)) }}
{{- end }}

{{/* Empty if there are no tenants. */}}
{{- define "baton.tenantsSecret" -}}
{{ empty .Values.secrets.tenants | ternary (.Values.router.tenantsSecret | default "") (include "baton.name" (list . "tenants")) }}
{{- end }}

{{- define "baton.scheme" -}}
{{ empty .Values.router.tlsSecret | ternary "http" "https" }}
{{- end }}

{{/* (list $ COMPONENT [POOL]) */}}
{{- define "baton.selector" -}}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/name: baton
app.kubernetes.io/component: {{ index . 1 }}
{{- range slice . 2 }}
baton/pool: {{ .id | quote }}
{{- end }}
{{- end }}

{{/* (list $ NAME [LABELS]) */}}
{{- define "baton.metadata" -}}
{{- $ := first . -}}
name: {{ index . 1 }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  app.kubernetes.io/instance: {{ $.Release.Name | quote }}
  app.kubernetes.io/name: baton
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  {{- range slice . 2 | compact }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* The labels that the PodMonitor puts on this release's series. */}}
{{- define "baton.series" -}}
namespace={{ quote .Release.Namespace }},job={{ quote .Release.Name }}
{{- end }}
