{{- $secrets := .Values.secrets }}
{{- if $secrets.existing }}
{{- if or $secrets.apiKey $secrets.adminKey $secrets.clusterSecret $secrets.hubToken }}
{{- fail (printf "secrets.existing is %s, so the other secrets would be ignored. Put them in that Secret." $secrets.existing) }}
{{- end }}
{{- else }}
{{- $name := include "baton.secretName" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (list . $name) | nindent 2 }}
data:
  api-key: {{ coalesce (trim $secrets.apiKey | b64enc) (get $kept "api-key") (randAlphaNum 40 | b64enc) | quote }}
  cluster-secret: {{ coalesce (trim $secrets.clusterSecret | b64enc) (get $kept "cluster-secret") (randAlphaNum 48 | b64enc) | quote }}
  {{- with $secrets.adminKey | default "" | trim | b64enc | default (get $kept "admin-key") }}
  admin-key: {{ quote . }}
  {{- end }}
  {{- with trim $secrets.hubToken | b64enc | default (get $kept "hub-token") }}
  hub-token: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $secrets.tenants }}
{{- if $.Values.router.tenantsSecret }}
{{- fail (printf "router.tenantsSecret is %s, so secrets.tenants would be ignored. Give one of them." $.Values.router.tenantsSecret) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (list $ (include "baton.tenantsSecret" $)) | nindent 2 }}
data:
  {{- /* JSON is YAML too, and toYaml would write a million as 1e+06. */}}
  tenants.yaml: {{ dict "version" 1 "tenants" . | toPrettyJson | b64enc | quote }}
{{- end }}
{{- with (.Values.store).url }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (list $ (include "baton.name" (list $ "store"))) | nindent 2 }}
data:
  url: {{ trim . | b64enc | quote }}
{{- end }}
