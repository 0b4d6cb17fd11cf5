{{- $models := list }}
{{- range include "baton.pools" . | fromJsonArray }}
{{- if .replicas }}{{ $models = append $models .model }}{{ end }}
{{- end }}
{{- $url := printf "%s://%s:%d" (include "baton.scheme" .) (include "baton.name" (list . "router")) (int .Values.router.service.port) }}
{{- $selector := include "baton.selector" (list . "test") }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "baton.metadata" (list . (include "baton.name" (list . "test")) (dict "app.kubernetes.io/component" "test")) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "baton.podSpec" (list . (pick .Values.router "nodeSelector" "tolerations" "podSecurityContext") $selector) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "baton.image" (list . "router" .Values.router) | nindent 6 }}
      {{- include "baton.containerSecurity" false | nindent 6 }}
      command: [python, -c, {{ include "baton.literal" (.Files.Get "files/check.py") }}]
      args: {{ prepend (uniq $models) $url | toJson | replace "$" "$$" }}
      resources: {{ toJson .Values.router.resources }}
      {{- if .Values.router.requireApiKey }}
      env:
        {{- include "baton.secretEnv" (list . "BATON_API_KEY" "api-key") | nindent 8 }}
      {{- end }}
