{{- if .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "baton.metadata" (list . (include "baton.name" (list .)) .Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  jobLabel: app.kubernetes.io/instance
  podTargetLabels: [baton/pool]
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: 15s}
{{- end }}
