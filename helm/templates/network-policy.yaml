{{- if .Values.networkPolicy.enabled }}
{{- $ours := dict "app.kubernetes.io/name" "baton" "app.kubernetes.io/instance" .Release.Name }}
{{- $component := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "node" "worker") }}
{{- $nodes := dict "matchLabels" $ours "matchExpressions" (list $component) | toJson }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list . (include "baton.name" (list . "nodes"))) | nindent 2 }}
spec:
  podSelector: {{ $nodes }}
  policyTypes: [Ingress]
  ingress:
    # Every port, since handoffs, NCCL and Ray pick their own.
    - from:
        - podSelector: {{ $nodes }}
    - from:
        - podSelector:
            matchLabels:
              {{- include "baton.selector" (list . "router") | nindent 14 }}
      ports:
        - {port: 8200, endPort: 8455}
    {{- with .Values.networkPolicy.metricsFrom }}
    - from: {{ toJson . }}
      ports:
        - port: 8100
    {{- end }}
{{- end }}
