{{- $secrets := .Values.secrets }}
{{- if $secrets.existing }}
{{- if or $secrets.apiKey $secrets.clusterSecret $secrets.hubToken }}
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
  {{- with trim $secrets.hubToken | b64enc | default (get $kept "hub-token") }}
  hub-token: {{ quote . }}
  {{- end }}
{{- end }}
